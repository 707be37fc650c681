"""`torch.save` and `torch.load` for a store: atomic, and with the tables streamed."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._errors import FormatError
from .._store import FeatureStore
from . import _sharded_checkpoint
from ._dynamic_copies import SavedCopy
from ._dynamic_parts import Part
from ._stand_in import as_tensor
from ._views import table_of

# The entry that holds everything but the tables, as `torch.save` writes it.
_REST = "checkpoint.pt"

_ONLY_PLAIN = (
    "a checkpoint holds only tensors and plain Python values, so convert it, as with float(), "
    "tolist() or torch.as_tensor(); an IdMap or a Graph has its own save(store, name)"
)

_Path = tuple[Any, ...]


def save(state: Any, store: FeatureStore) -> None:
    """Writes a checkpoint over the store's last one: all of it or, after a crash, none.

    The last one's tables go with it. Other entries stay, unless a table takes their name.

    Args:
        state: Tensors and plain Python values, such as a dict of `state_dict`s and the epoch. Each
            table in it is streamed to an entry named by its keys, such as "model/items.weight".
        store: With a sharded table this is a collective, and every rank opens the same store. It
            gets each table whole, and the first rank's values of everything else.

    Raises:
        TypeError: `state` has a value that `load` would refuse. The last checkpoint is kept.
    """
    if not isinstance(store, FeatureStore):
        raise TypeError(f"save takes a hostgather.FeatureStore, not {type(store).__name__}")
    entries: dict[str, Any] = {}
    names: dict[_Path, str] = {}

    def take_out(path: _Path, value: Any) -> Any:
        if (table := _table_to_stream(value)) is None:
            return value
        name = "/".join(map(str, path))
        while name in entries or name in ("", _REST):
            name += "_"
        entries[name], names[path] = table, name
        return None

    def write(tables: dict[str, Any], shards: dict[str, Any]) -> None:
        # Sharded or not, a growing table gets store entries only for its rows and optimiser state.
        joined = {
            path: torch.from_numpy(tables.pop(name))
            for path, name in names.items()
            if isinstance(entries[name], Part) and tables[name].dtype != np.float32
        }
        streamed = {path: name for path, name in names.items() if path not in joined}
        rest = _checked_bytes(
            {"state": _map(joined.get, without_tables), "tables": streamed, "shards": shards}
        )
        outdated = [name for name in _tables_of_last(store) if name not in tables]
        store._replace(tables | {_REST: np.frombuffer(rest, np.uint8)}, outdated)

    without_tables = _map(take_out, state)
    _sharded_checkpoint.save_with_other_ranks(entries, store, write)


def load(store: FeatureStore) -> Any:
    """What `save` was given, on the CPU, with each table as `as_tensor` gives it.

    Those are the files as they were saved, and `load_state_dict` streams them into place.

    Raises:
        KeyError: The store has no checkpoint.
        FormatError: It is damaged.
    """
    if not isinstance(store, FeatureStore):
        raise TypeError(f"load takes a hostgather.FeatureStore, not {type(store).__name__}")
    if _REST not in store:
        raise KeyError(f"{store.path} has no checkpoint")
    saved = _read(store._saved(_REST)[:].tobytes(), "cpu")
    tables = {path: as_tensor(store._saved(name)) for path, name in saved["tables"].items()}
    for path, name in saved["tables"].items():
        if shard := saved.get("shards", {}).get(name):
            tables[path] = _sharded_checkpoint.loaded_shard(
                tables[path], range(*shard[:3]), shard[3]
            )
    return _map(tables.get, saved["state"])


def _table_to_stream(value: Any) -> Any:
    """What goes to an entry of its own, if `value` does."""
    if isinstance(value, SavedCopy) and value.is_floating_point():
        return value._plain()
    if isinstance(value, Part) or _sharded_checkpoint.is_sharded(value):
        return value
    return table_of(value)


def _bytes_of(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _read(saved: bytes, device: str) -> Any:
    """It runs no code that a checkpoint names."""
    return torch.load(io.BytesIO(saved), map_location=device, weights_only=True)


def _can_be_read(saved: bytes) -> bool:
    try:
        _read(saved, "meta")
    except pickle.UnpicklingError:
        return False
    return True


def _checked_bytes(rest: dict[str, Any]) -> bytes:
    """`rest` as `torch.save` writes it, if `load` will take that."""

    def refuse_unreadable(path: _Path, value: Any) -> None:
        if not _can_be_read(_bytes_of(value)):
            where = "".join(f"[{key!r}]" for key in path)
            raise TypeError(f"state{where} is of the type {type(value).__name__}; {_ONLY_PLAIN}")

    if _can_be_read(saved := _bytes_of(rest)):
        return saved
    _map(refuse_unreadable, rest["state"])
    raise TypeError(f"state has a key or a kind of dict that load would refuse; {_ONLY_PLAIN}")


def _tables_of_last(store: FeatureStore) -> list[str]:
    """The entries of the checkpoint that is there now, which another handle may have written."""
    now = FeatureStore.open(store.path)
    try:
        return list(_read(now._saved(_REST)[:].tobytes(), "meta")["tables"].values())
    except (KeyError, FormatError, pickle.UnpicklingError):
        # A missing or unreadable old checkpoint must not stop a new one from being saved.
        return []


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
