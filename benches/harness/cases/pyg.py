"""Sampling beside pyg-lib and PyG, on a power-law graph. `benches/run --peer pyg` installs them.

Samples are random, so what must agree is their number of edges, to within 5%. pyg-lib's edge ids are
positions in its sorted edges, and the look-up that PyG then makes is not charged to it.
"""

import itertools
from typing import Any

import numpy as np
import pyg_lib
import torch
from torch_geometric import loader as their_loaders
from torch_geometric import sampler as their_samplers
from torch_geometric.data import Data, HeteroData

import hostgather as hg
import hostgather.pyg

from ..bench import Bench
from ..case import Race, case
from ..inputs import power_law_edges

FANOUTS, FEATURES, SEEDS, TOLERANCE = [15, 10], 64, 1024, 0.05
RATES, RATED = ("user", "rates", "item"), ("item", "rev_rates", "user")


def plain_data(nodes: int) -> Data:
    edges = torch.from_numpy(np.stack(power_law_edges(nodes, 25 * nodes)))
    times, weights = torch.randint(10**6, (25 * nodes,)), torch.rand(25 * nodes)
    return Data(torch.ones(nodes, FEATURES), edges, edge_time=times, edge_weight=weights)


def typed_data(nodes: int) -> HeteroData:
    """Users who follow each other and rate a tenth as many items."""
    users, items = (torch.from_numpy(ends) for ends in power_law_edges(nodes, 8 * nodes))
    data = HeteroData()
    data["user"].x, data["item"].x = (torch.ones(n, FEATURES) for n in (nodes, nodes // 10 + 1))
    data["user", "follows", "user"].edge_index = torch.stack([users.roll(1), items])
    data[RATES].edge_index = torch.stack([users, items // 10])
    data[RATED].edge_index = data[RATES].edge_index.flip(0)
    return data


def data_of(bench: Bench, graph: str) -> Any:
    # In a smaller graph, samples vary too much for their sizes to be compared.
    return bench.kept(typed_data if graph == "typed" else plain_data, bench.size(400_000, 20_000))


def some(bench: Bench, count: int, size: int) -> torch.Tensor:
    return torch.from_numpy(bench.random.choice(count, size, replace=False))


@case(seeds=[SEEDS], fanouts=[FANOUTS, [15, 10, 5], [-1]])
@case(seeds=[8192], fanouts=[[25, 10]])
def uniform(bench: Bench, seeds: int, fanouts: list[int]) -> Race:
    """Sampling from {seeds:,} nodes with fan-outs of {fanouts}"""
    data = data_of(bench, "plain")
    (sources, targets), nodes = data.edge_index, data.num_nodes
    ours = hg.NeighborSampler(hg.Graph.from_edges(sources, targets, nodes), fanouts)
    sorted_targets, order = pyg_lib.ops.index_sort(targets, max_value=nodes)
    graph = torch._convert_indices_from_coo_to_csr(sorted_targets, nodes), sources[order]
    theirs = pyg_lib.sampler.neighbor_sample
    return Race(
        ours=lambda seeds: len(ours.sample(seeds, seed=int(seeds[0])).edge_ids),
        peers={"pyg-lib": lambda seeds: len(theirs(*graph, seeds, fanouts, csc=True)[3])},
        inputs=lambda: some(bench, nodes, seeds),
        tolerance=TOLERANCE,
    )


WAYS: dict[str, Any] = {
    "uniformly": {},
    "by time": {"time_attr": "edge_time"},
    "the latest": {"time_attr": "edge_time", "temporal_strategy": "last"},
    "by weight": {"weight_attr": "edge_weight"},
}


@case(graph=["plain"], seeds=["nodes"], way=["by time", "the latest", "by weight"])
@case(graph=["plain"], seeds=["links"], way=["uniformly"])
@case(graph=["typed"], seeds=["nodes", "links"], way=["uniformly"])
def samplers(bench: Bench, graph: str, seeds: str, way: str) -> Race:
    """Through PyG's interface: 1,024 {seeds} of a {graph} graph, {way}"""
    data, options, first = data_of(bench, graph), WAYS[way], torch.arange(1)
    is_typed, is_timed = graph == "typed", "time_attr" in options
    start: Any = {"input_nodes": ("user", first) if is_typed else first}
    start |= {"input_time": first} if is_timed else {}
    ours = hostgather.pyg.NeighborLoader(data, FANOUTS, **start, **options).node_sampler
    theirs = their_samplers.NeighborSampler(data, FANOUTS, **options)

    def draw() -> Any:
        if seeds == "links":
            links = (data[RATES] if is_typed else data).edge_index
            ends = links[:, torch.randint(links.shape[1], (SEEDS,))]
            return their_samplers.EdgeSamplerInput(
                None, *ends, input_type=RATES if is_typed else None
            )
        nodes = some(bench, (data["user"] if is_typed else data).num_nodes, SEEDS)
        times = torch.randint(10**6, (SEEDS,)) if is_timed else None
        return their_samplers.NodeSamplerInput(None, nodes, times, "user" if is_typed else None)

    def edges(sampler: Any, given: Any) -> int:
        if seeds == "links":
            out = sampler.sample_from_edges(given, their_samplers.NegativeSampling("binary"))
        else:
            out = sampler.sample_from_nodes(given)
        return sum(map(len, out.edge.values())) if is_typed else len(out.edge)

    peers = {"pyg-lib": lambda given: edges(theirs, given)}
    return Race(lambda given: edges(ours, given), peers, draw, tolerance=TOLERANCE)


@case(graph=["plain", "typed"], batch=[32, 1024])
def loaders(bench: Bench, graph: str, batch: int) -> Race:
    """Loading 10,240 seeds of a {graph} graph in batches of {batch:,}, with 64 features a node"""
    data, kind, options = data_of(bench, graph), "NeighborLoader", {"batch_size": batch}
    seeds: Any = {"input_nodes": some(bench, 20_000, 10_240)}
    if graph == "typed":
        links = data[RATES].edge_index[:, some(bench, data[RATES].num_edges, 10_240)]
        kind, seeds = (
            "LinkNeighborLoader",
            {"edge_label_index": (RATES, links), "neg_sampling_ratio": 1.0},
        )

    def epoch(package: Any) -> Any:
        loader = getattr(package, kind)(data, FANOUTS, **seeds, **options)
        batches = bench.size(len(loader), 1 + 2048 // batch)
        return lambda _: sum(made.num_edges for made in itertools.islice(loader, batches))

    return Race(epoch(hostgather.pyg), {"PyG": epoch(their_loaders)}, tolerance=TOLERANCE)
