"""Shared tables and tables on disk, from Python."""

import copy
import multiprocessing
import os
import pickle

import numpy as np
import pytest

import hostgather as hg

X = np.arange(2000 * 24, dtype=np.float32).reshape(2000, 4, 6)
IDS = np.array([[1999, 0], [7, -3]])


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


def memory_files():
    """The inodes of the tables that this process has mapped."""
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:hostgather" in line}


def report(table, answers):
    answers.put((table[IDS], table.info(), memory_files()))


@pytest.mark.parametrize("residency", ["shared", "disk"])
def test_keys_give_what_numpy_gives_and_writes_are_refused(path, residency):
    table = hg.open(path, residency=residency)
    assert (table.shape, table.dtype, table.info()["backing"]) == (X.shape, X.dtype, residency)
    mask = np.arange(2000) % 300 == 0
    for key in [IDS, [3, 3], [], 5, -1, np.s_[10:20:3], np.s_[IDS, 1:3], np.s_[4, ..., 2], mask]:
        assert np.array_equal(table[key], X[key])
    with pytest.raises(IndexError, match="2000"):
        table[[2000]]
    for key in ([0], slice(2)):
        with pytest.raises(ValueError, match="read-only"):
            table[key] = 0
    assert table.prefetch([1, 2]) is None
    assert np.array_equal(copy.copy(table)[IDS], X[IDS])
    assert np.array_equal(pickle.loads(pickle.dumps(table))[IDS], X[IDS])


def test_a_table_on_disk_reports_its_cache_and_has_no_view(path):
    table = hg.open(path, residency="disk", disk_cache_bytes=10_000)
    for _ in range(2):
        table[IDS]
    disk = table.info()["disk"]
    assert (disk["hits"], disk["misses"]) == (4, 4) and 9000 < disk["cache_bytes"] <= 10_000
    with pytest.raises(ValueError, match="on disk"):
        np.asarray(table)
    with pytest.raises(TypeError, match="integers"):
        table.prefetch([0.5])
    with pytest.raises(ValueError, match="negative"):
        hg.open(path, residency="disk", disk_cache_bytes=-1)
    os.truncate(path, 5000)
    with pytest.raises(hg.FormatError, match="truncated"):
        table[[1000]]


def test_a_stores_tables_stay_on_disk_under_a_loader_and_in_a_worker(tmp_path):
    hg.FeatureStore.create(tmp_path / "store")["x"] = X
    store = hg.FeatureStore.open(tmp_path / "store", residency="disk", disk_cache_bytes=10_000)
    for batch in hg.Loader(store, np.arange(2000), batch_size=300, shuffle=True):
        assert np.array_equal(batch["x"], X[batch.ids])
    sent = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(store))
    assert 9000 < sent["x"].info()["disk"]["cache_bytes"] <= 10_000


def test_a_file_that_must_be_decoded_cannot_stay_on_disk(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", x=X)
    with pytest.raises(hg.FormatError, match="deflated; import it"):
        hg.open(tmp_path / "x.npz", residency="disk")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("residency", ["shared", "disk"])
def test_a_child_gets_the_same_table_even_if_the_file_has_been_replaced(path, residency, method):
    before = memory_files()
    table = hg.open(path, residency=residency, disk_cache_bytes=10_000)
    path.unlink()
    np.save(path, -X)
    context = multiprocessing.get_context(method)
    answers = context.Queue()
    child = context.Process(target=report, args=(table, answers))
    child.start()
    rows, info, files = answers.get(timeout=60)
    child.join()
    assert np.array_equal(rows, X[IDS]) and not info["writable"]
    assert files - before == memory_files() - before
    if residency == "disk":
        assert info["disk"]["cache_bytes"] == table.info()["disk"]["cache_bytes"]
