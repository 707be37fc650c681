"""`torch.save` and `torch.load` for a store: atomic, and with the tables streamed."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._store import FeatureStore
from . import _sharded_checkpoint
from ._stand_in import as_tensor
from ._views import table_of

# The entry that holds everything but the tables, as `torch.save` writes it.
_REST = "checkpoint.pt"

_Path = tuple[Any, ...]


def save(state: Any, store: FeatureStore) -> None:
    """Writes a checkpoint over the store's last one: all of it or, after a crash, none.

    Args:
        state: What `torch.save` would take, such as a dict of `state_dict`s and the epoch. Each
            table in it is streamed to an entry named by its keys, such as "model/items.weight".
        store: With a sharded table this is a collective, and every rank opens the same store. It
            gets each table whole, and the first rank's values of everything else.
    """
    if not isinstance(store, FeatureStore):
        raise TypeError(f"save takes a hostgather.FeatureStore, not {type(store).__name__}")
    entries: dict[str, Any] = {}
    names: dict[_Path, str] = {}

    def take_out(path: _Path, value: Any) -> Any:
        if (table := value if _sharded_checkpoint.is_sharded(value) else table_of(value)) is None:
            return value
        name = "/".join(map(str, path))
        while name in entries or name in ("", _REST):
            name += "_"
        entries[name], names[path] = table, name
        return None

    def write(tables: dict[str, Any], shards: dict[str, Any]) -> None:
        rest = io.BytesIO()
        torch.save({"state": without_tables, "tables": names, "shards": shards}, rest)
        store.update(tables | {_REST: np.frombuffer(rest.getbuffer(), np.uint8)})

    without_tables = _map(take_out, state)
    _sharded_checkpoint.save_with_other_ranks(entries, store, write)


def load(store: FeatureStore) -> Any:
    """What `save` was given, on the CPU, with each table as `as_tensor` gives it.

    `load_state_dict` streams those into place. As with torch's `weights_only=True`, the rest may hold
    only tensors and plain Python values.

    Raises:
        KeyError: The store has no checkpoint.
    """
    if _REST not in store:
        raise KeyError(f"{store.path} has no checkpoint")
    rest = io.BytesIO(store[_REST][:].tobytes())
    saved = torch.load(rest, map_location="cpu", weights_only=True)
    tables = {path: as_tensor(store[name]) for path, name in saved["tables"].items()}
    for path, name in saved["tables"].items():
        if shard := saved.get("shards", {}).get(name):
            tables[path] = _sharded_checkpoint.loaded_shard(
                tables[path], range(*shard[:3]), shard[3]
            )
    return _map(tables.get, saved["state"])


def _map(change: Callable[[_Path, Any], Any], value: Any, path: _Path = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to all else."""
    if isinstance(value, dict):
        # This keeps the versions that a module's state_dict has as an attribute.
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _map(change, item, (*path, key))
        return changed
    if type(value) in (list, tuple):
        return type(value)(_map(change, item, (*path, at)) for at, item in enumerate(value))
    return change(path, value)
