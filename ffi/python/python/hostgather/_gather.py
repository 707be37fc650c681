"""Settling where rows go, in which framework and on which stream."""

import sys
from typing import Any

import numpy as np

from . import _devices, _frameworks
from ._devices import TorchOnly
from ._errors import DeviceError, warn_of_fallback
from ._frameworks import DLPACK, NUMPY, Framework
from ._frameworks.numpy import as_array
from ._native import Table
from ._options import dtype_name
from ._source import Source


def note_staging(source: Source, device: str) -> None:
    """Warns, the first time, that rows reach `device` through torch."""
    device = device if ":" in device else f"{device}:0"
    if device not in source.staged_through_torch:
        reason = "there is no kernel for this kind of device"
        source.staged_through_torch[str(device)] = reason
        warn_of_fallback(f"rows for {device} are gathered by the CPU and copied by torch: {reason}")


def plain_ids(ids: Any) -> Any:
    array = as_array(ids)
    if array.size == 0 and not isinstance(ids, np.ndarray):
        return array.astype(np.int64)
    if array.dtype == object and all(isinstance(id, int) for id in array.flat):
        raise IndexError("an id does not fit in 64 bits")
    return array


def _destination(
    home: Framework, origin: Framework, ids_device: str, out: Any, device: Any
) -> tuple[Framework, str]:
    """The framework and the device of the rows."""
    wanted = None if device is None else _devices.name_of(device)
    if out is not None:
        target = _frameworks.of(out)
        if not target.has_mutable_arrays or not hasattr(out, "__dlpack__"):
            raise TypeError(f"out must be an array that can be written, not {type(out).__name__}")
        if getattr(out, "requires_grad", False):
            raise ValueError("out must not require a gradient")
        where = target.device_of(out)
        if wanted not in (None, where, where.partition(":")[0]):
            raise ValueError(f"out is on {where}, but the rows are wanted on {wanted}")
        return target, where
    target = home if origin is NUMPY else origin
    if wanted not in (None, "cpu"):
        torch = sys.modules.get("torch")
        is_torchs = torch is not None and isinstance(device, torch.device)
        if isinstance(wanted, TorchOnly) or (target is NUMPY and is_torchs):
            target = _frameworks.named("torch")
    if wanted == "cpu" and target is DLPACK:
        target = home
    return target, wanted or ids_device


class Call:
    """A gather's arguments, settled. `home` is the framework for NumPy and plain Python ids."""

    __slots__ = ("dtype", "ids", "request", "stream", "target", "where")

    def __init__(
        self,
        home: Framework,
        ids: Any,
        *,
        out: Any = None,
        device: Any = None,
        dtype: Any = None,
        bounds: str = "raise",
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> None:
        origin = _frameworks.of(ids)
        ids = plain_ids(ids) if origin is NUMPY else ids
        ids_device = origin.device_of(ids)
        self.target, self.where = target, where = _destination(
            home, origin, ids_device, out, device
        )
        self.dtype = None if dtype is None else dtype_name(dtype)
        if max_sms is not None and max_sms < 1:
            raise ValueError("max_sms must be at least 1")

        ids_stay = not isinstance(ids_device, TorchOnly) and where in (ids_device, "cpu")
        handle = 0
        if isinstance(where, TorchOnly):
            if route == "direct":
                raise DeviceError(
                    f"{where} cannot read the table in place: there is no kernel for it"
                )
            if route not in (None, "staged"):
                raise ValueError(f"the route {route!r} cannot put rows on {where}")
            where, route = "cpu", None
        elif stream is not None:
            handle = _devices.handle_of(stream)
        elif where != "cpu":
            handle = target.current_stream(where)
        elif ids_stay and ids_device != "cpu":
            handle = origin.current_stream(ids_device)
        self.ids = origin.lend(ids, handle) if ids_stay else origin.to_host(ids)
        self.stream = handle
        self.request = where, bounds, self.dtype, route, max_sms, handle, bool(check)


def gather(
    source: Source, ids: Any, *, columns: tuple[Table, int] | None = None, **options: Any
) -> Any:
    """`UnifiedTensor.gather`. `columns` is a column view to read instead, and its width."""
    table = columns[0] if columns else source.table()
    call = Call(source.framework, ids, **options)
    out, target, where = options.get("out"), call.target, call.where

    if isinstance(where, TorchOnly):
        if options.get("route") is None:
            note_staging(source, where)
        staged = table.gather(call.ids, call.request)
        assert staged is not None
        if out is None:
            return target.send(staged, where)
        if (tuple(out.shape), out.dtype) != (staged.shape, target.dtype(staged.dtype)):
            raise ValueError(f"out must be {staged.dtype} of shape {staged.shape}")
        return out.copy_(target.adopt(staged))

    is_new = out is None and options.get("stream") is None
    if out is None and where != "cpu":
        row_shape = (columns[1], *source.shape[2:]) if columns else source.shape[1:]
        out = target.empty(call.ids.shape + row_shape, call.dtype or source.dtype, where)
    out_memory = None if out is None else target.borrow(out, call.stream)
    rows = table.gather(call.ids, call.request, out_memory, is_new)
    return out if rows is None else target.adopt(rows)
