"""The checkpoint in the model's folder: one store for any number of ranks, which changes all at once."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from shared import ranks

import hostgather as hg
import hostgather.torch


def save(state: dict[str, Any], folder: Path) -> None:
    hostgather.torch.save(state, ranks.open_store(folder / "checkpoint"))


def latest(folder: Path) -> dict[str, Any] | None:
    saved = _load(folder / "checkpoint")
    return _join_shards(folder) if saved is None else saved


def set_aside(folder: Path) -> Path:
    """Moves the checkpoint to a new folder inside its own, which serves as a `--model` too."""
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    kept = ranks.from_each(next(name for name in names if not name.exists()))[0]
    if ranks.rank() == 0:
        kept.mkdir()
        for path in [*folder.glob("checkpoint"), *folder.glob("rank-*-of-*")]:
            path.rename(kept / path.name)
    return kept


def _load(path: Path) -> Any:
    store = hg.FeatureStore.open(path) if (path / "hostgather.json").exists() else None
    return hostgather.torch.load(store) if store else None


def _join_shards(folder: Path) -> dict[str, Any] | None:
    """Joins a checkpoint of release 0.1, in which each rank wrote to two stores alternately.

    It takes the last save that every rank finished.
    """
    turns: dict[tuple[int, int], dict[int, Any]] = defaultdict(dict)
    for path in folder.glob("rank-*-of-*"):
        _, rank, _, count, _ = path.name.split("-")
        if state := _load(path):
            turns[state["turn"], int(count)][int(rank)] = state
    if not (finished := [key for key, states in turns.items() if len(states) == key[1]]):
        return None
    states = [state for _, state in sorted(turns[max(finished)].items())]

    def whole(shards: list[torch.Tensor]) -> torch.Tensor:
        rows = shards[0].new_empty(sum(map(len, shards)), *shards[0].shape[1:])
        for rank, shard in enumerate(shards):
            rows[rank :: len(shards)] = shard[:]
        return rows

    joined: dict[str, Any] = states[0]
    for name in (of_entities := joined["optimizers"][0]["state"][0]).keys() - {"step"}:
        of_entities[name] = whole([state["optimizers"][0]["state"][0][name] for state in states])
    keys = [f"entities.weight_remainder_{rank}_of_{len(states)}" for rank in range(len(states))]
    shards = [state["model"].pop(key) for state, key in zip(states, keys, strict=True)]
    joined["model"]["entities.weight"] = whole(shards)
    return joined
