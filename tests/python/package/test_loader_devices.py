"""Loaders, graphs and adapters with arrays on devices: simulated GPUs, and a torch device of ours."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hostgather as hg

X = np.arange(60, dtype=np.float32).reshape(20, 3)
SOURCES, TARGETS = np.arange(1, 20), np.arange(1, 20) // 2


def test_a_consumers_stream_gets_batches_that_the_host_never_waited_for(cuda):
    sampler = hg.NeighborSampler(
        hg.Graph.from_edges(cuda.array(SOURCES), cuda.array(TARGETS)), [-1]
    )
    seeds, stream = cuda.array([4, 1, 99, 2], index=1), cuda.stream()
    loader = hg.Loader(
        {"x": hg.UnifiedTensor(X)}, seeds, batch_size=1, sampler=sampler, device="cuda:0"
    )
    syncs, batches = cuda.count("syncs"), iter(loader)
    first, second = next(batches), next(batches)
    assert cuda.count("syncs") == syncs and cuda.count("pending") > 0
    with pytest.raises(IndexError, match="id 99"):
        next(batches)
    for batch, ids in [(first, [4, 8, 9]), (second, [1, 2, 3]), (next(batches), [2, 4, 5])]:
        assert cuda.read(batch.ids, stream).tolist() == ids
        assert np.array_equal(cuda.read(batch["x"], stream), X[ids])
        assert cuda.read(batch.edge_index, stream).tolist() == [[1, 2], [0, 0]]


def test_results_go_where_the_arguments_are(cuda):
    (batch,) = hg.Loader({"x": hg.UnifiedTensor(X)}, cuda.array([7], index=1), batch_size=1)
    edges = hg.knn_graph(cuda.array([0.0, 1.0, 5.0], index=1), 1, cuda.array([0, 0, 0]))
    assert batch["x"].device == edges.device == "cuda:1"
    assert np.array_equal(cuda.read(batch["x"]), X[[7]])
    assert cuda.read(edges).tolist() == [[1, 0, 1], [0, 1, 2]]


def test_a_loader_holds_no_pin_between_epochs(cuda):
    pins, table = cuda.count("registrations"), hg.UnifiedTensor(X.copy())
    loader = hg.Loader({"x": table}, range(20), batch_size=2, device="cuda:0")
    assert cuda.count("registrations") == pins + 1
    next(iter(loader))
    table.close()
    assert cuda.count("registrations") == pins
    with pytest.raises(ValueError, match="closed"):
        iter(loader)


ON_A_TORCH_DEVICE = """
from out_of_tree import hg, ids, torch
from torch_geometric.data import Data
from hostgather import pyg
from hostgather.torch import as_tensor

x, edge_index = torch.rand(6, 3), torch.tensor([[1, 2], [5, 0]])
(batch,) = hg.Loader({"x": hg.UnifiedTensor(x)}, ids, batch_size=2)
(data,) = pyg.NeighborLoader(Data(x, edge_index), [-1], [5, 0], batch_size=2, device="toy")
for found, expected in [
    (batch["x"], x[[5, 0]]),
    (data.x, x[[5, 0, 1, 2]]),
    (data.edge_index, torch.tensor([[2, 3], [0, 1]])),
    (hg.knn_graph(x.to("toy"), 2), hg.knn_graph(x, 2)),
    (pyg.FeatureStore({"x": x}, device="toy")[None, "x", torch.tensor([3])], x[[3]]),
    (as_tensor(hg.UnifiedTensor(x)).to("toy").index_select(0, ids), x[[5, 0]]),
]:
    assert found.device.type == "toy" and torch.equal(found.cpu(), expected)
"""


def test_a_torch_device_with_no_kernel_is_served_through_torch():
    subprocess.run([sys.executable, "-c", ON_A_TORCH_DEVICE], cwd=Path(__file__).parent, check=True)


def test_a_loader_tries_the_cpu_on_a_share_of_a_large_table(cuda):
    feats, seeds = hg.zeros((1 << 22, 16), "int32"), np.arange(4 * 4096) * 255
    feats[seeds] = np.repeat(seeds.astype(np.int32)[:, None], 16, axis=1)
    batches = hg.Loader({"x": feats}, seeds, batch_size=4096, device="cuda:0")
    assert np.array_equal(np.concatenate([cuda.read(b["x"])[:, 9] for b in batches]), seeds)
    assert 0 < feats.stats()["cpu_rows"] < len(seeds)
