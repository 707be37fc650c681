"""The custom op that stands for a gather in `torch.compile`. Imported while torch traces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _tensor

# The op holds its ids past its return, and a capture would stop host writes from waiting for it.
_NO_CAPTURE: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


@torch.library.custom_op("hostgather::gather", mutates_args=(), **_NO_CAPTURE)
def _gather(
    ids: torch.Tensor, table: int, row_shape: Sequence[int], dtype: torch.dtype, bounds: str
) -> torch.Tensor:
    rows: torch.Tensor = _tensor.by_number[table].gather(ids, bounds=bounds)
    if rows.shape[ids.dim() :] != tuple(row_shape) or rows.dtype != dtype:
        raise RuntimeError("the table's rows have changed shape since this code was compiled")
    return rows


@_gather.register_fake
def _(
    ids: torch.Tensor, table: int, row_shape: Sequence[int], dtype: torch.dtype, bounds: str
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, *row_shape), dtype=dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls `function` outside the graph."""
    return function(*arguments, **options)


def gather(table: _tensor.UnifiedTensor, ids: torch.Tensor, bounds: str) -> torch.Tensor:
    """`table.gather(ids)` as a node of the graph."""
    shape, dtype = table._source.shape, getattr(torch, table._source.dtype)
    rows: torch.Tensor = _gather(ids, table._number, list(shape[1:]), dtype, bounds)
    return rows


def read(table: _tensor.UnifiedTensor, key: Any, otherwise: Callable[..., Any]) -> Any:
    """`table[key]`: in the graph if it starts with ids, and by `otherwise` if not."""
    ids, rest = (key[0], key[1:]) if isinstance(key, tuple) and key else (key, ())
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int64, torch.int32)
    if is_ids and all(part is Ellipsis or type(part) in (slice, int) for part in rest):
        rows = gather(table, ids, "raise")
        return rows[(slice(None),) * ids.dim() + rest] if rest else rows
    return eagerly(otherwise, table._source, key)
