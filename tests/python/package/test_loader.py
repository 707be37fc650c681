"""Graph, NeighborSampler and Loader, as Python sees them."""

import contextlib
import gc
import itertools
import multiprocessing
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import hostgather as hg

NODES, EDGES = 300, 2500
SOURCES, TARGETS = np.random.default_rng(0).integers(NODES, size=(2, EDGES))
X = np.random.default_rng(1).normal(size=(NODES, 5)).astype(np.float32)


@pytest.fixture
def sampler():
    return hg.NeighborSampler(hg.Graph.from_edges(SOURCES, TARGETS, NODES), fanouts=[4, 3])


@pytest.fixture
def tables():
    return {"x": hg.UnifiedTensor(X), "y": hg.UnifiedTensor(np.arange(NODES) % 7)}


def ids_of(batches):
    return [batch.ids.tolist() for batch in batches]


def loader_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return sum(name.startswith("hg-loader") for name in names)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, lambda x: np.repeat(x, 2)[::2]])
def test_a_graph_takes_edges_from_any_framework(convert):
    graph = hg.Graph.from_edges(convert([2, 0, 1]), convert([1, 2, 1]))
    for same in (graph, pickle.loads(pickle.dumps(graph))):
        assert (same.num_nodes, same.num_edges) == (3, 3)
        assert same.in_degrees().tolist() == [0, 2, 1]
        assert [ends.tolist() for ends in same.to_edges()] == [[2, 0, 1], [1, 2, 1]]


def test_bad_graphs_and_fanouts_are_refused(sampler):
    with pytest.raises(ValueError, match="edge 1 has the target 5"):
        hg.Graph.from_edges([0, 0], [1, 5], num_nodes=3)
    with pytest.raises(TypeError, match="must be integers"):
        hg.Graph.from_edges(np.zeros(2), [1, 5])
    with pytest.raises(ValueError, match="num_nodes"):
        hg.Graph.from_edges([], [], num_nodes=-1)
    with pytest.raises(ValueError, match="-1 for all"):
        hg.NeighborSampler(sampler.graph, [-2])
    with pytest.raises(ValueError, match="64 bits"):
        hg.NeighborSampler(sampler.graph, [2**70])
    with pytest.raises(IndexError, match="id 300 at position 1"):
        sampler.sample([0, NODES])


def test_a_sample_is_in_the_seeds_framework(sampler):
    plain, tensors = sampler.sample([5, 9], seed=3), sampler.sample(torch.tensor([5, 9]), seed=3)
    assert isinstance(plain.ids, np.ndarray) and isinstance(tensors.ids, torch.Tensor)
    assert plain.ids[:2].tolist() == [5, 9] and plain.batch_size == 2
    assert plain.edge_index.tolist() == tensors.edge_index.tolist()
    again = pickle.loads(pickle.dumps(sampler)).sample([5, 9], seed=3)
    assert again.edge_ids.tolist() == plain.edge_ids.tolist()


@pytest.mark.parametrize("seeds", [np.arange(50, dtype=np.int32), torch.arange(50), range(50)])
def test_batches_hold_the_rows_of_their_nodes_and_edges(tables, sampler, seeds):
    weights = {"w": hg.UnifiedTensor(np.arange(EDGES) / 2)}
    loader = hg.Loader(tables, seeds, batch_size=16, sampler=sampler, edge_tables=weights)
    batches = list(loader)
    assert len(loader) == 4 and [batch.batch_size for batch in batches] == [16, 16, 16, 2]
    for batch in batches:
        kind = torch.Tensor if isinstance(seeds, torch.Tensor) else np.ndarray
        assert all(type(part) is kind for part in (*batch.values(), batch.ids, batch.edge_index))
        ids, edges = np.asarray(batch.ids), np.asarray(batch.edge_ids)
        assert list(batch) == ["x", "y", "w"]
        assert np.array_equal(batch["x"], X[ids]) and np.array_equal(batch["y"], ids % 7)
        assert np.array_equal(batch["w"], edges / 2)
        assert np.array_equal(ids[np.asarray(batch.edge_index)], [SOURCES[edges], TARGETS[edges]])
        assert np.array_equal(batch.input_ids, ids[: batch.batch_size])
        assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (
            len(ids),
            len(edges),
        )


