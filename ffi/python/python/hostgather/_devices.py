"""Devices and streams, as users and frameworks name them."""

import numbers
import operator
from typing import Any

from . import _native
from ._tracing import imported_torch


class TorchOnly(str):
    """The name of a torch device that there is no kernel for. Its rows go through torch."""


def devices() -> list[dict[str, Any]]:
    """The host, then every accelerator that is present. This loads the drivers.

    Each has the keys `device`, `name`, `memory_bytes`, `maps_writable` and `maps_read_only`.
    """
    return _native.devices()


# Names that do not depend on which device is current.
_SETTLED: dict[tuple[type, Any], str] = {}


def name_of(device: Any) -> str:
    """The full name of a device given as text, as a CUDA index or as a framework's own object."""
    try:
        return _SETTLED[type(device), device]
    except (KeyError, TypeError):
        name = _find_name(device)
    if type(device) is int or (str(device) == name and type(device).__hash__ is not None):
        _SETTLED[type(device), device] = name
    return name


def _find_name(device: Any) -> str:
    torch = imported_torch()
    if device is None:
        return "cpu"
    if isinstance(device, TorchOnly):
        return device
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        if (index := int(device)) < 0:
            raise ValueError(f"the device index {index} is negative")
        return name_of(f"cuda:{index}")
    if isinstance(device, str):
        if torch and device.startswith("cuda") and (device == "cuda" or torch.version.hip):
            return name_of(torch.device(device))
        try:
            return _native.device_name(device)
        except ValueError as unknown:
            if torch is None:
                raise
            try:
                return name_of(torch.device(device))
            except RuntimeError:
                raise unknown from None
    if torch and isinstance(device, torch.device):
        if device.type == "cpu":
            return "cpu"
        if device.type != "cuda" or torch.version.hip:
            return TorchOnly(device)
        if device.index is None and torch.cuda.is_initialized():
            return f"cuda:{torch.cuda.current_device()}"
        return f"cuda:{device.index or 0}"
    package = type(device).__module__.partition(".")[0]
    if package == "cupy":
        return f"cuda:{device.id}"
    if package == "jaxlib" and device.platform in ("cpu", "gpu"):
        return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
    raise TypeError(
        f'a device is a name such as "cuda:0", an index or a device object, not {device!r}'
    )


def mapped_for(name: str) -> str:
    """The device to map a table for, when it is meant for `name`."""
    return "cpu" if isinstance(name, TorchOnly) else name


def handle_of(stream: Any) -> int:
    """The driver's handle for a stream, with 0 for the legacy default stream."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    if handle < 0:
        raise ValueError(f"{handle} is not a stream's handle")
    return 0 if handle == 1 else handle
