"""Checkpoints in the model's folder. Each is a store, which changes all at once or not at all."""

import itertools
from pathlib import Path
from typing import Any

from shared import ranks

import hostgather as hg
import hostgather.torch


def stores_in(folder: Path) -> list[Path]:
    """Ranks take turns at two each, so that they have an epoch in common whenever they are killed."""
    if ranks.count() == 1:
        return [folder / "checkpoint"]
    return [folder / f"rank-{ranks.rank()}-of-{ranks.count()}-{turn}" for turn in "ab"]


def save(state: dict[str, Any], folder: Path, turn: int) -> None:
    stores = stores_in(folder)
    path = stores[turn % len(stores)]
    folder.mkdir(parents=True, exist_ok=True)
    is_new = not (path / "hostgather.json").exists()
    store = hg.FeatureStore.create(path) if is_new else hg.FeatureStore.open(path)
    hostgather.torch.save(state | {"turn": turn}, store)
    ranks.wait_for_all()


def latest(folder: Path) -> dict[str, Any] | None:
    """This rank's part of the last checkpoint that all ranks finished."""
    stores = [
        hg.FeatureStore.open(p) for p in stores_in(folder) if (p / "hostgather.json").exists()
    ]
    states = [hostgather.torch.load(store) for store in stores if len(store)]
    by_turn = {state["turn"]: state for state in states}
    common = set.intersection(*ranks.from_each(set(by_turn)))
    return by_turn[max(common)] if common else None


def set_aside(folder: Path) -> Path:
    """Moves the checkpoint to a new folder inside its own, which serves as a `--model` too."""
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    kept = ranks.from_each(next(name for name in names if not name.exists()))[0]
    kept.mkdir(exist_ok=True)
    for path in filter(Path.exists, stores_in(folder)):
        path.rename(kept / path.name)
    return kept
