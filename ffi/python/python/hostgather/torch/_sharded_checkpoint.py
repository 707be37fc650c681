"""Sharded tables on their way into a store, and shards that were saved one by one."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from .. import _create
from .._source import pieces_of
from .._store import FeatureStore
from .._tensor import UnifiedTensor
from ..distributed import ShardedTensor
from ..distributed._ranks import Call, Ranks
from . import _dynamic_parts, _read_only, _views
from ._dynamic_parts import Part
from ._own_rows import OwnRows
from ._sharded_view import ShardedView

Write = Callable[[dict[str, Any], dict[str, Any]], object]
"""Saves tables by name, with a note of which rows they are for those that are shards."""


def is_sharded(value: object) -> bool:
    return isinstance(value, ShardedView) and not value._is_one_row


def save_with_other_ranks(tables: dict[str, Any], store: FeatureStore, write: Write) -> None:
    """Calls `write` on the ranks that must. If a table is sharded, it is a collective."""
    views = {name: table for name, table in tables.items() if isinstance(table, ShardedView)}
    parts = {name: table for name, table in tables.items() if isinstance(table, Part)}
    groups = {view._own.ranks for view in views.values()} | {part.ranks for part in parts.values()}
    if len(groups) > 1:
        raise ValueError("a checkpoint's sharded tables must all belong to one process group")
    ranks = groups.pop() if groups else None
    if ranks is not None and _have_one_store(ranks, views, list(parts), store):
        with contextlib.ExitStack() as spools:
            whole = tables | {name: _whole(view, store, spools) for name, view in views.items()}
            whole |= _dynamic_parts.wholes(parts, store.path, spools)
            ranks.from_each(Call.SAVE, lambda: write(whole, {}) if ranks.rank == 0 else None)
        # A handle sees a store as it was when it last wrote.
        ranks.from_each(Call.SAVE, lambda: _reopen(store) if ranks.rank > 0 else None)
        return
    if parts:
        raise ValueError("all ranks must save a sharded table that grows to one store")
    owns = {name: view._own for name, view in views.items()}
    shards = {name: (o.own.start, o.own.stop, o.own.step, o.rows) for name, o in owns.items()}
    write(tables | {name: _as_stored(own.local) for name, own in owns.items()}, shards)


def _reopen(store: FeatureStore) -> None:
    store._tables.clear()
    store._connect(create=False)


def _have_one_store(
    ranks: Ranks, views: Mapping[str, ShardedView], parts: list[str], store: FeatureStore
) -> bool:
    """Whether all ranks gave the same store. Otherwise each must have its own. It is a collective."""

    def describe() -> tuple[str, list[Any]]:
        for view in views.values():
            if view._live is not None:
                view._live.table._check_whole()
                view._live.table._held.synchronize()
        return os.path.realpath(store.path), [
            *((name, view.shape) for name, view in views.items()),
            *parts,
        ]

    paths, tables = zip(*ranks.from_each(Call.SAVE, describe), strict=True)
    if any(theirs != tables[0] for theirs in tables):
        raise ValueError("every rank must save the same sharded tables, under the same keys")
    if len(set(paths)) not in (1, ranks.count):
        raise ValueError(f"all ranks must save to one store, or each to its own, not to {paths}")
    return len(set(paths)) == 1


def _whole(view: ShardedView, store: FeatureStore, spools: contextlib.ExitStack) -> Any:
    """On the first rank, all rows of the view."""
    if view._live is not None and view._live.table._is_shared:
        return _as_stored(view._all_rows())
    return _spool(view._own, store, spools)


def _as_stored(rows: torch.Tensor) -> Any:
    return rows if (table := _views.table_of(rows)) is None else table


def _spool(
    own: OwnRows, store: FeatureStore, spools: contextlib.ExitStack
) -> UnifiedTensor | torch.Tensor | None:
    """On the first rank, all ranks' rows in a file that has no name, so that a kill leaves nothing."""
    assert own.ranks is not None
    ranks = own.ranks
    file: IO[bytes] | None = None
    if own.rows * own.row_bytes == 0:
        return torch.empty(own.shape, dtype=own.local.dtype, device="cpu")
    with ranks.announcing_failure(Call.SAVE):
        if ranks.rank == 0:
            file = spools.enter_context(tempfile.TemporaryFile(dir=store.path))  # noqa: SIM115
    for piece in pieces_of(own.rows, own.row_bytes):
        rows = own.collect(range(piece.start, piece.stop), receiver=0)
        with ranks.announcing_failure(Call.SAVE):
            if file is not None:
                file.write(rows.flatten().view(torch.uint8).numpy().data)
                file.flush()
    if file is None:
        return None
    with ranks.announcing_failure(Call.SAVE):
        layout: dict[str, Any] = {"offset": 0, "shape": own.shape, "dtype": own.local.dtype}
        path = f"/proc/self/fd/{file.fileno()}"
        return spools.enter_context(_create.open(path, residency="map", **layout))


def loaded_shard(saved: torch.Tensor, own: range, rows: int) -> ShardedView:
    """Some rows of a table of that many, which load only where a rank owns no others."""
    if (table := _views.table_of(saved)) is not None:
        saved = _read_only.whole(table)
    return ShardedView(OwnRows(saved, own, rows))


# Checkpoints of release 0.1 have each rank's shard as a plain tensor.


def as_own_rows(saved: Any, table: ShardedTensor) -> Any:
    """A tensor that has as many rows as this rank owns, and not the table's, is this rank's shard."""
    rows = saved.shape[:1] if isinstance(saved, torch.Tensor) else None
    is_shard = rows == (len(table._own_rows),) != (len(table),)
    return loaded_shard(saved, table._own_rows, len(table)) if is_shard else saved


def with_shard_as(key: str, state: dict[str, Any], table: ShardedTensor) -> dict[str, Any]:
    """`state` with this rank's shard of a weight, which had a key of its own, under `key`."""
    own_key = f"{key}_{table._partition.kind}_{table._ranks.rank}_of_{table._ranks.count}"
    if own_key not in state:
        return state
    rest = {name: value for name, value in state.items() if name != own_key}
    return rest | {key: as_own_rows(state[own_key], table)}
