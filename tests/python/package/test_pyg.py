"""The PyG adapters. With pyg-lib, PyG's loader is its NeighborLoader; without, a NodeLoader."""

import traceback

import numpy as np
import pytest
import torch
import torch_geometric
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData, TensorAttr
from torch_geometric.data.feature_store import AttrView
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput

import hostgather as hg
from hostgather.pyg import FeatureStore, GraphStore, NeighborLoader
from hostgather.torch import as_tensor

WITH_PYG_LIB = torch_geometric.typing.WITH_PYG_LIB
NODES, EDGES, AUTHORS = 120, 700, 30
RANDOM = torch.Generator().manual_seed(0)
X, Y = torch.randn(NODES, 6, generator=RANDOM), torch.arange(NODES) % 5
EDGE_INDEX = torch.randint(NODES, (2, EDGES), generator=RANDOM)
EDGE_ATTR = torch.randn(EDGES, 2, generator=RANDOM)
AUTHOR_X = torch.randn(AUTHORS, 3, generator=RANDOM)
WRITES, WROTE = ("author", "writes", "paper"), torch.stack([EDGE_INDEX[0] % AUTHORS, EDGE_INDEX[1]])
SEEDS = torch.arange(0, NODES, 3)
WORKERS = [
    {},
    {"num_workers": 2, "multiprocessing_context": "fork"},
    {"num_workers": 1, "multiprocessing_context": "fork", "filter_per_worker": False},
]


class OneHop(BaseSampler):
    """Every edge into the seeds."""

    edge_permutation = None

    def sample_from_nodes(self, index):
        edges = EDGE_INDEX if index.input_type is None else WROTE
        ids, column = (edges[1][:, None] == index.node).nonzero().T
        row, metadata = torch.arange(len(ids)), (index.input_id, None)
        if index.input_type is None:
            nodes = torch.cat([index.node, edges[0, ids]])
            return SamplerOutput(nodes, row + len(index.node), column, ids, metadata=metadata)
        nodes = {"paper": index.node, "author": edges[0, ids]}
        parts = ({WRITES: part} for part in (row, column, ids))
        return HeteroSamplerOutput(nodes, *parts, metadata=metadata)

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


def pygs_batches(data, input_nodes=SEEDS, **options):
    if WITH_PYG_LIB:
        loader = pyg.NeighborLoader(data, [4, 3], input_nodes, batch_size=16, **options)
    else:
        loader = pyg.NodeLoader(data, OneHop(), input_nodes, batch_size=16, **options)
    batches = list(loader)
    assert len(batches) == 3
    return batches


def check_rows(batch):
    assert type(batch.x) is torch.Tensor and len(batch.n_id) > batch.batch_size
    assert torch.equal(batch.x, X[batch.n_id]) and torch.equal(batch.y, Y[batch.n_id])
    assert torch.equal(batch.n_id[batch.edge_index], EDGE_INDEX[:, batch.e_id])


def check_hetero_rows(batch):
    papers, authors, writes = batch["paper"], batch["author"], batch[WRITES]
    assert torch.equal(papers.x, X[papers.n_id]) and torch.equal(authors.x, AUTHOR_X[authors.n_id])
    ends = torch.stack([authors.n_id[writes.edge_index[0]], papers.n_id[writes.edge_index[1]]])
    assert len(writes.e_id) > 0 and torch.equal(ends, WROTE[:, writes.e_id])


def stores(**options):
    features = FeatureStore(
        {"x": hg.UnifiedTensor(X.numpy(), copy=True), "y": Y.clone()}, **options
    )
    return features, GraphStore(hg.Graph.from_edges(*EDGE_INDEX, NODES))


@pytest.mark.parametrize(
    "workers", [*WORKERS, {"num_workers": 1, "multiprocessing_context": "spawn"}]
)
def test_stores_serve_pygs_loader(workers):
    for batch in pygs_batches(stores(), **workers):
        check_rows(batch)


@pytest.mark.parametrize("workers", WORKERS)
def test_stores_serve_a_heterogeneous_graph(workers):
    features, edges = FeatureStore({("paper", "x"): X.clone()}), GraphStore()
    features["author", "x", None] = AUTHOR_X.numpy()
    edges.put_edge_index(WROTE, WRITES, "coo", size=(AUTHORS, NODES))
    for batch in pygs_batches((features, edges), ("paper", SEEDS), **workers):
        check_hetero_rows(batch)


@pytest.mark.parametrize("workers", WORKERS)
def test_as_tensor_serves_pygs_loader(workers):
    x, edge_attr = (as_tensor(hg.UnifiedTensor(each, copy=True)) for each in (X, EDGE_ATTR))
    data = Data(x=x, y=Y, edge_index=EDGE_INDEX, edge_attr=edge_attr).to("cpu")
    assert (data.num_nodes, data.num_features) == (NODES, 6) and "x=[120, 6]" in repr(data)
    for batch in pygs_batches(data, **workers):
        check_rows(batch)
        assert torch.equal(batch.edge_attr, EDGE_ATTR[batch.e_id])

    hetero = HeteroData(paper={"x": x}, author={"x": as_tensor(hg.UnifiedTensor(AUTHOR_X))})
    hetero[WRITES].edge_index = WROTE
    for batch in pygs_batches(hetero, ("paper", SEEDS), **workers):
        check_hetero_rows(batch)


