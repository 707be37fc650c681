"""One adapter for each framework, imported when its first array is met."""

import importlib
from typing import Any

from .._native import Exchange
from .base import DLPACK, Framework
from .exchange import EXCHANGING, Exchanging
from .numpy import NUMPY

__all__ = ["DLPACK", "EXCHANGING", "NUMPY", "Framework", "named", "of"]

_ADAPTERS = {"torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax"}
_BY_TYPE: dict[type, Framework] = {}
_PRODUCERS: dict[type, Framework] = {}


def named(name: str) -> Framework:
    """The adapter with that `name`."""
    adapter: Framework = getattr(importlib.import_module(f".{name}", __name__), name.upper())
    return adapter


def _producer_of(kind: type) -> Framework:
    """The adapter for device arrays that are known only by DLPack."""
    if kind not in _PRODUCERS:
        _PRODUCERS[kind] = DLPACK
        if exchange := Exchange.of(kind):
            _PRODUCERS[kind] = EXCHANGING[kind] = Exchanging(exchange)
    return _PRODUCERS[kind]


def of(value: Any) -> Framework:
    """The adapter for `value`. All that is on the host and of no other framework is NumPy's."""
    kind = type(value)
    if kind not in _BY_TYPE:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        name = next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)
        if name is None and kind.__module__ != "numpy" and hasattr(kind, "__dlpack_device__"):
            is_series = hasattr(kind, "__array__") and hasattr(kind, "to_numpy")
            return NUMPY if is_series or DLPACK.device_of(value) == "cpu" else _producer_of(kind)
        _BY_TYPE[kind] = named(name) if name else NUMPY
    return _BY_TYPE[kind]
