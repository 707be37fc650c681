"""FeatureStore."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from exchanging import Framework
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

import hostgather as hg

X, Y = np.random.default_rng(0).random((50, 7), np.float32), np.arange(50)


@pytest.fixture
def store(tmp_path):
    store = hg.FeatureStore.create(tmp_path / "store")
    store["x"], store["y"] = X, torch.from_numpy(Y)
    return store


def test_it_is_a_mapping(store):
    assert (list(store), list(store.keys()), len(store)) == (["x", "y"], ["x", "y"], 2)
    assert "x" in store and "z" not in store and 3 not in store
    old = store["x"]
    store["x"] = X.T
    store["../a b"] = [[1, 2]]
    del store["y"]
    assert_array_equal(old[[3]], X[[3]])
    for seen in (store, hg.FeatureStore.open(store.path), pickle.loads(pickle.dumps(store))):
        assert set(seen) == {"x", "../a b"}
        assert_array_equal(seen["x"], X.T, strict=True)
        assert seen["../a b"][0].tolist() == [1, 2]
    assert store.get("y") is None
    for missing in (lambda: store["y"], lambda: store.pop("y"), lambda: store.gather([0], ["y"])):
        with pytest.raises(KeyError, match="y"):
            missing()
    with pytest.raises(KeyError):
        del store["y"]
    with pytest.raises(FileExistsError):
        hg.FeatureStore.create(store.path)
    store["x"].close()
    assert_array_equal(store["x"][[1]], X.T[[1]])


def test_gather_answers_in_the_ids_framework(store):
    rows = store.gather(torch.tensor([4, -1]), ["y", "x"])
    assert list(rows) == ["y", "x"]
    assert torch.equal(rows["x"], torch.from_numpy(X[[4, -1]]))
    assert store.gather([4, 77], ["y"], bounds="zero")["y"].tolist() == [4, 0]
    with pytest.raises(IndexError, match="id 50"):
        store.gather([50], ["x"])
    with pytest.raises(TypeError, match="list of names"):
        store.gather([0], "x")


def test_gather_on_a_device(cuda, store):
    store = hg.FeatureStore.open(store.path, device="cuda:0", residency="load")
    rows = store.gather(cuda.array([4, 2, 4]), ["x", "y"], stream=cuda.stream())
    assert_array_equal(cuda.read(rows["x"]), X[[4, 2, 4]])
    assert_array_equal(cuda.read(rows["y"]), [4, 2, 4])
    store.gather(cuda.array([50]), ["y"])
    with pytest.raises(IndexError, match="id 50"):
        store.synchronize()


def test_rows_on_a_device_come_from_the_frameworks_allocator(cuda, store):
    store, framework = hg.FeatureStore.open(store.path, residency="load"), Framework(cuda)
    framework.stream = cuda.stream()
    rows = store.gather(framework.array([4, 2, 4]), ["x", "y"])
    assert framework.allocated == [rows["x"], rows["y"]]
    assert_array_equal(framework.read(rows["x"]), X[[4, 2, 4]])
    assert_array_equal(framework.read(rows["y"]), [4, 2, 4])
    assert store.gather([0], []) == {}
    framework.allocated.clear()


def test_import_and_verify(store, tmp_path):
    np.savez(tmp_path / "both.npz", a=X, b=Y)
    assert_array_equal(hg.FeatureStore.open(tmp_path / "both.npz")["b"], Y)
    store.import_("half", tmp_path / "both.npz", key="a", convert_to=torch.float16)
    assert_array_equal(store["half"], X.astype(np.float16), strict=True)
    store.verify()
    largest = max((tmp_path / "store").glob("*.npy"), key=lambda path: path.stat().st_size)
    largest.chmod(0o644)
    largest.write_bytes(largest.read_bytes()[:-1] + b"\xff")
    store.verify("y")
    with pytest.raises(hg.FormatError, match="checksum"):
        store.verify()


class Rows:
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 2

    def __getitem__(self, id):
        return self.store.gather([id], ["x", "y"])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_a_loaded_table(store, method):
    store = hg.FeatureStore.open(store.path, residency="load")
    store["x"][1] = 5  # in memory only, so a worker that loads the file again misses it
    loader = DataLoader(Rows(store), batch_size=None, num_workers=1, multiprocessing_context=method)
    _, second = loader
    assert (second["x"].tolist(), second["y"].tolist()) == ([[5] * 7], [1])


@pytest.mark.parametrize("name", ["i8", "u8"])
def test_a_type_that_numpy_reads_differently_is_refused(name, store, tmp_path):
    np.save(tmp_path / "y.npy", Y)
    with pytest.raises(ValueError, match="int64 to NumPy"):
        hg.zeros(3, name)
    with pytest.raises(ValueError, match="int64 to NumPy"):
        store.import_("z", tmp_path / "y.npy", convert_to=name)


def test_a_table_left_out_is_a_warning_but_no_fall_back(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n3,4\n")
    np.save(tmp_path / "x.npy", [1])
    with pytest.raises(KeyError, match='"x.csv", "x.npy"'):
        hg.open(tmp_path, key="x")
    pq.write_table(pa.table({"y": [1]}), tmp_path / "y.parquet")
    with pytest.warns(RuntimeWarning, match="leaves out") as caught:
        hg.open(tmp_path)
    assert [warning.category for warning in caught] == [RuntimeWarning]


def test_a_quantised_table_on_disk_reports_its_encoding(store):
    store["small"] = store["x"].quantize()
    on_disk = hg.FeatureStore.open(store.path, residency="disk")["small"]
    assert on_disk.info()["encoding"] == "int8-rowwise"