def test_small_batches_that_were_gathered_together_are_arrays_of_their_own(tables):
    import jax.numpy as jnp

    batches = list(hg.Loader(tables, torch.arange(NODES), names=["x"], batch_size=3))
    batches[20]["x"].zero_()
    expected = X * (np.arange(NODES) // 3 != 20)[:, None]
    assert np.array_equal(torch.cat([batch["x"] for batch in batches]), expected)
    for_jax = hg.Loader(tables, jnp.arange(30), names=["x"], batch_size=3)
    assert np.array_equal(np.concatenate([batch["x"] for batch in for_jax]), X[:30])


def test_a_store_holds_the_graph_beside_the_tables(tmp_path, sampler):
    store = hg.FeatureStore.create(tmp_path)
    store["x"] = X
    sampler.graph.save(store, "cites")
    store = hg.FeatureStore.open(tmp_path)
    assert hg.Graph.names(store) == ["cites"] and list(dict(store)) == ["x"] and len(store) == 1
    stored = hg.NeighborSampler(hg.Graph.load(store, "cites"), [-1])
    (batch,) = hg.Loader(store, [7], batch_size=1, sampler=stored)
    assert list(batch) == ["x"] and np.array_equal(batch["x"], X[batch.ids])
    assert np.array_equal(batch.edge_ids, np.flatnonzero(TARGETS == 7))
    with pytest.raises(KeyError):
        hg.Graph.load(store, "other")
    with pytest.raises(ValueError, match="not a graph"):
        hg.Graph.load(store, "x")


def test_plain_seeds_take_the_tables_framework_and_masks_are_seeds():
    table = torch.arange(8, dtype=torch.bfloat16)
    (batch,) = hg.Loader({"x": hg.UnifiedTensor(table)}, np.arange(8) % 3 == 0, batch_size=4)
    assert torch.equal(batch["x"], table[::3]) and torch.equal(batch.ids, torch.tensor([0, 3, 6]))
    assert batch.edge_index is None and batch.edge_ids is None


def test_only_the_named_tables_are_touched(tables):
    tables["y"].close()
    (batch,) = hg.Loader(tables, [1], batch_size=1, names=["x"])
    assert list(batch) == ["x"]
    with pytest.raises(KeyError):
        hg.Loader(tables, [1], batch_size=1, names=["z"])


def test_each_pass_is_the_next_epoch_on_any_number_of_threads(tables, sampler):
    def loader(**options):
        return hg.Loader(tables, range(40), batch_size=8, sampler=sampler, shuffle=True, **options)

    plain, threaded = loader(prefetch=0), loader(prefetch=5, threads=3)
    first, second = ids_of(plain), ids_of(plain)
    assert first != second and ids_of(loader(seed=1)) != first
    threaded.set_epoch(1)
    assert ids_of(threaded) == second


def test_ranks_and_drop_last(tables):
    def share(rank, **options):
        return ids_of(hg.Loader(tables, range(7), batch_size=3, rank=rank, world_size=2, **options))

    assert (share(0), share(1)) == ([[0, 2, 4], [6]], [[1, 3], [5]])
    assert share(1, drop_last=True) == [[1, 3, 5]]


def test_a_bad_seed_fails_its_own_batch(tables):
    batches = iter(hg.Loader(tables, [0, 1, 999, 3], batch_size=1, prefetch=4))
    assert [next(batches).ids[0] for _ in range(2)] == [0, 1]
    with pytest.raises(IndexError, match="id 999"):
        next(batches)
    assert ids_of(batches) == [[3]]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": -1}, ValueError, "batch_size"),
        ({"batch_size": 1.5}, TypeError, "batch_size"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"rank": 1}, ValueError, "world_size"),
        ({"names": "x"}, TypeError, "names"),
        ({"sampler": [10]}, TypeError, "NeighborSampler"),
        ({"device": "cuda:99"}, hg.DeviceError, "cuda"),
    ],
)
def test_bad_options_are_refused_at_once(tables, options, error, words):
    with pytest.raises(error, match=words):
        hg.Loader(tables, [0], **{"batch_size": 1, **options})


