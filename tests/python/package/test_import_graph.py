"""Building a saved graph on disk gives the graph that is built in memory."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

RANDOM = np.random.default_rng(0)
EDGES = 40_000
TARGETS = {
    "even": RANDOM.integers(5000, size=EDGES),
    "one hub": np.where(RANDOM.random(EDGES) < 0.9, 4321, RANDOM.integers(5000, size=EDGES)),
    "power law": np.minimum(RANDOM.zipf(1.3, EDGES), 70_000),
    "sparse": RANDOM.integers(300_000, size=900),
    "one node": np.zeros(3000, int),
    "no edges": np.zeros(0, int),
}
RATES, FOLLOWS = ("user", "rates", "film"), ("user", "follows", "user")


@pytest.fixture
def store(tmp_path):
    return hg.FeatureStore.create(tmp_path / "store")


def assert_is_saved_as(store, graph):
    """The entry "built" has the same bytes as `graph` has when it is saved."""
    graph.save(store, "expected")
    store.verify()
    files = sorted(Path(store.path).glob("array-*"))[-4:]
    for built, expected in zip(files[:2], files[2:], strict=True):
        assert_array_equal(np.load(built), np.load(expected), strict=True)


@pytest.mark.parametrize("memory_bytes", [1, 300_000, None])
@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("dst", TARGETS.values(), ids=TARGETS)
def test_any_skew_in_any_memory(store, dst, undirected, memory_bytes):
    src = np.random.default_rng(1).permutation(dst) // 2
    store["edge"] = np.stack([src, dst], 1)
    store.import_graph("built", "edge", undirected=undirected, memory_bytes=memory_bytes)
    assert_is_saved_as(store, hg.Graph.from_edges(src, dst, undirected=undirected))


def test_threads_keep_the_order_of_a_node_s_edges(store):
    src, dst = np.random.default_rng(1).integers(3000, size=(2, 700_000), dtype="i4")
    store["edge"] = np.stack([src, dst])
    store.import_graph("built", "edge", num_nodes=9000, undirected=True, memory_bytes=32 << 20)
    assert_is_saved_as(store, hg.Graph.from_edges(src, dst, 9000, undirected=True))


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8"])
@pytest.mark.parametrize("form", ["pairs", "triples", "index", "appended"])
def test_each_form_of_table(store, form, dtype):
    src, relation, dst = np.random.default_rng(1).integers(200, size=(3, 30_001)).astype(dtype)
    columns = [src, relation, dst] if form == "triples" else [src, dst]
    table = np.stack(columns, 0 if form == "index" else 1)
    store["edge"] = table[:100] if form == "appended" else table
    if form == "appended":
        store.append("edge", table[100:])
    store.import_graph("built", "edge", memory_bytes=100_000)
    assert_array_equal(hg.Graph.load(store, "built").to_edges(), [src, dst])


@pytest.mark.parametrize("undirected", [False, True])
def test_typed(store, undirected):
    ends = {RATES: [TARGETS["even"], TARGETS["one hub"]], FOLLOWS: [[0, 6000], [7, 7]]}
    store.update({"rates": np.stack(ends[RATES], 1), "follows/edge_index": np.array(ends[FOLLOWS])})
    tables, nodes = {RATES: "rates", FOLLOWS: "follows/edge_index"}, {"film": 5555, "genre": 3}
    store.import_graph("built", tables, num_nodes=nodes, undirected=undirected, memory_bytes=1)
    expected = hg.TypedGraph.from_edges(ends, nodes, undirected=undirected)
    assert_is_saved_as(store, expected)
    built = hg.TypedGraph.load(store, "built")
    assert (built.num_nodes, built.num_edges) == (expected.num_nodes, expected.num_edges)


def test_sources_past_32_bits(store):
    ends = {RATES: [TARGETS["even"] << 30, TARGETS["one hub"]]}
    store["rates"] = np.stack(ends[RATES], 1)
    store.import_graph("built", {RATES: "rates"}, memory_bytes=1)
    assert_is_saved_as(store, hg.TypedGraph.from_edges(ends))


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        ([[0, 1], [2, -3], [0, 0]], {}, ValueError, "edge 1 has the target -3"),
        (
            [[0, 1], [5, 2], [0, 0]],
            {"num_nodes": 5},
            ValueError,
            "source 5, but the graph has 5 nodes",
        ),
        ([[0, 2**60]], {}, OSError, "raw ids"),
        ([[0.0, 1.0]], {}, ValueError, "must be integers"),
        ([0, 1, 2], {}, ValueError, "no list of edges"),
        ([[0, 1]], {"num_nodes": {"user": 2}}, TypeError, "num_nodes"),
        ([[0, 1]], {"memory_bytes": -1}, ValueError, "memory_bytes"),
    ],
)
def test_bad_edges_change_nothing(store, table, options, error, message):
    store["edge"] = np.array(table)
    before = sorted(os.listdir(store.path))
    with pytest.raises(error, match=message):
        store.import_graph("built", "edge", **options)
    assert sorted(os.listdir(store.path)) == before and not hg.Graph.names(store)


def test_a_damaged_table_makes_no_graph_and_a_graph_replaces_no_table(store):
    store["edge"] = np.array([[0, 1], [2, 0], [1, 2]])
    with pytest.raises(ValueError, match="edge"):
        store.import_graph("edge", "edge")
    (file,) = Path(store.path).glob("array-*")
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.raises(hg.FormatError, match="checksum"):
        hg.FeatureStore.open(store.path).import_graph("built", "edge")


def test_ctrl_c_leaves_the_old_graph(store, request):
    # A job that a shell starts in the background ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    store["edge"] = np.random.default_rng(1).integers(10**6, size=(4_000_000, 2), dtype="i4")
    hg.Graph.from_edges([0], [1]).save(store, "built")
    before = sorted(os.listdir(store.path))
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        store.import_graph("built", "edge", memory_bytes=1)
    assert sorted(os.listdir(store.path)) == before
    assert hg.Graph.load(store, "built").num_edges == 1


def test_a_shape_that_fits_both_layouts_is_refused(tmp_path):
    store, ring = hg.FeatureStore.create(tmp_path), np.array([[0, 1, 2], [1, 2, 0]])
    store.update({"edges": ring, "edge_index": ring})
    with pytest.raises(ValueError, match="could be a row for each edge"):
        store.import_graph("ring", "edges")
    store.import_graph("ring", "edge_index")
    assert list(hg.Graph.load(store, "ring").in_degrees()) == [1, 1, 1]
