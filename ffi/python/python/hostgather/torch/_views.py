"""Plain tensors over a table's own memory, and who may write through them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _assigning
from .._create import zeros
from .._frameworks.torch import TORCH
from .._source import pieces_of
from .._tensor import UnifiedTensor

# The table that each whole view shows, so that `save` can stream it.
table_under: Any = WeakIdKeyDictionary()

# A fork copies torch's tensors and shares the library's memory. So that a child cannot change its
# parent's model unasked, the tables in `_private` become `inherited` there, and take no writes.
_private: weakref.WeakSet[UnifiedTensor] = weakref.WeakSet()
inherited: weakref.WeakSet[UnifiedTensor] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: inherited.update(_private))


def keep_private(table: UnifiedTensor) -> None:
    """Keeps forked children from writing to the table, until `share` is called."""
    _private.add(table)


def share(table: UnifiedTensor) -> None:
    """torch's `share_memory_`: children that are forked from now on write to the same rows."""
    if (wrapped := _wrapped_by(table)) is not None:
        wrapped.share_memory_()  # type: ignore[no-untyped-call]
    _private.discard(table)


def is_inherited(table: UnifiedTensor) -> bool:
    """Whether a write would reach a parent process that did not share the table."""
    if table in inherited and table.info()["backing"] == "borrowed":
        inherited.discard(table)
    return table in inherited


def is_writable(table: UnifiedTensor) -> bool:
    """False for read-only, quantised and disk tables."""
    source = table._source
    return source.has_views and source.table().memory().writable


def is_in_a_file(table: UnifiedTensor) -> bool:
    """Whether writes to the table reach a file."""
    return is_writable(table) and table.info()["backing"] == "mapped"


def why_read_only(table: UnifiedTensor) -> str | None:
    """The cause and a remedy, if this process may not write to the table."""
    if not is_writable(table):
        return (
            "this hostgather table is read-only, quantised or on disk; "
            "clone() the rows to change a copy, or open its file with writable=True"
        )
    if is_inherited(table):
        return (
            "this process is a fork, and would change its parent's hostgather table; to share the "
            "rows, call model.share_memory() before the fork, or else use copy.deepcopy(model)"
        )
    return None


def view_of(table: UnifiedTensor) -> torch.Tensor:
    """The rows of a writable table, once devices have finished with them."""
    table.synchronize()
    # While the view lives, the host waits for each write that a device queues.
    view: torch.Tensor = table._source.expose(table._source.torch_view())
    table_under[view] = table
    return view


def version_of(table: UnifiedTensor) -> int:
    """A number that changes whenever torch writes through a view of the table."""
    return table._source.torch_version()


def _wrapped_by(table: UnifiedTensor) -> torch.Tensor | None:
    return getattr(table._source, "tensor", None)


@contextlib.contextmanager
def writing(table: UnifiedTensor) -> Iterator[torch.Tensor]:
    """A view to write through. Caches catch up afterwards."""
    if reason := why_read_only(table):
        raise RuntimeError(reason)
    try:
        with torch.no_grad():
            yield view_of(table)
    finally:
        table.refresh()


def assign(table: UnifiedTensor, key: Any, value: Any) -> None:
    """torch's `[] =` on the table, as one write."""
    if reason := why_read_only(table):
        raise RuntimeError(reason)
    _assigning.assign(table._source, key, value, TORCH)
    # Autograd refuses a saved view whose version has changed.
    torch.autograd.graph.increment_version(table._source.torch_view())


def table_of(rows: Any) -> UnifiedTensor | None:
    """The table that `rows` is, stands for, or is a whole view of."""
    if isinstance(rows, torch.Tensor):
        table = getattr(rows, "_table", None)
        rows = table_under.get(rows) if table is None else table
    return rows if isinstance(rows, UnifiedTensor) else None


def pieces(
    source: torch.Tensor | UnifiedTensor, rows: range | None = None
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Those rows of `source`, by default all, a piece at a time. Each comes with its place."""
    table, rows = table_of(source), range(len(source)) if rows is None else rows
    row_bytes = torch.Size(source.shape[1:]).numel() * source.element_size()
    for place in pieces_of(len(rows), row_bytes):
        wanted = rows[place]
        if table is None:
            yield place, source[wanted.start : wanted.stop : wanted.step]
        else:
            ids = torch.arange(wanted.start, wanted.stop, wanted.step, device="cpu")
            yield place, table.gather(ids)


def copy_rows(table: UnifiedTensor, source: torch.Tensor | UnifiedTensor) -> None:
    """Overwrites the table with the rows of `source`."""
    if tuple(source.shape) != tuple(table.shape):
        raise ValueError(f"the table has shape {tuple(table.shape)}, not {tuple(source.shape)}")
    with writing(table) as view:
        for place, piece in pieces(source):
            view[place] = piece


def copy_of(source: torch.Tensor | UnifiedTensor, dtype: torch.dtype) -> UnifiedTensor:
    """A new table in memory, with the rows of `source`."""
    table = zeros(tuple(source.shape), dtype)
    copy_rows(table, source)
    return table


def has_rows(table: UnifiedTensor, source: torch.Tensor) -> bool:
    """Whether `copy_rows` would leave the table as it is."""
    return table_of(source) is table or all(
        has_values(table.gather(torch.arange(place.start, place.stop, device="cpu")), piece)
        for place, piece in pieces(source)
    )


def has_values(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether `target.copy_(source)` would change no bit."""
    pair = target, source.detach().to(target).expand_as(target)
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in pair))


def only_moves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `to` or `cuda` name nothing but a device."""
    names_a_device = all(isinstance(each, torch.device | str | int) for each in args[:1])
    return names_a_device and len(args) < 2 and kwargs.keys() <= {"device", "non_blocking"}
