"""Where our PyG loaders get their graph, and the options that PyG's do not have."""

import copy
import importlib
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphConv
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce

import hostgather as hg
from hostgather.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader
from hostgather.torch import as_tensor

RANDOM = torch.Generator().manual_seed(0)
X = torch.rand(40, 3, generator=RANDOM)
EDGE_INDEX = coalesce(torch.randint(40, (2, 400), generator=RANDOM))
WEIGHTS = torch.rand(EDGE_INDEX.shape[1], generator=RANDOM)
RATES = ("user", "rates", "film")
# With a hook, PyG's own filter makes the batches.
BOTH_FILTERS = pytest.mark.parametrize("hook", [None, copy.copy])


@pytest.fixture
def graph():
    return hg.Graph.from_edges(*EDGE_INDEX, 40)


def check(batch):
    assert torch.equal(batch.x, X[batch.n_id]) and len(batch.e_id) > 0
    assert torch.equal(batch.n_id[batch.edge_index], EDGE_INDEX[:, batch.e_id])


@BOTH_FILTERS
def test_a_given_graph_is_sampled_in_place(graph, hook):
    data = Data(x=as_tensor(hg.UnifiedTensor(X)), edge_weight=WEIGHTS)
    for kind in (NeighborLoader, LinkNeighborLoader):
        loader = kind(data, [3, 2], graph=graph, batch_size=200, transform_sampler_output=hook)
        assert loader.neighbor_sampler.graph is graph and "edge_index" not in data
        for batch in loader:
            check(batch)
            assert torch.equal(batch.edge_weight, WEIGHTS[batch.e_id])

    typed, users = hg.TypedGraph.from_edges({RATES: EDGE_INDEX}), HeteroData(user={"x": X})
    batch = NeighborLoader(users, [3], "film", graph=typed, transform_sampler_output=hook)([4, 5])
    users, films, rates = batch["user"], batch["film"], batch[RATES]
    ends = torch.stack([users.n_id[rates.edge_index[0]], films.n_id[rates.edge_index[1]]])
    assert torch.equal(ends, EDGE_INDEX[:, rates.e_id]) and torch.equal(users.x, X[users.n_id])


def test_a_graph_that_is_not_the_datas_is_refused(graph):
    check(NeighborLoader(Data(x=X, edge_index=EDGE_INDEX), [2], graph=graph)([0]))
    for data, words in [
        (Data(x=X[1:]), "'x' is for 39 nodes"),
        (Data(num_nodes=41), "'num_nodes' is for 41 nodes"),
        (Data(x=X, edge_attr=X), "'edge_attr' is for 40 edges"),
        (Data(x=X, edge_index=EDGE_INDEX.flip(1)), "in another order"),
    ]:
        with pytest.raises(ValueError, match=words):
            NeighborLoader(data, [2], graph=graph)
    with pytest.raises(TypeError, match="HeteroData a TypedGraph"):
        NeighborLoader(HeteroData(user={"x": X}), [2], "user", graph=graph)


def test_a_graph_store_lends_its_graph_until_its_edges_are_replaced(graph):
    stores = FeatureStore({"x": X}), GraphStore(graph)
    loader = NeighborLoader(stores, [2], torch.arange(40))
    assert loader.neighbor_sampler.graph is graph
    check(loader([0, 1]))
    stores[1].put_edge_index(EDGE_INDEX[:, :1], None, "coo", size=(40, 40))
    assert NeighborLoader(stores, [2], torch.arange(40)).neighbor_sampler.graph.num_edges == 1


def test_loaders_share_a_graph_for_as_long_as_their_edges_are_equal():
    data = Data(x=X, edge_index=EDGE_INDEX.clone())
    first = NeighborLoader(data, [2]).neighbor_sampler.graph
    assert LinkNeighborLoader(data.clone(), [5, 5]).neighbor_sampler.graph is first
    # torch does not see this write.
    data.edge_index.numpy()[:, [0, 1]] = EDGE_INDEX[:, [1, 0]]
    second = NeighborLoader(data, [2]).neighbor_sampler.graph
    assert [ids.tolist() for ids in second.to_edges()] == data.edge_index.tolist()


