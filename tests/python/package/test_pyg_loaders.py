"""Our `NeighborLoader` and `LinkNeighborLoader` where a program expects PyG's."""

import copy
import itertools
import os
import pickle
import time

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import is_undirected

import hostgather as hg
from hostgather.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader
from hostgather.torch import as_tensor

RANDOM = torch.Generator().manual_seed(0)
X, EDGE_INDEX = torch.rand(40, 3, generator=RANDOM), torch.randint(40, (2, 90), generator=RANDOM)
RATES, RATED = ("user", "rates", "film"), ("film", "rev_rates", "user")
RATINGS = torch.stack([EDGE_INDEX[0], EDGE_INDEX[1] % 12])


@pytest.fixture
def data():
    return Data(x=X.clone(), edge_index=EDGE_INDEX, edge_time=torch.arange(90))


@pytest.fixture
def ratings():
    data = HeteroData(user={"x": as_tensor(hg.UnifiedTensor(X))}, film={"x": -X[:12]})
    for kind, edge_index in ((RATES, RATINGS), (RATED, RATINGS.flip(0))):
        data[kind].update({"edge_index": edge_index, "edge_time": torch.arange(90)})
    return data


def ids_of(loader):
    return [batch.n_id.tolist() for batch in loader]


def seeds_of(loader):
    return [seed for batch in loader for seed in batch.n_id[: batch.batch_size].tolist()]


def pairs(batch, kind, index):
    ends = batch[kind[0]].n_id[index[0]], batch[kind[2]].n_id[index[1]]
    return set(map(tuple, torch.stack(ends).T.tolist()))


def check_ratings(batch):
    users, films, rates = batch["user"], batch["film"], batch[RATES]
    assert torch.equal(users.x, X[users.n_id]) and torch.equal(films.x, -X[films.n_id])
    ends = [users.n_id[rates.edge_index[0]], films.n_id[rates.edge_index[1]]]
    assert torch.equal(torch.stack(ends), RATINGS[:, rates.e_id])


def test_it_is_pygs_loader_to_a_model_and_to_pickle(data):
    model, loader = GraphSAGE(3, 4, 2).eval(), NeighborLoader(data, [-1], batch_size=8)
    assert isinstance(loader, pyg.NeighborLoader) and loader.data is data
    torch.testing.assert_close(model.inference(loader), model(X, EDGE_INDEX))
    assert loader([7, 3]).n_id[:2].tolist() == [7, 3]
    with pytest.raises(IndexError, match="id 40"):
        loader([40])
    for loader in (
        NeighborLoader(data, [2], batch_size=8, shuffle=True, seed=1),
        LinkNeighborLoader(
            data, [2], batch_size=30, neg_sampling="binary", exclude="links", seed=1
        ),
    ):
        first = ids_of(loader)
        assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader) != first


def test_each_batch_reads_the_data_as_it_is_then(data):
    batches = iter(NeighborLoader(data, [2], batch_size=4, prefetch_factor=4))
    assert "y" not in next(batches)
    data.x += 1
    data.y, data.n_id = as_tensor(hg.UnifiedTensor(-X)), torch.arange(40)
    batch = next(batches)
    assert torch.equal(batch.x, X[batch.n_id] + 1) and torch.equal(batch.y, -X[batch.n_id])
    data.x = 2 * X
    del data.y
    batch = next(batches)
    assert torch.equal(batch.x, 2 * X[batch.n_id]) and "y" not in batch
    data.x.requires_grad_()
    assert next(batches).x.requires_grad


def test_attributes_of_other_edges_than_those_sampled_are_refused(data):
    loader = NeighborLoader(data, [2], batch_size=4)
    data.edge_index = EDGE_INDEX.clone()
    assert len(list(loader)) == 10
    data.edge_index, data.edge_time = EDGE_INDEX[:, 5:], data.edge_time[5:]
    with pytest.raises(ValueError, match="'edge_time'.*make a new loader"):
        list(loader)


def test_no_attribute_of_the_nodes_or_the_edges_passes_whole(data):
    data.pair_index, data.names = EDGE_INDEX.flip(0), np.arange(40).astype(str)
    data.columns, data.num_edges = np.asfortranarray(X), 90
    batch = next(iter(NeighborLoader(data, [2], batch_size=4)))
    assert torch.equal(batch.pair_index, EDGE_INDEX.flip(0)[:, batch.e_id])
    assert batch.names.astype(int).tolist() == batch.n_id.tolist()
    assert torch.equal(batch.columns, batch.x) and batch["num_edges"] == len(batch.e_id)
    for key, value, error in [("frame", pd.DataFrame(X), TypeError), ("adj_t", X, ValueError)]:
        with pytest.raises(error, match=key):
            NeighborLoader(Data(x=X, edge_index=EDGE_INDEX, **{key: value}), [2])


