"""Loaders and graphs, beside what torch and NumPy offer. `pyg` has the samplers."""

import os
import time
from typing import Any

import numpy as np
import torch

import hostgather as hg

from ..bench import Bench
from ..case import Call, Function, Race, case
from ..inputs import fill, power_law_edges


@case(columns=[30], width=[1], batch=[200], batches=[100, 1000])
@case(columns=[2], width=[128], batch=[4096], batches=[100])
def epoch(bench: Bench, columns: int, width: int, batch: int, batches: int) -> Race:
    """{batches:,} batches of {batch:,} from a `Loader` over {columns} tables of width {width}"""
    rows, batch = bench.size(1_000_000), bench.size(batch, 3)
    tensors = {f"c{at}": torch.rand(rows, width).squeeze(1) for at in range(columns)}
    seeds = torch.randint(rows, (bench.size(batches) * batch,))
    tables = {name: hg.UnifiedTensor(tensor) for name, tensor in tensors.items()}
    loader = hg.Loader(tables, seeds, batch_size=batch)

    def ours(_: None) -> list[torch.Tensor]:
        for made in loader:
            last = [made[name] for name in tensors]
        return last

    def torchs(_: None) -> list[torch.Tensor]:
        for ids in seeds.split(batch):  # type: ignore[no-untyped-call]
            last = [tensor.index_select(0, ids) for tensor in tensors.values()]
        return last

    return Race(ours, {"a loop of `index_select`": torchs})


def power_law_graph(nodes: int, degree: int) -> hg.Graph:
    return hg.Graph.from_edges(*power_law_edges(nodes, nodes * degree), nodes)


def dense_graph(bench: Bench) -> hg.Graph:
    return bench.kept(power_law_graph, bench.size(400_000, 2_000), 50)


@case(seeds=[1024, 8192])
def labor_rows(bench: Bench, seeds: int) -> str:
    """Rows in a batch of {seeds:,} with LABOR, and with uniform sampling"""
    graph = dense_graph(bench)
    ids = bench.ids(graph.num_nodes, seeds)()
    samplers = (hg.NeighborSampler(graph, [15, 10, 5], method=way) for way in ("labor", "uniform"))
    return "{:,} and {:,}".format(*(len(sampler.sample(ids).ids) for sampler in samplers))


@case(width=[16, 512], runs_on="any")
def labor_batch(bench: Bench, width: int) -> Race:
    """A whole batch of 1,024 with LABOR, with {width} features a node"""
    graph = dense_graph(bench)
    tables = {"x": hg.UnifiedTensor(fill(torch.empty(graph.num_nodes, width)).numpy(), copy=True)}

    def load(method: str) -> Call:
        sampler = hg.NeighborSampler(graph, [15, 10, 5], method=method)
        options: Any = {"batch_size": 1024, "prefetch": 0, "device": bench.device}
        return Call(
            lambda loader: next(iter(loader)),
            prepare=lambda seeds: hg.Loader(tables, seeds.numpy(), sampler=sampler, **options),
            read=lambda batch: batch.num_sampled_edges[0],
        )

    return Race(
        load("labor"), {"uniform sampling": load("uniform")}, bench.ids(graph.num_nodes, 1024)
    )


@case(degree=[100_000])
def skewed_hub(bench: Bench, degree: int) -> Race:
    """500 draws of 15 among {degree:,} edges whose weights decay with age"""
    ages, seeds = np.arange(bench.size(degree))[::-1], np.zeros(500, np.int64)
    graph = hg.Graph.from_edges(ages + 1, np.zeros_like(ages))

    def draw(weights: Any) -> Function:
        sampler = hg.NeighborSampler(graph, [15], weights=weights)
        return lambda _: len(sampler.sample(seeds).edge_ids)

    flat = {"equal weights": draw(np.ones(len(ages)))}
    return Race(draw(np.exp(-np.minimum(ages, 30))), expected=lambda _: 7500, ceilings=flat)


@case(nodes=[4_000_000], degree=[4])
def saved_graph(bench: Bench, nodes: int, degree: int) -> str:
    """Sampling a mapped graph of {nodes:,} nodes with {degree} edges each, on one thread"""
    nodes, store = bench.size(nodes), hg.FeatureStore.create(bench.folder())
    targets = np.arange(nodes, dtype=np.int32).repeat(degree)
    sources = bench.random.integers(nodes, size=len(targets), dtype=np.int32)
    hg.Graph.from_edges(sources, targets, nodes).save(store, "graph")
    sampler = hg.NeighborSampler(hg.Graph.load(store, "graph"), [15, 10, 5])
    seeds = bench.ids(nodes, 1024)
    started, edges = time.perf_counter(), 0
    for seed in range(bench.size(300, 1)):
        edges += len(sampler.sample(seeds(), seed=seed).edge_ids)
    return f"{edges / (time.perf_counter() - started) / 1e6:.0f} million edges a second"


@case(edges=[10_000_000])
def build_graph(bench: Bench, edges: int) -> Race:
    """Building a graph of {edges:,} edges"""
    nodes = bench.size(edges // 10)
    sources, targets = power_law_edges(nodes, 10 * nodes)

    def torchs(_: None) -> tuple[torch.Tensor, ...]:
        ends, order = torch.from_numpy(targets).sort(stable=True)
        return torch.bincount(ends, minlength=nodes), torch.from_numpy(sources)[order], order

    ours = Call(
        lambda _: hg.Graph.from_edges(sources, targets, nodes),
        read=lambda graph: np.asarray(graph.in_degrees(), np.int64),
    )
    return Race(ours, {"`torch.sort`": Call(torchs, read=lambda made: made[0])})


@case(edges=[10_000_000], mib=[32])
def import_graph(bench: Bench, edges: int, mib: int) -> Race:
    """Building and saving a graph of {edges:,} stored edges in {mib} MiB"""
    nodes, folder = bench.size(edges // 20), bench.folder()
    store = hg.FeatureStore.create(folder / "store")
    sources, targets = power_law_edges(nodes, 20 * nodes)
    store["edge"] = np.stack([sources, targets], 1)

    def in_memory(_: None) -> None:
        hg.Graph.from_edges(sources, targets, nodes).save(store, "graph")

    def on_disk(_: None) -> None:
        store.import_graph("graph", "edge", num_nodes=nodes, memory_bytes=mib << 20)

    def by_sorting(_: None) -> torch.Tensor:
        ends, order = torch.from_numpy(targets).sort(stable=True)
        counts = torch.bincount(ends, minlength=nodes)
        edges = torch.stack([torch.from_numpy(sources)[order].int(), order.int()], 1)
        for name, array in {"offsets": counts.cumsum(0), "edges": edges}.items():
            with open(folder / f"{name}.npy", "wb") as file:
                np.save(file, array.numpy())
                file.flush()
                os.fsync(file.fileno())
        return counts

    def degrees(_: None) -> np.ndarray:
        return np.asarray(hg.Graph.load(store, "graph").in_degrees(), np.int64)

    return Race(
        Call(on_disk, read=degrees),
        {"`torch.sort` in memory, `np.save` and `fsync`": by_sorting},
        ceilings={"our `from_edges` and `save`": in_memory},
    )
