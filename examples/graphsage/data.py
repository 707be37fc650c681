"""Finding a node-classification task among a store's tables."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import hostgather as hg
from hostgather.distributed import ShardedTensor

from .settings import Settings

# What PyG, OGB, Marius and DGL call each table.
NAMES = {
    "features": ["x", "features", "node_feat", "feat"],
    "labels": ["y", "labels", "node_label", "label"],
    "edges": ["edge_index", "edge", "edges", "train_edges"],
    "train": ["train_idx", "train_mask", "train_nodes", "split/*/train"],
    "valid": ["valid_idx", "val_idx", "val*_mask", "validation_nodes", "split/*/valid"],
    "test": ["test_idx", "test_mask", "test_nodes", "split/*/test"],
}


@dataclass
class Task:
    features: hg.UnifiedTensor | ShardedTensor
    read_all_features: Callable[[], NDArray[Any]]
    labels: torch.Tensor
    """Negative where a node has none."""
    graph: hg.Graph
    splits: dict[str, torch.Tensor]
    """The nodes to train, validate and test on."""
    edge_dtype: str
    """How the data set stores its edges."""
    added_reverse_edges: bool = False

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def __str__(self) -> str:
        sizes = ", ".join(f"{len(nodes):,} {name}" for name, nodes in self.splits.items())
        reverses = " (reverse edges added)" if self.added_reverse_edges else ""
        return (
            f"{self.graph.num_nodes:,} nodes ({sizes}), {self.graph.num_edges:,} edges{reverses}, "
            f"{self.features.shape[1]:,} features, {self.classes} classes"
        )


def make_up(device: str, nodes: int = 5000, classes: int = 5, width: int = 32) -> Task:
    """Noisy features, on a graph whose edges mostly join nodes of one class."""
    random = np.random.default_rng(0)
    labels = np.arange(nodes) % classes
    features = random.normal(size=(classes, width))[labels] + 4 * random.normal(size=(nodes, width))
    sources, targets = random.integers(nodes, size=(2, 5 * nodes))
    alike = random.random(len(targets)) < 0.8
    targets = np.where(alike, targets - labels[targets] + labels[sources], targets)
    graph = hg.Graph.from_edges(sources, targets, nodes, undirected=True)
    shares = torch.from_numpy(random.permutation(nodes)).tensor_split([nodes // 2, nodes * 3 // 4])
    splits = dict(zip(["train", "valid", "test"], shares, strict=True))
    table = hg.UnifiedTensor(features.astype(np.float32), device)
    return Task(table, lambda: np.array(table), torch.from_numpy(labels), graph, splits, "int64")


def load(path: Path, settings: Settings, directed: bool) -> Task:
    """Opens a store, a Marius or OGB directory, or an .npz."""
    store = hg.FeatureStore.open(path)
    keys = list(store.keys())

    def find(role: str) -> str:
        for name in (key for pattern in NAMES[role] for key in keys if fnmatchcase(key, pattern)):
            return name
        raise ValueError(f"{path} has no {role}: none of {NAMES[role]} is among {keys}")

    def read(role: str) -> NDArray[Any]:
        return np.asarray(store[find(role)])

    def read_all() -> NDArray[Any]:
        return np.array(hg.open(path, key=key)[:])

    key, device = find("features"), settings.device
    features = (
        ShardedTensor.open(path, key=key, device=device)
        if settings.sharded
        else hg.open(path, key=key, device=device, residency=settings.residency)
    )
    if settings.cache_all and isinstance(features, hg.UnifiedTensor):
        # Any budget will do: a cache never takes more than the table and its index need.
        features.cache(sys.maxsize)
    nodes = len(features)
    if len(features.shape) != 2:
        raise ValueError(f"the features must have a row for each node, not shape {features.shape}")
    # OGB marks the nodes that have no label with NaN.
    labels = torch.from_numpy(np.nan_to_num(read("labels"), nan=-1).astype(np.int64))
    if labels.numel() != nodes:
        raise ValueError(f"{nodes} nodes need one label each, not shape {tuple(labels.shape)}")

    splits = {}
    for name in ("train", "valid", "test"):
        split = read(name).reshape(-1)
        is_mask = split.dtype == bool or find(name).endswith("_mask")
        splits[name] = torch.from_numpy(
            (np.flatnonzero(split) if is_mask else split).astype(np.int64)
        )
        if len(splits[name]) == 0 or labels[splits[name]].min() < 0:
            raise ValueError(f"{find(name)!r} must name at least one node, and only labelled ones")

    if graphs := hg.Graph.names(store):
        name = "graph" if "graph" in graphs else graphs[0]
        return Task(
            features, read_all, labels.reshape(-1), hg.Graph.load(store, name), splits, "int64"
        )
    edges = read("edges")
    if edges.ndim != 2:
        raise ValueError(f"the edges must be pairs of nodes, not of shape {edges.shape}")
    # Marius puts a relation, if there is one, between the two ends.
    sources, targets = edges if find("edges") == "edge_index" else (edges[:, 0], edges[:, -1])
    graph = hg.Graph.from_edges(sources, targets, nodes)
    one_way = not directed and not np.array_equal(
        graph.in_degrees(), np.bincount(sources, minlength=nodes)
    )
    if one_way:
        del graph
        graph = hg.Graph.from_edges(sources, targets, nodes, undirected=True)
    return Task(features, read_all, labels.reshape(-1), graph, splits, edges.dtype.name, one_way)