def test_a_bare_table_is_refused_and_a_wrapped_one_follows_a_subgraph(data):
    bare, part = hg.UnifiedTensor(X), torch.tensor([5, 3, 4])
    for loader in (NeighborLoader, LinkNeighborLoader):
        with pytest.raises(TypeError, match=r"'x' is a bare table.*as_tensor"):
            loader(Data(x=bare, edge_index=EDGE_INDEX, num_nodes=40), [1])
    wrapped = Data(x=as_tensor(bare), edge_index=EDGE_INDEX).subgraph(part)
    assert torch.equal(next(iter(NeighborLoader(wrapped, [0], batch_size=3))).x, X[part])
    loader, data.y = NeighborLoader(data, [1]), bare
    with pytest.raises(TypeError, match="'y' is a bare table"):
        loader([0])


def test_a_stored_table_is_cut_by_rows_whatever_its_name():
    features = FeatureStore({"x": hg.UnifiedTensor(X), "class_index": hg.UnifiedTensor(-X)})
    graph = GraphStore(hg.Graph.from_edges(*EDGE_INDEX, 40))
    batch = next(iter(NeighborLoader((features, graph), [2], torch.arange(4), batch_size=4)))
    assert torch.equal(batch.class_index, -X[batch.n_id])


def test_a_sampler_picks_the_seeds_and_may_be_endless(data):
    assert seeds_of(NeighborLoader(data, [2], [9, 8, 7], batch_size=3, sampler=[2, 2, 0, 1])) == [
        7,
        7,
        9,
        8,
    ]
    assert seeds_of(NeighborLoader(data, [2], batch_sampler=[[4], [1, 2]])) == [4, 1, 2]
    endless = NeighborLoader(data, [2], batch_size=2, sampler=itertools.cycle(range(3)))
    assert seeds_of(itertools.islice(endless, 3)) == [0, 1, 2, 0, 1, 2]


def test_a_generator_picks_the_epochs_unless_ranks_must_agree_on_them(data):
    def seeds(seed, **options):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        options |= {"batch_size": 4, "shuffle": True, "generator": generator}
        return seeds_of(NeighborLoader(data, [2], **options))

    assert seeds(1) == seeds(1) != seeds(2)
    with pytest.raises(ValueError, match="same seed= in place of generator="):
        seeds(1, world_size=2)
    assert sorted(seeds(None, world_size=2) + seeds(None, rank=1, world_size=2)) == list(range(40))


def test_threads_are_not_called_worker_processes(data, recwarn):
    list(NeighborLoader(data, [1], batch_size=40, num_workers=os.cpu_count() + 4))
    assert not recwarn


