"""The DGL adapters, with DGL's own loaders."""

import dgl
import pytest
import torch
from dgl import graphbolt as gb

import hostgather as hg
from hostgather.dgl import Feature, FeatureStorage, gather_pinned_tensor_rows, pin_memory_inplace
from hostgather.torch import as_tensor

NODES, EDGES = 200, 1500
RANDOM = torch.Generator().manual_seed(0)
X, WEIGHTS = torch.randn(NODES, 6, generator=RANDOM), torch.randn(EDGES, 2, generator=RANDOM)
SOURCES, TARGETS = torch.randint(NODES, (2, EDGES), generator=RANDOM)
SEEDS = torch.arange(0, NODES, 4)


def table(rows):
    return hg.UnifiedTensor(rows.numpy(), copy=True)


def graph():
    return dgl.graph((SOURCES, TARGETS), num_nodes=NODES)


def batches_of(loader):
    batches = list(loader)
    assert len(batches) == 4
    return batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_graphbolt_fetches_node_and_edge_features(workers, dtype):
    sampled = gb.from_dglgraph(
        graph().astype(dtype), is_homogeneous=True, include_original_edge_id=True
    )
    store = gb.BasicFeatureStore(
        {("node", None, "x"): Feature(table(X)), ("edge", None, "w"): Feature(WEIGHTS)}
    )
    pipe = gb.ItemSampler(gb.ItemSet(SEEDS.to(dtype), names="seeds"), batch_size=16)
    pipe = pipe.sample_neighbor(sampled, [4, 3]).fetch_feature(store, ["x"], ["w"])
    for batch in batches_of(gb.DataLoader(pipe, num_workers=workers)):
        assert torch.equal(batch.node_features["x"], X[batch.node_ids()])
        for layer in range(2):
            assert torch.equal(batch.edge_features[layer]["w"], WEIGHTS[batch.edge_ids(layer)])


def test_a_feature_behaves_as_graphbolts_own():
    ids = torch.tensor([3, 1])
    ours, theirs = (
        Feature(X.clone(), {"kind": "dense"}),
        gb.TorchBasedFeature(X.clone(), {"kind": "dense"}),
    )
    for update in ((-X[:2], ids), (2 * X,)):
        ours.update(*update)
        theirs.update(*update)
        assert torch.equal(ours.read(), theirs.read()) and torch.equal(
            ours.read(ids), theirs.read(ids)
        )
    assert (ours.size(), ours.metadata(), ours.count()) == (theirs.size(), theirs.metadata(), NODES)
    *stages, last = ours.read_async(ids)
    assert len(stages) == ours.read_async_num_stages(ids.device) and torch.equal(
        last.wait(), 2 * X[ids]
    )


class WithFeatures(dgl.dataloading.NeighborSampler):
    def sample(self, g, seeds, exclude_eids=None):
        inputs, _, blocks = super().sample(g, seeds, exclude_eids)
        return dgl.LazyFeature("x", inputs), inputs, blocks


@pytest.mark.parametrize("workers", [0, 2])
def test_a_storage_is_attached_to_the_loader(workers):
    loader = dgl.dataloading.DataLoader(
        graph(), SEEDS, WithFeatures([4, 3]), batch_size=16, num_workers=workers
    )
    loader.attach_data("x", FeatureStorage(table(X)))
    for x, inputs, _ in batches_of(loader):
        assert torch.equal(x, X[inputs])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("prefetched", [None, ["x"]])
def test_as_tensor_is_a_graphs_data(workers, prefetched):
    g = graph()
    g.ndata["x"], g.edata["w"] = as_tensor(table(X)), as_tensor(table(WEIGHTS))
    sampler = dgl.dataloading.NeighborSampler([4, 3], prefetch_node_feats=prefetched)
    loader = dgl.dataloading.DataLoader(g, SEEDS, sampler, batch_size=16, num_workers=workers)
    for inputs, _, blocks in batches_of(loader):
        assert torch.equal(blocks[0].srcdata["x"], X[inputs])
        assert torch.equal(blocks[1].edata["w"], WEIGHTS[blocks[1].edata[dgl.EID]])


def test_the_pinned_functions_serve_a_loaders_nodes():
    with pin_memory_inplace(X):
        loader = dgl.dataloading.DataLoader(
            graph(), SEEDS, dgl.dataloading.NeighborSampler([4]), batch_size=16
        )
        for inputs, _, _ in batches_of(loader):
            assert torch.equal(gather_pinned_tensor_rows(X, inputs), X[inputs])