def test_leaving_early_ends_the_threads(tables):
    gc.collect()
    loader = hg.Loader(tables, range(NODES), batch_size=1, prefetch=4, threads=3)
    for _ in range(20):
        for _batch in loader:
            assert loader_threads() > 0
            break
    deadline = time.monotonic() + 30
    while loader_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert loader_threads() == 0


def test_a_brief_epoch_starts_no_thread_and_still_sees_writes():
    table = hg.zeros((1000, 4), "float32")
    gc.collect()
    for number, batch in enumerate(hg.Loader({"x": table}, range(1000), batch_size=10)):
        assert loader_threads() == 0
        assert (np.asarray(batch["x"]) == number).all()
        table[:] = number + 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threads", [None, 1])
def test_an_epoch_that_a_forked_child_continues_sees_its_writes_through_any_table(threads):
    x = np.zeros((64, 4), "f4")
    batches = iter(hg.Loader({"x": hg.UnifiedTensor(x)}, range(64), batch_size=1, threads=threads))
    next(batches)

    def go_on():
        for number in range(1, 64):
            hg.UnifiedTensor(x)[:] = number
            assert (np.asarray(next(batches)["x"]) == number).all()

    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_epoch_follows_a_storage_that_torch_moved():
    x = torch.zeros(100_000)
    loader = hg.Loader({"x": hg.UnifiedTensor(x)}, [7], batch_size=1)
    assert [batch["x"].item() for batch in loader] == [0]
    x.share_memory_()[7] = 1
    assert [batch["x"].item() for batch in loader] == [1]


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(ValueError, match="each of the 5 rows, not 3"):
        hg.Loader({"x": hg.zeros((5, 2))}, np.ones(3, bool), batch_size=2)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_epoch_follows_a_tensor_that_moves_within_it(prefetch):
    x = torch.zeros(100)
    batches = iter(hg.Loader({"x": hg.UnifiedTensor(x)}, range(9), batch_size=1, prefetch=prefetch))
    next(batches)
    x.share_memory_()[:] = 1
    assert [batch["x"].item() for batch in batches] == [1] * 8


@pytest.mark.parametrize("writer", ["table", "other table", "torch", "inference", "numpy"])
def test_a_batch_that_was_made_ahead_has_the_rows_that_were_written_since(writer):
    with torch.inference_mode(writer == "inference"):
        x = torch.zeros(2)
        table = hg.UnifiedTensor(x)
        target = {"table": table, "other table": hg.UnifiedTensor(x[:1]), "numpy": x.numpy()}
        loader = hg.Loader({"x": table}, [0] * 5, batch_size=1)
        for batch in itertools.chain(loader, loader):
            time.sleep(0.005)
            target.get(writer, x)[0] = batch["x"].item() + 1
            if writer == "numpy":
                table.refresh()
    assert x[0] == 10


def test_an_undirected_graph_has_each_edge_both_ways():
    graph = hg.Graph.from_edges([0, 1], [1, 2], undirected=True)
    assert [ends.tolist() for ends in graph.to_edges()] == [[0, 1, 1, 2], [1, 2, 0, 1]]
    typed = hg.TypedGraph.from_edges({("a", "r", "b"): ([0], [1])}, undirected=True)
    assert typed.num_edges == {("a", "r", "b"): 1, ("b", "rev_r", "a"): 1}


