"""What the adapters share: any table's rows as torch tensors."""

from typing import Any

import torch

from . import _devices, _frameworks
from ._arrays import integers
from ._errors import DeviceError
from ._frameworks.torch import TORCH
from ._tensor import UnifiedTensor


def torch_device(device: Any) -> torch.device | None:
    """Any name for a device as torch's, with its index settled."""
    return None if device is None else torch.device(str(_devices.name_of(device)))


def as_table(value: Any) -> UnifiedTensor:
    """The table that `value` is or stands for, or else one that wraps it in place."""
    if hasattr(value, "_casts"):
        raise TypeError(
            "this needs a hostgather table as it is stored; give it the tensor that as_tensor made, "
            "before its type or shape was changed"
        )
    table = getattr(value, "_table", value) if isinstance(value, torch.Tensor) else value
    return table if isinstance(table, UnifiedTensor) else UnifiedTensor(table)


def to_torch(array: Any) -> torch.Tensor:
    """An array on the host as a tensor: a view, unless torch could then write to read-only memory."""
    if isinstance(array, torch.Tensor):
        return array
    memory = integers(array) if isinstance(array, list) else _frameworks.of(array).to_host(array)
    tensor: torch.Tensor = TORCH.adopt(memory if memory.writable else memory.copy_to("cpu"))
    return tensor


def check_worker(device: torch.device | None) -> None:
    if device is not None and device.type != "cpu" and torch.utils.data.get_worker_info():
        raise DeviceError(
            f"a loader's worker cannot gather onto {device}; pass filter_per_worker=False or "
            "num_workers=0 to the loader, so that the main process gathers"
        )


def rows_of(
    table: UnifiedTensor, ids: Any, device: torch.device | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The rows on `device`, or by default where the ids are."""
    check_worker(device)
    rows: torch.Tensor = table.gather(to_torch(ids), device=device, out=out)
    return rows
