"""Types, shapes and paths, as users give them and as the native module takes them."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._frameworks.numpy import name_of

Path = str | os.PathLike[str]


def is_torchs(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"


def dtype_name(dtype: Any) -> str:
    """Our name for a type that is given as text, or as NumPy's or torch's object."""
    if isinstance(dtype, str) and dtype in ("i8", "u8"):
        raise ValueError(
            f"{dtype!r} is {np.dtype(dtype)} to NumPy and {_native.dtype_name(dtype)} to the "
            "hostgather command; give one of those names"
        )
    if isinstance(dtype, str) or is_torchs(dtype):
        return _native.dtype_name(str(dtype).removeprefix("torch."))
    if not np.dtype(dtype).isnative:
        raise ValueError(f"{dtype} is not in the host's byte order")
    return name_of(np.dtype(dtype))


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))


def as_paths(paths: Any) -> list[str]:
    """One path, or any number of them."""
    is_one = isinstance(paths, str | bytes | os.PathLike)
    return [os.fsdecode(path) for path in ([paths] if is_one else paths)]


def for_opening(device: str = "cpu", **options: Any) -> dict[str, Any]:
    """Those of `open`'s options that were given."""
    options = {name: value for name, value in options.items() if value is not None}
    for name in ("offset", "skip_lines", "numa", "disk_cache_bytes"):
        if name in options and operator.index(options[name]) < 0:
            raise ValueError(f"the {name} {options[name]} is negative")
    for name in ("separator", "decimal"):
        if name in options and len(options[name]) != 1:
            raise ValueError(f"the {name} must be one character, not {options[name]!r}")
    if "dtype" in options:
        options["dtype"] = dtype_name(options["dtype"])
    if "shape" in options:
        options["shape"] = as_shape(options["shape"])
    if "columns" in options:
        columns = options["columns"]
        options["columns"] = [columns] if isinstance(columns, str) else list(columns)
    return {"device": device, **options}
