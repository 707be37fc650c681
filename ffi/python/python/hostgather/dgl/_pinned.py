"""The pinned-tensor functions of `dgl.utils`."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch

from .._tensor import UnifiedTensor

_pinned: WeakValueDictionary[tuple[Any, ...], UnifiedTensor] = WeakValueDictionary()


def pin_memory_inplace(tensor: torch.Tensor) -> UnifiedTensor:
    """Pins `tensor` where it is, for as long as the handle that this returns is kept.

    With no GPU there is nothing to pin, and the other two functions take rows on the host.
    """
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "auto"
    handle = _pinned[_identity(tensor)] = UnifiedTensor(tensor, device)
    return handle


def gather_pinned_tensor_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]` on the device where `rows` is, which reads the pinned tensor in place."""
    gathered: torch.Tensor = _table(tensor, rows).gather(rows)
    return gathered


def scatter_pinned_tensor_rows(
    dest: torch.Tensor, rows: torch.Tensor, source: torch.Tensor
) -> None:
    """`dest[rows] = source` for a pinned `dest`. Of repeated rows the last wins."""
    table = _table(dest, rows)
    table[rows.long()] = source
    table.synchronize()


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _table(tensor: torch.Tensor, rows: torch.Tensor) -> UnifiedTensor:
    table = _pinned.get(_identity(tensor))
    # The entry may be stale: its tensor may have moved and freed this address, or its table may
    # have been closed.
    pinned = None if table is None else getattr(table._source, "tensor", None)
    if table is not None and pinned is not None and _identity(pinned) == _identity(tensor):
        return table
    if not rows.is_cpu and not tensor.is_pinned():
        raise ValueError("the tensor is not pinned; call pin_memory_inplace, and keep its result")
    return UnifiedTensor(tensor)