def test_labor_fetches_fewer_rows_and_stats_say_so(tables, sampler):
    def rows(method):
        drawing = pickle.loads(pickle.dumps(hg.NeighborSampler(sampler.graph, [2], method=method)))
        loader = hg.Loader(tables, range(NODES), names=["x"], batch_size=100, sampler=drawing)
        count, stats = sum(len(batch.ids) for batch in loader), loader.stats(reset=True)
        assert (stats["batches"], stats["rows"], stats["bytes"]) == (3, count, 20 * count)
        assert stats["sampling_seconds"] > 0 and not any(loader.stats().values())
        return count

    assert rows("labor") < 0.9 * rows("uniform")
    with pytest.raises(ValueError, match="does not combine with replace"):
        hg.NeighborSampler(sampler.graph, [2], method="labor", replace=True)


def test_dtype_converts_floats_or_the_tables_that_it_names(tables):
    def dtypes(dtype):
        (batch,) = hg.Loader(tables | {"z": tables["x"]}, [1], batch_size=1, dtype=dtype)
        np.testing.assert_allclose(batch["x"], X[[1]], rtol=1e-3)
        return [rows.dtype for rows in batch.values()]

    assert dtypes("float16") == [np.float16, np.int64, np.float16]
    assert dtypes({"x": np.float64}) == [np.float64, np.int64, np.float32]
    with pytest.raises(ValueError, match="dtype names 'w'"):
        dtypes({"w": "float16"})


def test_max_edges_bounds_batches_that_take_every_edge(tables, sampler):
    every = hg.NeighborSampler(sampler.graph, [-1])
    loader = hg.Loader(tables, range(NODES), batch_size=NODES, sampler=every, max_edges=200)
    sizes = [len(batch.edge_ids) for batch in loader]
    assert max(sizes) <= 200 and sum(sizes) == EDGES and len(sizes) == len(loader) <= 14


def test_endless_hops_are_refused(sampler):
    with pytest.raises(ValueError, match="too many hops"):
        hg.NeighborSampler(sampler.graph, itertools.repeat(1))


@pytest.mark.parametrize("prefetch", [0, 3])
def test_threads_that_share_an_iterator_get_each_batch_once(tables, sampler, prefetch):
    loader = hg.Loader(tables, range(NODES), batch_size=2, sampler=sampler, prefetch=prefetch)
    expected = ids_of(loader)
    loader.set_epoch(0)
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(list, [iter(loader)] * 4))
    batches = list(itertools.chain(*shares))
    assert sorted(ids_of(batches)) == sorted(expected)
    assert all(np.array_equal(batch["x"], X[batch.ids]) for batch in batches)


@contextlib.contextmanager
def stopped_by_a_signal():
    def stop(*_):
        raise TimeoutError

    usual, started = signal.signal(signal.SIGALRM, stop), time.process_time()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(TimeoutError):
            yield
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert time.process_time() - started < 10


def test_a_signal_stops_a_search_that_would_take_minutes():
    points = np.random.default_rng(0).random((300_000, 16), np.float32)
    with stopped_by_a_signal():
        hg.knn_graph(points, 5)


@pytest.mark.parametrize(
    "options", [{"method": "labor"}, {"subgraph": "induced", "disjoint": True}]
)
def test_a_signal_stops_a_sample_that_would_take_minutes_at_a_hub(options):
    hub, seeds = np.zeros(300_000, int), np.zeros(200_000, int)
    sampler = hg.NeighborSampler(hg.Graph.from_edges(np.arange(len(hub)) + 1, hub), [1], **options)
    with stopped_by_a_signal():
        sampler.sample(seeds)
    for prefetch in (0, 2):
        loader = hg.Loader({}, seeds, batch_size=len(seeds), sampler=sampler, prefetch=prefetch)
        with stopped_by_a_signal():
            next(iter(loader))
