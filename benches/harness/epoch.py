"""A GraphSAGE epoch with hostgather's NeighborLoader and with PyG's, which samples with pyg-lib."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data

import hostgather.pyg

from .machine import threads
from .workloads import FANOUTS, Scope, power_law_edges

# As ogbn-products has them.
FEATURES, CLASSES, EDGES_A_NODE = 100, 47, 25
NODES_A_SEED, BATCH_SIZE, HIDDEN = 40, 1024, 128


def seconds_of(loader: Any, step: Callable[[Any], object], device: str) -> float:
    started = time.perf_counter()
    for batch in loader:
        step(batch.to(device))
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def trainer(device: str) -> Callable[[Any], None]:
    model = torch_geometric.nn.GraphSAGE(FEATURES, HIDDEN, len(FANOUTS), CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        # Each layer works only on the nodes that the next one needs.
        scores = model(
            batch.x,
            batch.edge_index,
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        seeds = slice(batch.batch_size)
        torch.autograd.backward(torch.nn.functional.cross_entropy(scores[seeds], batch.y[seeds]))
        optimizer.step()

    return step


def check(name: str, loader: Any, data: Any, seeds: torch.Tensor) -> None:
    seen = []
    for batch in loader:
        batch = batch.to("cpu")
        if not (
            torch.equal(batch.x, data.x[batch.n_id])
            and torch.equal(batch.y, data.y[batch.n_id])
            and torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        ):
            raise SystemExit(f"{name} gave a wrong batch")
        seen.append(batch.n_id[: batch.batch_size])
    if not torch.equal(torch.cat(seen).sort().values, seeds.sort().values):
        raise SystemExit(f"{name} did not give each seed once")


def measure(scope: Scope) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_num_threads(threads())
    nodes, device = scope.nodes, "cuda" if torch.cuda.is_available() else "cpu"
    edges = torch.from_numpy(np.stack(power_law_edges(nodes, EDGES_A_NODE * nodes)))
    data = Data(
        x=torch.randn(nodes, FEATURES), y=torch.randint(CLASSES, (nodes,)), edge_index=edges
    )
    seeds = torch.randperm(nodes)[: max(1, nodes // NODES_A_SEED)]
    shared: dict[str, Any] = {"input_nodes": seeds, "batch_size": BATCH_SIZE, "shuffle": True}
    theirs, workers = torch_geometric.loader.NeighborLoader, min(threads(), 8)
    loaders = {
        "hostgather": hostgather.pyg.NeighborLoader(data, FANOUTS, device=device, **shared),
        "PyG": theirs(data, FANOUTS, **shared),
        f"PyG, {workers} workers": theirs(
            data, FANOUTS, num_workers=workers, persistent_workers=True, **shared
        ),
    }
    for name, loader in loaders.items():
        check(name, loader, data, seeds)

    cells = []
    for work, step in [("loading alone", id), ("training", trainer(device))]:
        rounds = [
            [seconds_of(loader, step, device) for loader in loaders.values()]
            for _ in range(scope.rounds)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        cells.append({"work": work, "seconds": dict(zip(loaders, medians, strict=True))})
    gpu = {"gpu": torch.cuda.get_device_name()} if device == "cuda" else {}
    return gpu | {"nodes": nodes, "edges": edges.shape[1], "seeds": len(seeds), "cells": cells}