def test_a_device_in_a_worker_names_the_remedy():
    with pytest.raises(hg.DeviceError, match="filter_per_worker=False") as raised:
        pygs_batches(stores(device="cuda:0"), **WORKERS[1])
    # Left to the cycle collector, torch's loader waits five seconds for each worker.
    traceback.clear_frames(raised.tb)


def test_partial_updates_keep_the_other_rows():
    store, expected = FeatureStore(), X.clone()
    assert store.put_tensor(X.clone(), "paper", "x", torch.arange(NODES))
    for index in (torch.tensor([7, 2]), np.array([0, 1]), slice(5, 7)):
        expected[index] = rows = torch.randn(2, 6)
        assert store.update_tensor(rows, TensorAttr("paper", "x", index))
        assert torch.equal(store["paper", "x", index], rows)
        assert store.get_tensor_size("paper", "x", index) == (2, 6)
    assert torch.equal(store["paper", "x", :], expected)
    assert torch.equal(store["paper", "x", 3], expected[3])
    assert torch.equal(store["paper", "x", Y == 1], expected[Y == 1])

    store.update_tensor(X[:4].clone(), "paper", "x", None)
    assert store.get_tensor_size("paper", "x") == (4, 6)
    with pytest.raises(ValueError, match="some rows cannot be removed"):
        store.remove_tensor("paper", "x", torch.tensor([0]))
    del store["paper", "x"]
    with pytest.raises(KeyError):
        store["paper", "x", None]
    with pytest.raises(ValueError, match="no table"):
        store.put_tensor(X[:2], "paper", "x", torch.tensor([5, 6]))


def test_what_pygs_loaders_would_get_wrong_is_refused():
    for key in ("edge_attr", (WRITES, "weight")):
        with pytest.raises(ValueError, match=r"batch\.e_id"):
            FeatureStore({key: EDGE_ATTR})
    edges = stores()[1]
    with pytest.raises(ValueError, match="index both by node id"):
        pygs_batches((FeatureStore({"x": X, "weight": EDGE_ATTR}), edges))
    with pytest.raises(ValueError, match="keep one group"):
        pygs_batches((FeatureStore({("a", "x"): X, ("b", "x"): -X}), edges))
    with pytest.raises(ValueError, match="needs size="):
        edges.put_edge_index(EDGE_INDEX, None, "coo")
    with pytest.raises(ValueError, match="but size is"):
        edges.put_edge_index(EDGE_INDEX, None, "coo", size=(5, 5))


def test_the_graph_store_keeps_each_layout():
    edges = stores()[1]
    rows, offsets, _ = edges.csc(store=True)
    assert torch.equal(edges[None, "csc"][1], offsets) and len(rows) == EDGES
    del edges[None, "coo"]
    assert [attr.layout.value for attr in edges.get_all_edge_attrs()] == ["csc"]
    with pytest.raises(KeyError):
        edges[None, "coo"]


@pytest.mark.parametrize(
    "wrap",
    [torch.clone, torch.Tensor.numpy, lambda x: as_tensor(hg.UnifiedTensor(x))],
)
def test_our_loader_gathers_every_attribute(wrap):
    learned = X.clone().requires_grad_()
    data = Data(x=wrap(X), y=Y, edge_index=EDGE_INDEX, edge_attr=wrap(EDGE_ATTR), train_mask=Y == 0)
    data.update({"learned": learned, "columns": X.T.contiguous().T, "title": "papers"})
    data.names = [str(node) for node in range(NODES)]
    loader = NeighborLoader(
        data, [4, -1], data.train_mask, batch_size=10, shuffle=True, num_workers=2
    )
    batches = list(loader)
    assert len(loader) == 3 and data.edge_index is EDGE_INDEX
    assert sorted(torch.cat([batch.input_id for batch in batches]).tolist()) == list(
        range(0, NODES, 5)
    )
    for batch in batches:
        check_rows(batch)
        assert batch.validate() and batch.train_mask[: batch.batch_size].all()
        assert torch.equal(batch.edge_attr, EDGE_ATTR[batch.e_id])
        assert torch.equal(batch.columns, batch.x) and batch.learned.requires_grad
        assert (
            batch.names == [str(node) for node in batch.n_id.tolist()] and batch.title == "papers"
        )


def test_our_loader_follows_torchs_seed_and_applies_a_transform():
    def make():
        data = Data(edge_index=torch_geometric.EdgeIndex(EDGE_INDEX), num_nodes=NODES)
        return NeighborLoader(data, [2], batch_size=50, shuffle=True, transform=describe)

    def describe(batch):
        assert batch.num_nodes == len(batch.n_id)
        return batch.n_id.tolist()

    loader, other = make(), make()
    torch.manual_seed(1)
    first, second, called = list(loader), list(loader), loader(range(50))
    for again in (loader, other):
        torch.manual_seed(1)
        assert list(again) == first != second == list(again) and again(range(50)) == called


def test_views_of_our_store_equal_pygs():
    store, index = FeatureStore(), torch.arange(3)
    view = store.view("paper")
    view.attr_name, view.index = "x", index
    assert view == AttrView(store, TensorAttr("paper", "x", index.clone())) == view
    assert view != AttrView(store, TensorAttr("paper", "x", index + 1))
    assert store["paper"] != AttrView(store, TensorAttr("author"))
