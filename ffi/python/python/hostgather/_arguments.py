"""Arguments that the native module cannot take: lists, odd outputs, and torch-only devices."""

from typing import Any

import numpy as np

from . import _frameworks
from ._errors import warn_of_fallback
from ._frameworks import NUMPY
from ._frameworks.numpy import as_array
from ._native import Array
from ._source import Source


def plain_ids(ids: Any) -> Any:
    """Python's or NumPy's integers as an array."""
    array = as_array(ids)
    if array.size == 0 and not isinstance(ids, np.ndarray):
        return array.astype(np.int64)
    if array.dtype == object and all(isinstance(id, int) for id in array.flat):
        raise IndexError("an id does not fit in 64 bits")
    return array


def integers(values: Any) -> Any:
    """Ids or offsets as an array of their own framework."""
    return plain_ids(values) if _frameworks.of(values) is NUMPY else values


def floats(values: Any) -> Any:
    """An array as it is, and plain Python numbers as float64."""
    return as_array(values).astype(float) if isinstance(values, list | tuple) else values


def check_output(out: Any) -> None:
    if not _frameworks.of(out).has_mutable_arrays or not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be an array that can be written, not {type(out).__name__}")
    if getattr(out, "requires_grad", False):
        raise ValueError("out must not require a gradient")


def note_staging(source: Source, device: str) -> None:
    """Warns, the first time, that rows reach `device` through torch."""
    device = device if ":" in device else f"{device}:0"
    if device not in source.staged_through_torch:
        reason = "there is no kernel for this kind of device"
        source.staged_through_torch[str(device)] = reason
        warn_of_fallback(f"rows for {device} are gathered by the CPU and copied by torch: {reason}")


def send_through_torch(
    source: Source, rows: Array, device: str, out: Any, is_fallback: bool
) -> Any:
    """Sends host `rows` through torch to a device that the library has no kernels for."""
    torch = _frameworks.named("torch")
    if is_fallback:
        note_staging(source, device)
    if out is None:
        return torch.send(rows, device)
    if (tuple(out.shape), out.dtype) != (rows.shape, torch.dtype(rows.dtype)):
        raise ValueError(f"out must be {rows.dtype} of shape {rows.shape}")
    return out.copy_(torch.adopt(rows))
