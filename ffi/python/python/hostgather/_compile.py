"""The custom ops that stand for gathers in `torch.compile`. Imported while torch traces."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _indexing, _options
from ._source import Source, by_number

if torch.__version__ < "2.7":
    raise RuntimeError(
        f"torch.compile needs torch 2.7 or later for a hostgather table, not {torch.__version__}"
    )

# Keep the ops out of CUDA graphs: an op holds its ids after it returns, and writes on the host
# cannot wait for a graph's replays.
_NO_CAPTURE: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


def custom_op(name: str) -> Callable[[Callable[..., Any]], "torch._library.custom_ops.CustomOpDef"]:
    """Makes a function an op of the compiled graph, which stays out of CUDA graphs."""
    define = torch.library.custom_op(f"hostgather::{name}", mutates_args=(), **_NO_CAPTURE)
    return define if _NO_CAPTURE else lambda function: define(_refusing_capture(function))


def _refusing_capture(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an op raise during CUDA graph capture, since torch 2.7 cannot leave it out."""

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            raise RuntimeError(
                'CUDA graphs, as in mode="reduce-overhead", need torch 2.8 or later for a '
                f"hostgather table, not {torch.__version__}"
            )
        return function(*arguments, **options)

    return checked


@custom_op("gather")
def _gather(
    ids: torch.Tensor, table: int, row_shape: Sequence[int], dtype: torch.dtype, bounds: str
) -> torch.Tensor:
    options = None, dtype, bounds, None, None, None, False
    rows: torch.Tensor = _source(table, row_shape).gather(ids, None, options)
    return rows


@_gather.register_fake
def _(
    ids: torch.Tensor, table: int, row_shape: Sequence[int], dtype: torch.dtype, bounds: str
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, *row_shape), dtype=dtype)


@custom_op("gather_pooled")
def _gather_pooled(
    ids: torch.Tensor,
    table: int,
    row_shape: Sequence[int],
    dtype: torch.dtype,
    offsets: torch.Tensor | None,
    include_last_offset: bool,
    weights: torch.Tensor | None,
    mode: str,
    padding_idx: int | None,
    bounds: str,
) -> torch.Tensor:
    pooling = offsets, mode, weights, include_last_offset, padding_idx
    options = None, dtype, bounds, None, None, None, False
    rows: torch.Tensor = _source(table, row_shape).gather_pooled(ids, pooling, None, options)
    return rows


@_gather_pooled.register_fake
def _(
    ids: torch.Tensor,
    table: int,
    row_shape: Sequence[int],
    dtype: torch.dtype,
    offsets: torch.Tensor | None,
    include_last_offset: bool,
    *options: Any,
) -> torch.Tensor:
    bags = ids.shape[:-1] if offsets is None else (offsets.shape[0] - int(include_last_offset),)
    return ids.new_empty((*bags, *row_shape), dtype=dtype)


def _source(number: int, row_shape: Sequence[int]) -> Source:
    if (source := by_number.get(number)) is None:
        raise RuntimeError("this graph reads a hostgather table that is gone or in another process")
    source.table()
    if source.shape[1:] != tuple(row_shape):
        raise RuntimeError("the table's rows have changed shape since this code was compiled")
    return source


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls `function` outside the graph."""
    return function(*arguments, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _call_eagerly(source: Source, method: str, *arguments: Any) -> Any:
    return getattr(source, method)(*arguments)


def _number_of(source: Source) -> int:
    """The table's number in a graph: stable for torch's compile cache, but random on export."""
    return _unique_number(source.number) if _is_exporting() else source.number


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _is_exporting() -> bool:
    """Kept from being traced, since torch's function would then say yes under `torch.compile`."""
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _unique_number(number: int) -> int:
    """Another number for a table, which no table of another process has."""
    by_number[unique := secrets.randbits(63)] = by_number[number]
    return unique


def _fits_a_graph(arrays: Sequence[Any], out: Any, options: tuple[Any, ...]) -> bool:
    device, _, _, route, max_sms, stream, check = options
    if check or any(option is not None for option in (out, device, route, max_sms, stream)):
        return False
    return all(array is None or isinstance(array, torch.Tensor) for array in arrays)


def gather(source: Source, ids: Any, out: Any, options: tuple[Any, ...]) -> Any:
    """`source.gather` as an op of the graph, or eagerly if the op cannot take the arguments."""
    if ids is None or not _fits_a_graph([ids], out, options):
        return _call_eagerly(source, "gather", ids, out, options)
    _, dtype, bounds, *_ = options
    dtype = _torch_dtype(source.dtype if dtype is None else dtype)
    return _gather(ids, _number_of(source), list(source.shape[1:]), dtype, bounds)


def gather_pooled(
    source: Source, ids: Any, pooling: tuple[Any, ...], out: Any, options: tuple[Any, ...]
) -> Any:
    """`source.gather_pooled`, likewise."""
    offsets, mode, weights, include_last_offset, padding_idx = pooling
    if ids is None or not _fits_a_graph([ids, offsets, weights], out, options):
        return _call_eagerly(source, "gather_pooled", ids, pooling, out, options)
    _, dtype, bounds, *_ = options
    if dtype is None:
        dtype = "float32" if source.dtype.startswith("float8") else source.dtype
    return _gather_pooled(
        ids,
        _number_of(source),
        list(source.shape[1:]),
        _torch_dtype(dtype),
        offsets,
        include_last_offset,
        None if weights is None else weights.detach(),
        mode,
        padding_idx,
        bounds,
    )


def _torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else _dtype_named(dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _dtype_named(dtype: Any) -> Any:
    return getattr(torch, _options.dtype_name(dtype))


def read(source: Source, key: Any) -> Any:
    """`table[key]`: in the graph if it starts with ids."""
    ids, rest = (key[0], key[1:]) if isinstance(key, tuple) and key else (key, ())
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int64, torch.int32)
    if is_ids and all(part is Ellipsis or type(part) in (slice, int) for part in rest):
        rows = gather(source, ids, None, (None, None, "raise", None, None, None, False))
        return rows[(slice(None),) * ids.dim() + rest] if rest else rows
    return eagerly(_indexing.read, source, key)
