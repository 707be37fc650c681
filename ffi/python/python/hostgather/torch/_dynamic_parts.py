"""What a `state_dict` has for a sharded table that grows, and how the ranks' parts become one.

`state_dict()` is often called by one rank alone, so it makes no collective. It gives values that
refuse to be saved, other than by `hostgather.torch.save`.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from .._source import pieces_of
from ..distributed._ranks import Call, Ranks
from . import _dynamic_ids
from ._dynamic_ids import Array

Arrays = dict[str, Array]


class Part:
    """One array of one rank's part of a table, or of an optimiser's state for it."""

    def __init__(self, ranks: Ranks, arrays: Arrays, name: str) -> None:
        self.ranks, self.arrays, self.name = ranks, arrays, name

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            "this is one rank's part of a table that grows, and the others' rows would be lost; call "
            "hostgather.torch.save on every rank, and hostgather.torch.load then gives the whole"
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse()

    def __deepcopy__(self, memo: object) -> Part:
        # Nothing changes it.
        return self

    def __repr__(self) -> str:
        return f"<rank {self.ranks.rank}'s part of the {self.name} of a table that grows>"


def parts_of(ranks: Ranks, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return {name: Part(ranks, arrays, name) for name in arrays}


def wholes(
    parts: Mapping[str, Part], folder: Any, spools: contextlib.ExitStack
) -> dict[str, Array | None]:
    """On the first rank, each array as one process would have it. It is a collective.

    Rows and their state go a piece at a time to files in `folder`, which `spools` closes.
    """
    by_table: dict[int, dict[str, Part]] = {}
    for key, part in parts.items():
        by_table.setdefault(id(part.arrays), {})[key] = part
    found: dict[str, Array | None] = {}
    for some in by_table.values():
        first = next(iter(some.values()))
        whole = _whole(first.ranks, first.arrays, folder, spools)
        found |= {key: whole.get(part.name) for key, part in some.items()}
    return found


def _whole(ranks: Ranks, own: Arrays, folder: Any, spools: contextlib.ExitStack) -> Arrays:
    large = {name: array for name, array in own.items() if array.dtype == np.float32}
    small = {name: array for name, array in own.items() if name not in large}
    of_each, whole, places = _to_first(ranks, small), {}, []

    def begin() -> list[int]:
        if ranks.rank > 0:
            return []
        ids = [_dynamic_ids.unpacked(theirs["ids"]) for theirs in of_each]
        whole["ids"], order = _dynamic_ids.in_order(ids)
        whole.update(_bookkeeping(of_each, order))
        places.extend(np.split(order.argsort(), np.cumsum([len(some) for some in ids])[:-1]))
        for name, array in large.items():
            whole[name] = _spool((len(order), *array.shape[1:]), folder, spools)
        return [len(some) for some in ids]

    longest = max(ranks.from_each(Call.SAVE, begin)[0])
    for name, array in large.items():
        row_bytes = array.itemsize * int(np.prod(array.shape[1:]))
        for piece in pieces_of(longest, row_bytes * ranks.count):
            arrived = _to_first(ranks, array[piece])
            for place, rows in zip(places, arrived, strict=False):
                whole[name][place[piece]] = rows
    return whole


def _to_first(ranks: Ranks, value: Any) -> list[Any]:
    return ranks.exchange(Call.SAVE, [value] + [None] * (ranks.count - 1))


def _bookkeeping(of_each: list[Arrays], order: Array) -> Arrays:
    """The counters and, if the parts are a table's, its scores and the ids that have no row yet."""
    counters = np.max([theirs["counters"] for theirs in of_each], 0)
    if "waiting" not in of_each[0]:
        return {"counters": counters}
    waiting = np.concatenate([theirs["waiting"] for theirs in of_each])
    scores = np.concatenate([_on_clock(theirs, counters[0]) for theirs in of_each])
    return {
        "counters": counters,
        "waiting": waiting[waiting[:, 0].argsort()],
        "scores": scores[order] if len(scores) else scores,
    }


def _on_clock(part: Arrays, clock: int) -> Array:
    """A part's scores with their times scaled to `clock`.

    Each part counts only the ids that it served, so a quiet part's rows would otherwise seem old.
    """
    scores: Array = part["scores"].copy()
    times = scores[:, 1] * (clock / max(part["counters"][0], 1))
    scores[:, 1] = np.minimum(times, clock)
    return scores


def _spool(shape: tuple[int, ...], folder: Any, spools: contextlib.ExitStack) -> Array:
    """Floats in a file that has no name, so that a kill leaves nothing."""
    if 0 in shape:
        return np.empty(shape, np.float32)
    file = spools.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    # On a full disk this raises, where a write to the mapping would kill the process.
    os.posix_fallocate(file.fileno(), 0, 4 * int(np.prod(shape)))
    return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))
