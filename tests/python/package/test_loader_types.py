"""Typed graphs, links as seeds and the other ways of sampling, as Python sees them."""

import gzip
import pickle

import numpy as np
import pytest
import torch

import hostgather as hg

RATES, RATED = ("user", "rates", "film"), ("film", "rev_rates", "user")
USERS, FILMS = np.random.default_rng(0).integers([[30], [8]], size=(2, 100))


@pytest.fixture
def graph():
    edges = {RATES: (USERS, FILMS), RATED: torch.tensor(np.stack([FILMS, USERS]))}
    return hg.TypedGraph.from_edges(edges, {"user": 31})


def test_a_typed_graph_survives_a_store_and_a_pickle(graph, tmp_path):
    store = hg.FeatureStore.create(tmp_path)
    graph.save(store, "ratings")
    assert hg.TypedGraph.names(store) == ["ratings"] and list(store.keys()) == []
    for same in (hg.TypedGraph.load(store, "ratings"), pickle.loads(pickle.dumps(graph))):
        assert same.num_nodes == {"user": 31, "film": 8}
        assert same.num_edges == {RATES: 100, RATED: 100}
        assert np.array_equal(same.to_edges(RATED), [FILMS, USERS])
        assert np.array_equal(same.in_degrees(RATES), np.bincount(FILMS))


@pytest.mark.parametrize("layout", ["text", "binary", "large"])
def test_a_graph_comes_from_each_of_ogbs_layouts(tmp_path, layout):
    def place(name):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    edges, name = np.stack([USERS, FILMS]), "___".join(RATES)
    if layout == "text":
        np.savetxt(place(f"raw/relations/{name}/edge.csv.gz"), edges.T, "%d", ",")
        place("raw/num-node-dict.csv.gz").write_bytes(gzip.compress(b"film,user\n9,31\n"))
    elif layout == "binary":
        np.savez(place("raw/edge_index_dict.npz"), **{name: edges})
        np.savez(place("raw/num_nodes_dict.npz"), film=[9], user=[31])
    else:
        place("RELEASE_v1.txt").touch()
        np.save(place(f"processed/{name}/edge_index.npy"), edges)
        np.save(place("processed/film/node_feat.npy"), np.zeros((9, 2)))
        np.save(place("processed/user/node_feat.npy"), np.zeros((31, 2)))
    graph = hg.TypedGraph.from_ogb(tmp_path, reverses=True)
    assert graph.num_nodes == {"user": 31, "film": 9}
    assert np.array_equal(graph.to_edges(RATES), edges)
    assert np.array_equal(graph.to_edges(RATED), edges[::-1])


def test_a_typed_batch_has_rows_and_indices_by_type(graph):
    tables = {(kind, "x"): hg.UnifiedTensor(-np.arange(n)) for kind, n in graph.num_nodes.items()}
    stars, times = np.arange(100) % 5, hg.UnifiedTensor(np.arange(100))
    sampler = hg.NeighborSampler(graph, {RATES: [3, 0], RATED: [2, 2]}, edge_times={RATES: times})
    links = hg.LinkSeeds(
        USERS, FILMS, type=RATES, labels=stars, times=times, negatives=hg.Negatives("triplet", 3)
    )
    sampler, edge_tables = pickle.loads(pickle.dumps(sampler)), {(RATES, "time"): times}
    loader = hg.Loader(tables, links, batch_size=40, sampler=sampler, edge_tables=edge_tables)
    assert loader.cache(1 << 20) == dict.fromkeys([*tables, *edge_tables], 0) and len(loader) == 3
    for batch in loader:
        users, films, links = batch.ids["user"], batch.ids["film"], batch.input_ids
        assert np.array_equal(batch["user", "x"], -users)
        assert np.array_equal(batch["film", "x"], -films)
        assert np.array_equal(users[batch.link_index[0]], USERS[links])
        assert np.array_equal(films[batch.link_index[1]], FILMS[links])
        assert np.array_equal(batch.labels, stars[links])
        assert batch.negative_index.shape == (batch.batch_size, 3)
        seeds = batch.subgraph_ids["film"][batch.edge_index[RATES][1]]
        assert len(seeds) and (batch[RATES, "time"] <= batch.seed_times[seeds]).all()
        assert batch.num_sampled_edges[RATES] == [len(batch.edge_ids[RATES]), 0]


def test_a_graph_without_types_has_every_way_of_sampling():
    star = hg.Graph.from_edges([1, 2, 3, 4, 1], [0, 0, 0, 0, 2])

    def edges(seeds=(0,), fanout=2, **options):
        return sorted(hg.NeighborSampler(star, [fanout], **options).sample(seeds).edge_ids.tolist())

    assert edges(weights=torch.tensor([0, 1, 0, 2, 1.0], dtype=torch.bfloat16)) == [1, 3]
    assert edges(node_times=[6, 9, 1, 6, 5], latest=True) == [2, 3]
    assert edges(hg.NodeSeeds([0], times=[2]), edge_times=[2, 3, 4, 1, 0]) == [0, 3]
    assert edges(np.arange(5) < 3, fanout=0, subgraph="induced") == [0, 1, 4]
    assert edges([2], subgraph="bidirectional") == [4, 4]
    assert edges(hg.LinkSeeds([1], [0], exclude="links"), fanout=3) == [1, 2, 3]
    batch = hg.NeighborSampler(star, [-1], disjoint=True).sample([2, 2])
    assert (batch.ids.tolist(), batch.subgraph_ids.tolist()) == ([2, 2, 1, 1], [0, 1, 0, 1])


def test_arguments_of_the_wrong_form_are_named(graph):
    sampler, table = hg.NeighborSampler(graph, [1]), hg.zeros((8, 1))
    films = hg.NodeSeeds([0], type="film")
    for make, error, words in [
        (lambda: hg.TypedGraph.from_edges({"rates": (USERS, FILMS)}), TypeError, "an edge type is"),
        (lambda: hg.TypedGraph.from_edges({RATES: np.zeros((5, 2))}), ValueError, "not 5 lists"),
        (lambda: hg.NeighborSampler(graph, [1], weights=USERS), TypeError, "a dict by type"),
        (lambda: hg.NeighborSampler(graph, [1], subgraph="whole"), ValueError, "induced"),
        (lambda: hg.Negatives("pairs"), ValueError, "triplet"),
        (lambda: sampler.sample([0]), ValueError, "the seeds need a type"),
        (
            lambda: hg.Loader({"x": table}, films, batch_size=1, sampler=sampler),
            TypeError,
            "type, name",
        ),
    ]:
        with pytest.raises(error, match=words):
            make()


def test_a_bidirectional_sample_needs_a_type_for_each_reverse():
    edges = {RATES: ([0], [1])}
    with pytest.raises(ValueError, match="add the type .*rev_rates"):
        hg.NeighborSampler(hg.TypedGraph.from_edges(edges), [1], subgraph="bidirectional")
    graph = hg.TypedGraph.from_edges(edges | {(rated := ("film", "rev_rates", "user")): ([], [])})
    sampler = hg.NeighborSampler(graph, [1], subgraph="bidirectional")
    assert sampler.sample(hg.NodeSeeds([1], type="film")).edge_index[rated].tolist() == [[0], [0]]
