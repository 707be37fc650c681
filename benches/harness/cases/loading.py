"""Loaders and graphs, beside what torch and NumPy offer. `pyg` has the samplers."""

import numpy as np
import torch

import hostgather as hg

from ..bench import Bench
from ..case import Call, Race, case
from ..inputs import power_law_edges


@case(columns=[30], width=[1], batch=[200])
@case(columns=[2], width=[128], batch=[4096])
def epoch(bench: Bench, columns: int, width: int, batch: int) -> Race:
    """100 batches of {batch:,} from a `Loader` over {columns} tables of width {width}"""
    rows, batch = bench.size(1_000_000), bench.size(batch, 3)
    tensors = {f"c{at}": torch.rand(rows, width).squeeze(1) for at in range(columns)}
    seeds = torch.randint(rows, (100 * batch,))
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