def run_rank(rank, data, folder):
    """Rebuilds loaders as Lightning does, with a sampler that it has made."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    seen = []
    for nodes, options in [
        (torch.arange(40), {}),
        (torch.arange(40), {"rank": rank, "world_size": 2}),
        (torch.arange(40).chunk(2)[rank], {}),
    ]:
        sampler = DistributedSampler(range(len(nodes)))
        loader = NeighborLoader(data, [2], nodes, batch_size=8, sampler=sampler, **options)
        first = seeds_of(loader)
        sampler.set_epoch(1)
        seen.append([len(loader), first, seeds_of(loader)])
    (folder / str(rank)).write_bytes(pickle.dumps(seen))


def test_ranks_share_the_seeds_once_whoever_shares_them_out(data, tmp_path):
    torch.multiprocessing.start_processes(run_rank, (data, tmp_path), 2, start_method="fork")
    ranks = [pickle.loads((tmp_path / rank).read_bytes()) for rank in "01"]
    for (batches, *ours), (_, *theirs) in zip(*ranks, strict=True):
        assert batches == 3 and ours[0] != ours[1]
        assert all(sorted(a + b) == list(range(40)) for a, b in zip(ours, theirs, strict=True))


def test_a_programs_own_hooks_run_where_pyg_runs_them(data):
    def note_worker(worker):
        os.environ["NOTED"] = str(worker)

    def mark(batch):
        batch.noted = os.environ.get("NOTED")
        return batch

    options = {"batch_size": 20, "shuffle": True, "seed": 3, "transform": mark}
    workers = {"num_workers": 1, "worker_init_fn": note_worker, "multiprocessing_context": "fork"}
    batches = list(NeighborLoader(data, [2], **options, **workers))
    assert [batch.noted for batch in batches] == ["0", "0"]
    assert seeds_of(batches) == seeds_of(NeighborLoader(data, [2], **options))

    def reverse(out):
        out.row, out.col = out.col, out.row
        return out

    batch = next(iter(NeighborLoader(data, [2], batch_size=9, transform_sampler_output=reverse)))
    assert torch.equal(batch.n_id[batch.edge_index].flip(0), EDGE_INDEX[:, batch.e_id])

    class Own(NeighborLoader):
        def collate_fn(self, index):
            return super().collate_fn(index[:1])

    assert seeds_of(Own(data, [2], batch_size=20)) == [0, 20]


def test_kinds_of_subgraph(data):
    both_ways = next(iter(NeighborLoader(data, [2], batch_size=9, subgraph_type="bidirectional")))
    assert is_undirected(both_ways.edge_index) and "num_sampled_edges" not in both_ways
    induced = next(iter(NeighborLoader(data, [2], batch_size=9, subgraph_type="induced")))
    is_among = torch.isin(EDGE_INDEX, induced.n_id).all(0)
    assert sorted(induced.edge_time.tolist()) == is_among.nonzero().view(-1).tolist()
    data.weight = (torch.arange(90) % 2).float()
    assert (NeighborLoader(data, [3, 3], weight_attr="weight")(range(40)).weight == 1).all()


def test_typed_links_with_times_see_neither_the_future_nor_themselves(ratings):
    options = {"edge_label_time": torch.arange(90), "time_attr": "edge_time", "batch_size": 30}
    options |= {"neg_sampling_ratio": 1.0, "exclude": "links_and_reverses", "avoid_edges": True}
    real = set(map(tuple, RATINGS.T.tolist()))
    for batch in LinkNeighborLoader(ratings, {RATES: [3, 3], RATED: [-1, 2]}, RATES, **options):
        check_ratings(batch)
        rates = batch[RATES]
        limits = rates.edge_label_time[batch["film"].batch[rates.edge_index[1]]]
        assert (rates.edge_time <= limits).all()
        assert rates.edge_label.tolist() == [1] * 30 + [0] * 30
        links, negatives = (
            pairs(batch, RATES, half) for half in rates.edge_label_index.chunk(2, 1)
        )
        sampled = pairs(batch, RATES, rates.edge_index) | pairs(
            batch, RATES, batch[RATED].edge_index.flip(0)
        )
        assert links == set(map(tuple, RATINGS[:, rates.input_id].T.tolist()))
        assert not links & sampled and not negatives & real
    assert len(sampled) > 10


@pytest.mark.parametrize("hook", [None, copy.copy])
def test_triplets_come_out_the_same_through_pygs_own_filter(ratings, hook):
    triplet = {"mode": "triplet", "amount": 2, "dst_weight": torch.eye(12)[5]}
    loader = LinkNeighborLoader(
        ratings, [2], RATES, neg_sampling=triplet, transform_sampler_output=hook
    )
    batch = loader([4, 9, 1])
    check_ratings(batch)
    users, films = batch["user"], batch["film"]
    links = torch.stack([users.n_id[users.src_index], films.n_id[films.dst_pos_index]])
    assert torch.equal(links, RATINGS[:, [4, 9, 1]]) and batch.input_type == RATES
    assert films.n_id[films.dst_neg_index].tolist() == [[5, 5]] * 3


@pytest.mark.parametrize("kind", [FeatureStore, type("Subclass", (FeatureStore,), {})])
def test_a_pair_of_stores(kind):
    features = kind({("user", "x"): X, ("film", "x"): X[:12]})
    graph = hg.TypedGraph.from_edges({RATES: RATINGS, RATED: RATINGS.flip(0)}, {"user": 40})
    stores = features, GraphStore(graph)
    loaders = [
        NeighborLoader(stores, [2, 2], "film", batch_size=6),
        LinkNeighborLoader(stores, [2], RATES, batch_size=45),
    ]
    features["film", "x", None] = -X[:12]
    for loader in loaders:
        assert len([check_ratings(batch) for batch in loader]) == 2
    plain = kind({"x": X}), GraphStore(hg.Graph.from_edges(*EDGE_INDEX, 40))
    batch = LinkNeighborLoader(plain, [2])([8])
    assert torch.equal(batch.x[batch.edge_label_index], X[EDGE_INDEX[:, [8]]])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: as_tensor(hg.UnifiedTensor(x, copy=True))])
def test_no_update_through_the_batches_is_lost(data, wrap):
    data.x = wrap(torch.zeros(40, 1))
    for batch in NeighborLoader(data, [2], [0] * 10):
        time.sleep(0.005)
        data.x[batch.n_id[:1]] = batch.x[:1] + 1
    assert data.x[0] == 10


def test_mistakes_are_named(data, ratings):
    for make, words in [
        (lambda: NeighborLoader(ratings, [2], "users"), r"one of \['user', 'film'\], not 'users'"),
        (lambda: NeighborLoader(ratings, {RATES: [2]}, "user"), "rev_rates"),
        (lambda: NeighborLoader(data, [2], torch.ones(3, dtype=bool)), "does not fit 40 nodes"),
        (lambda: NeighborLoader(data, [2], time_attr="when"), "'when' is on neither"),
        (lambda: NeighborLoader(data, [2], time_attr="edge_time"), "seeds need times"),
        (lambda: NeighborLoader(data, [2], weight_attr="x"), "'x' does not have a value for each"),
        (lambda: NeighborLoader(data, [2], sampler=[0], world_size=2), "sampler= picks the seeds"),
        (lambda: LinkNeighborLoader(ratings, [2], ("user", "buys", "film")), "no edge type"),
        (lambda: LinkNeighborLoader(data, [2], exclude="all"), "exclude must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            make()
