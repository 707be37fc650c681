"""A knowledge graph as tables of triples: head, relation and tail, each by its row."""

import csv
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml

import hostgather as hg

SPLITS = ("train", "valid", "test")
MARIUS_SPLITS = ("train_edges", "validation_edges", "test_edges")


@dataclass
class Names:
    """The raw names of entities or of relations. With no map, a row's name is its number."""

    count: int
    id_map: hg.IdMap | None = None

    def row_of(self, name: str) -> int:
        if self.id_map is None:
            if not (name.isdecimal() and int(name) < self.count):
                raise ValueError(f"{name!r} is not a number from 0 to {self.count - 1}")
            return int(name)
        has_numbers = not isinstance(self.id_map.to_ids([0])[0], str)
        return int(self.id_map.to_rows([int(name) if has_numbers else name])[0])

    def names_of(self, rows: list[int]) -> list[str]:
        return list(map(str, rows if self.id_map is None else self.id_map.to_ids(rows)))


@dataclass
class Task:
    splits: dict[str, hg.UnifiedTensor]
    entities: Names
    relations: Names

    def __str__(self) -> str:
        sizes = ", ".join(f"{len(table):,} {name}" for name, table in self.splits.items())
        counts = f"{self.entities.count:,} entities, {self.relations.count:,} relations"
        return f"{counts}, triples: {sizes}"

    def fingerprint(self) -> list[int]:
        """Identifies the data, so that a model that was trained on other data is noticed."""
        checksum = 0
        for piece in pieces_of(self.splits["train"]):
            checksum = zlib.crc32(piece.numpy().data, checksum)
        return [self.entities.count, self.relations.count, checksum]


def as_triples(edges: torch.Tensor) -> torch.Tensor:
    """Plain pairs all get the relation 0."""
    if edges.shape[1] == 2:
        edges = torch.stack([edges[:, 0], torch.zeros_like(edges[:, 0]), edges[:, 1]], 1)
    return edges.long()


def pieces_of(split: hg.UnifiedTensor, size: int = 1 << 20) -> Iterator[torch.Tensor]:
    for start in range(0, len(split), size):
        yield as_triples(split[torch.arange(start, min(start + size, len(split)))])


def make_up(entities: int = 1000, triples: int = 15_000, relations: int = 8) -> Task:
    """Entities come in groups of ten, and a relation pairs each group with one other."""
    random, groups = np.random.default_rng(0), entities // 10
    heads, kinds, members = (
        random.integers(n, size=triples + 2000) for n in (entities, relations, 10)
    )
    tails = ((heads // 10) ^ (kinds + 1)) % groups * 10 + members
    parts = np.split(np.stack([heads, kinds, tails], 1), [triples, triples + 1000])
    splits = dict(zip(SPLITS, map(hg.UnifiedTensor, parts), strict=True))
    return Task(splits, Names(entities), Names(relations))


def load(path: Path) -> Task:
    """Opens a Marius directory, a store from `hostgather import --edges`, or a folder of text."""
    if (path / "dataset.yaml").exists():
        return _from_marius(path)
    if (path / "hostgather.json").exists():
        return _from_store(hg.FeatureStore.open(path))
    # Tables that were taken from a store outlive its files.
    with tempfile.TemporaryDirectory() as folder:
        store = hg.FeatureStore.create(folder)
        store.import_edges(path)
        return _from_store(store, path)


def _splits(
    store: hg.FeatureStore, names: tuple[str, ...], path: object
) -> dict[str, hg.UnifiedTensor]:
    for name in names:
        if name not in store or len(store[name]) == 0:
            raise ValueError(f"{path} needs triples in each of {names}, and has no {name}")
    return {split: store[name] for split, name in zip(SPLITS, names, strict=True)}


def _from_store(store: hg.FeatureStore, source: Path | None = None) -> Task:
    splits = _splits(store, SPLITS, source or store.path)
    entities = hg.IdMap.load(store, "nodes")
    if splits["train"].shape[1] == 2:
        return Task(splits, Names(len(entities), entities), Names(1))
    relations = hg.IdMap.load(store, "relations")
    return Task(splits, Names(len(entities), entities), Names(len(relations), relations))


def _from_marius(path: Path) -> Task:
    def names(count: int, mapping: Path) -> Names:
        if not mapping.exists():
            return Names(count)
        with mapping.open(newline="", encoding="utf-8") as file:
            raw = {int(row): name for name, row in filter(None, csv.reader(file))}
        if raw.keys() != set(range(count)):
            raise ValueError(f"{mapping} must name each of the rows 0 to {count - 1}")
        return Names(count, hg.IdMap([raw[row] for row in range(count)]))

    splits = _splits(hg.FeatureStore.open(path), MARIUS_SPLITS, path)
    facts = yaml.safe_load((path / "dataset.yaml").read_bytes())
    return Task(
        splits,
        names(facts["num_nodes"], path / "nodes/node_mapping.txt"),
        names(facts.get("num_relations", 1), path / "edges/relation_mapping.txt"),
    )