def test_another_process_maps_a_saved_graph_unless_it_has_been_replaced(graph, tmp_path):
    store = hg.FeatureStore.create(tmp_path)
    graph.save(store, "g")
    loaded = hg.Graph.load(store, "g")
    sent = bytes(ForkingPickler.dumps(loaded))
    assert len(sent) < 1000 < len(pickle.dumps(loaded))
    assert pickle.loads(sent).num_edges == graph.num_edges
    hg.Graph.from_edges([0], [1]).save(store, "g")
    assert pickle.loads(ForkingPickler.dumps(loaded)).num_edges == graph.num_edges
    with pytest.raises(RuntimeError, match="was replaced"):
        pickle.loads(sent)


@BOTH_FILTERS
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_adj_t_gives_a_model_what_the_whole_graph_does(layout, hook):
    data = Data(x=X, edge_index=EDGE_INDEX, edge_weight=WEIGHTS, edge_attr=-WEIGHTS)
    data, layer = ToSparseTensor(layout=layout)(data), GraphConv(3, 2)
    expected = layer(X, EDGE_INDEX, WEIGHTS)
    for batch in NeighborLoader(
        data, [-1], batch_size=7, shuffle=True, transform_sampler_output=hook
    ):
        assert batch.adj_t.layout == layout and "edge_index" not in batch
        assert torch.equal(batch.edge_attr, -batch.adj_t.values())
        assert torch.equal(batch.adj_t.to_dense().to_sparse().values(), batch.adj_t.values())
        seeds = batch.n_id[: batch.batch_size]
        torch.testing.assert_close(layer(batch.x, batch.adj_t)[: len(seeds)], expected[seeds])
    assert len(LinkNeighborLoader(data, [2])) == len(WEIGHTS)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_typed_adj_t_has_a_row_for_each_target():
    data = HeteroData(user={"x": X}, film={"x": X})
    data[RATES].edge_index = EDGE_INDEX
    batch = NeighborLoader(ToSparseTensor()(data), [-1], "film")([3, 9])
    sums = torch.zeros(40, 3).index_add(0, EDGE_INDEX[1], X[EDGE_INDEX[0]])
    torch.testing.assert_close(batch[RATES].adj_t @ batch["user"].x, sums[[3, 9]])


@BOTH_FILTERS
def test_dtype_converts_floats_and_leaves_labels(hook):
    half = as_tensor(hg.UnifiedTensor(X.half()))
    data = Data(x=half, y=torch.arange(40), columns=X.T.contiguous().T, edge_index=EDGE_INDEX)
    batch = NeighborLoader(data, [2], dtype=torch.float64, transform_sampler_output=hook)([1])
    assert [batch[key].dtype for key in ("x", "y", "columns")] == [
        torch.float64,
        torch.int64,
        torch.float64,
    ]
    assert torch.equal(batch.x, X.half().double()[batch.n_id])
    batch = NeighborLoader(data, [2], dtype={"y": "float32"}, transform_sampler_output=hook)([1])
    assert (batch.x.dtype, batch.y.dtype) == (torch.float16, torch.float32)


def test_labor_max_edges_and_stats():
    data, rows = Data(x=X, edge_index=EDGE_INDEX), {}
    for method in ("uniform", "labor"):
        loader = NeighborLoader(data, [2], [0, 1] * 20, batch_size=40, method=method, seed=0)
        check(next(iter(loader)))
        rows[method] = loader.stats()["rows"] - 40
    assert rows["labor"] <= 4 < rows["uniform"]
    loader = NeighborLoader(data, [-1], batch_size=40, max_edges=50)
    sizes = [batch.num_edges for batch in loader]
    assert max(sizes) <= 50 and sum(sizes) == len(WEIGHTS) and len(sizes) == len(loader)
    with pytest.raises(ValueError, match="sampler= picks the seeds.*max_edges"):
        NeighborLoader(data, [-1], max_edges=50, sampler=[0])


def test_an_old_pyg_is_refused(monkeypatch):
    monkeypatch.setattr(torch_geometric, "__version__", "2.5.3")
    with pytest.raises(ImportError, match=r"2\.6 or later, not 2\.5\.3"):
        importlib.reload(hg.pyg._oldest_pyg)


def test_a_converted_table_is_gathered_ahead_like_any_other():
    x, y = (as_tensor(hg.UnifiedTensor(rows)) for rows in (X.half(), torch.arange(40)[:, None]))
    loader = NeighborLoader(Data(x=x.float(), y=y.squeeze(), edge_index=EDGE_INDEX), [2])
    batch = next(iter(loader))
    assert torch.equal(batch.x, X.half().float()[batch.n_id]) and torch.equal(batch.y, batch.n_id)
    assert loader.stats()["rows"] == 2 * len(batch.n_id)
