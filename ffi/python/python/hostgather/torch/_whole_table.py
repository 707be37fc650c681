"""From a table to a tensor of all its rows and back, for work on a weight that is not a lookup."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._torch_rows import as_table
from ..distributed import ShardedTensor
from . import _host_view, _read_only, _sharded_view, _views
from ._lookup import Table, dtype_of, local_part, needs_gradient
from ._read_only import WRITE_MEMORY, Copied, ReadOnly
from ._sharded_view import ShardedView
from ._stand_in import StandIn


class WholeTableError(RuntimeError):
    """An operation needs more of a table than some of its rows."""


def needs_a_dense_gradient(operation: str) -> str:
    return (
        f"{operation} would work on the whole of a hostgather table, which stays on the host and "
        "is trained a few rows at a time; look up the rows that it needs, or use weight.detach(). "
        "A trainable weight cannot be tied to a dense layer, it takes an optimiser from "
        "hostgather.torch.optim, and DistributedDataParallel needs "
        "hostgather.torch.shard(model) or exclude_from_ddp(model) first"
    )


def whole(table: Table) -> torch.Tensor:
    """All of a table as a tensor on the host, through which it is read and, if it can be, written."""
    if isinstance(table, ShardedTensor):
        return _sharded_view.view_of(table)
    return _read_only.whole(table)


def whole_of(weight: Any) -> torch.Tensor:
    """The same for a weight's table, with what `_host_view.py` adds if the weight has moved."""
    return _host_view.as_moved(whole(weight._table), not weight.is_cpu, weight.dtype)


def run_on_views(func: Any, args: Any, kwargs: dict[str, Any], operation: str) -> Any:
    """Calls `func` with each weight's memory in its place, unless that needs a dense gradient."""
    views: list[tuple[Any, torch.Tensor, int]] = []

    def view_of(weight: Any) -> torch.Tensor:
        view = whole_of(weight).requires_grad_(weight.requires_grad)
        views.append((weight, view, _views.version_of(local_part(weight._table))))
        return view

    args, kwargs = tree_map_only(_is_weight, view_of, (args, kwargs))
    try:
        result = func(*args, **kwargs)
    finally:
        for weight, view, version in views:
            table = local_part(weight._table)
            if func in WRITE_MEMORY or view.is_inference() or _views.version_of(table) != version:
                table.refresh()
    for weight, view, _ in views:
        if result is view:
            return weight
    # A call that returns nothing, such as `x[:] = weight`, has written to its first argument.
    written = tree_leaves(args[:1] if result is None else result)
    is_trained = any(needs_gradient(weight) for weight, _, _ in views)
    if is_trained and any(getattr(tensor, "grad_fn", None) for tensor in written):
        raise WholeTableError(needs_a_dense_gradient(operation))
    return result


def table_for(rows: Any, must_take_writes: bool = False) -> Table:
    """The table that `rows` is or stands for, or else one over its memory where that can be."""
    if isinstance(rows, ShardedTensor):
        return rows
    if _is_weight(rows) and rows._handle.is_sharded:
        return rows._table  # type: ignore[no-any-return]
    if (table := _views.table_of(rows)) is not None:
        is_fit = _views.is_writable(table) or not must_take_writes
        return table if is_fit else _views.copy_of(table, dtype_of(table))
    if not isinstance(rows, torch.Tensor):
        raise TypeError(f"the rows must be a tensor or a UnifiedTensor, not {type(rows).__name__}")
    if isinstance(rows, ReadOnly | Copied | StandIn | ShardedView) or not (
        rows.is_cpu and rows.is_contiguous()
    ):
        return _views.copy_of(rows.detach(), rows.dtype)
    plain = rows._plain() if isinstance(rows, _host_view.HostView) else rows
    return as_table(plain.detach())


def _is_weight(value: object) -> bool:
    return isinstance(value, StandIn) and hasattr(value, "_handle")
