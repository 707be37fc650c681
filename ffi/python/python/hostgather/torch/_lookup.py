"""`F.embedding` and `F.embedding_bag` on a table, by torch's rules and without gradients."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._tensor import UnifiedTensor
from .._torch_rows import check_worker
from ..distributed import ShardedTensor
from ..distributed._tensor import reading
from . import _sharded_lookup

Table = UnifiedTensor | ShardedTensor


class Lookup(NamedTuple):
    """Some ids, and how their rows are pooled. With no `mode`, they are not."""

    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    mode: str | None = None
    include_last_offset: bool = False
    padding_idx: int | None = None

    def unpooled(self) -> Lookup:
        return Lookup(self.ids, padding_idx=self.padding_idx)


def refuse_missing_options(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None:
        raise ValueError("max_norm is not supported on a hostgather table; normalise the rows")
    if scale_grad_by_freq:
        raise ValueError("scale_grad_by_freq is not supported on a hostgather table")


def of_embedding(
    rows: int,
    input: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lookup:
    """The arguments of `F.embedding`, checked, for a table of that many rows."""
    refuse_missing_options(max_norm, scale_grad_by_freq)
    return Lookup(_integers(input, "ids"), padding_idx=padding_row(padding_idx, rows))


def of_embedding_bag(
    rows: int,
    input: torch.Tensor,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Lookup:
    """The arguments of `F.embedding_bag`, checked, for a table of that many rows."""
    refuse_missing_options(max_norm, scale_grad_by_freq)
    ids, weights = _integers(input, "ids"), per_sample_weights
    check_mode(mode)
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"per_sample_weights needs the shape {ids.shape}, not {weights.shape}")
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', not {mode!r}")
    if ids.is_nested:
        offsets, include_last_offset = ids.offsets(), True  # type: ignore[attr-defined]
        ids, weights = ids.values(), None if weights is None else weights.values()
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("if input is 2D, then offsets has to be None: each row is a bag")
        include_last_offset = False
    elif ids.dim() != 1:
        raise ValueError(f"input has to be 1D or 2D, not {ids.dim()}D")
    elif offsets is None or _integers(offsets, "offsets").dim() != 1:
        raise ValueError("if input is 1D, then offsets has to be a 1D Tensor")
    return Lookup(ids, offsets, weights, mode, include_last_offset, padding_row(padding_idx, rows))


def check_mode(mode: str) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode has to be one of sum, mean or max, not {mode!r}")


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise AssertionError("Padding_idx must be within num_embeddings")
    return padding_idx % rows


def read(table: Table, lookup: Lookup, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The result of `lookup`. As in torch, a negative id is out of range."""
    check_worker(device)
    if isinstance(table, ShardedTensor):
        return _read_sharded(table, lookup, device, dtype)
    ids, offsets, weights, mode, include_last_offset, padding_idx = lookup
    options = None if device == ids.device else device, dtype, "strict", None, None, None, False
    if mode is None:
        return table._source.gather(ids, None, options)  # type: ignore[no-any-return]
    pooling = offsets, mode, weights, include_last_offset, padding_idx
    return table._source.gather_pooled(ids, pooling, None, options)  # type: ignore[no-any-return]


def _read_sharded(
    table: ShardedTensor, lookup: Lookup, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    if table._is_shared:
        with reading([table]):
            return read(table._held, lookup, device, dtype)
    (found,) = _sharded_lookup.fetch_rows([table], [lookup.ids])
    return _sharded_lookup.result_of(lookup, table, found).to(device, dtype)


def pool(rows: torch.Tensor, lookup: Lookup) -> torch.Tensor:
    """Has torch pool rows that are gathered already, for the gradients that need their values."""
    ids, arrays = lookup.ids, (lookup.offsets, lookup.weights)
    offsets, weights = (None if array is None else array.to(rows.device) for array in arrays)
    assert lookup.mode is not None
    count, rows = ids.numel(), rows.flatten(0, -2)
    if lookup.include_last_offset and offsets is not None:
        # torch would pool the ids after a short last offset in some modes, which the core refuses.
        message = "with include_last_offset, the last offset must be the number of ids"
        torch._assert_async((offsets[-1:] == count).all(), message)
    positions = torch.arange(count, device=rows.device).view(ids.shape)
    if lookup.padding_idx is not None:
        positions = positions.masked_fill(ids.to(rows.device) == lookup.padding_idx, count)
        rows = F.pad(rows, (0, 0, 0, 1))
    return F.embedding_bag(
        positions,
        rows,
        offsets,
        mode=lookup.mode,
        per_sample_weights=None if weights is None else weights.to(rows.dtype),
        include_last_offset=lookup.include_last_offset,
        padding_idx=None if lookup.padding_idx is None else count,
    )


def needs_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and torch.is_grad_enabled() and tensor.requires_grad


def local_part(table: Table) -> UnifiedTensor:
    """The rows that this process can reach: all, unless the table is spread over several hosts."""
    return table._held if isinstance(table, ShardedTensor) else table


def dtype_of(table: Table) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, local_part(table)._source.dtype)
    return dtype


def _integers(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype == torch.bool:
        raise RuntimeError(f"{name} must be integers, not {tensor.dtype}")
    return tensor
