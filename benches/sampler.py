"""NeighborSampler beside pyg-lib, on one thread and a power-law graph.

    benches/run sampler [--nodes N] [--edges E]

Both get the same seeds and return nodes, a relabelled edge index and edge ids. pyg-lib's ids are
positions in its sorted edges, and the look-up that PyG then makes is not charged to it.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyg_lib
import torch
from harness.workloads import power_law_edges

import hostgather as hg

# The number of seeds, the fan-outs, and whether to draw with replacement.
CASES = [
    (1024, [15, 10], False),
    (1024, [15, 10, 5], False),
    (1024, [15, 10, 5], True),
    (8192, [25, 10], False),
    (64, [15, 10], False),
    (1024, [-1], False),
]
BATCHES = 20


def timed(call: Callable[[], int]) -> tuple[float, int]:
    started = time.perf_counter()
    edges = call()
    return time.perf_counter() - started, edges


def main(nodes: int, edges: int) -> None:
    torch.set_num_threads(1)
    random = np.random.default_rng(1)
    sources, targets = power_law_edges(nodes, edges)
    started = time.perf_counter()
    graph = hg.Graph.from_edges(sources, targets, nodes)
    built = time.perf_counter()
    sorted_targets, order = pyg_lib.ops.index_sort(torch.from_numpy(targets), max_value=nodes)
    offsets = torch._convert_indices_from_coo_to_csr(sorted_targets, nodes)
    neighbours = torch.from_numpy(sources)[order]
    print(f"{nodes:,} nodes, {edges:,} edges, highest in-degree {graph.in_degrees().max():,}")
    print(f"built in {built - started:.2f} s on every thread", end="; ")
    print(f"pyg-lib {pyg_lib.__version__} in {time.perf_counter() - built:.2f} s on one")

    def ours(seeds: torch.Tensor, fanouts: list[int], replace: bool) -> int:
        return len(hg.NeighborSampler(graph, fanouts, replace=replace).sample(seeds).edge_ids)

    def theirs(seeds: torch.Tensor, fanouts: list[int], replace: bool) -> int:
        sample = pyg_lib.sampler.neighbor_sample
        return len(sample(offsets, neighbours, seeds, fanouts, csc=True, replace=replace)[3])

    print("| Seeds | Fan-outs | Replace | Edges a batch | hostgather | pyg-lib | Ratio |")
    print("|--:|---|---|--:|--:|--:|--:|")
    for size, fanouts, replace in CASES:
        runs = []
        for _ in range(BATCHES):
            seeds = torch.from_numpy(random.choice(nodes, min(size, nodes), replace=False))
            runs.append([timed(partial(run, seeds, fanouts, replace)) for run in (ours, theirs)])
        (our_time, our_edges), (their_time, their_edges) = np.median(runs, axis=0)
        if abs(our_edges / their_edges - 1) > 0.05:
            raise RuntimeError(f"the samples differ in size: {our_edges} and {their_edges} edges")
        print(
            f"| {size} | {fanouts} | {'yes' if replace else 'no'} | {our_edges:,.0f} "
            f"| {our_time * 1e3:.2f} ms | {their_time * 1e3:.2f} ms | {their_time / our_time:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2_000_000)
    parser.add_argument("--edges", type=int, default=50_000_000)
    main(**vars(parser.parse_args()))
