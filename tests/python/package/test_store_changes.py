"""Saving, appending to and closing a store's tables."""

import json
import os
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hostgather as hg

X = np.random.default_rng(0).random((50, 7), np.float32)


@pytest.fixture
def store(tmp_path):
    store = hg.FeatureStore.create(tmp_path / "store")
    store["x"] = X
    return store


def reopened(store, **options):
    return hg.FeatureStore.open(store.path, **options)


def entry(store, name):
    return json.loads(Path(store.path, "hostgather.json").read_text())["entries"][name]


def memory_files():
    with open("/proc/self/maps") as maps:
        return sum("memfd:hostgather" in line for line in maps)


def test_update_takes_what_a_dict_takes_and_a_bad_value_changes_nothing(store):
    store.update({"a": X}, b=[1, 2])
    store.update([("c", store["a"])])
    assert list(reopened(store)) == ["x", "a", "b", "c"]
    for bad in ({"x": -X, "d": np.array(["text"])}, {"x": -X, 3: X}):
        with pytest.raises(TypeError):
            store.update(bad)
    assert_array_equal(reopened(store)["x"], X)
    store.clear()
    assert sorted(os.listdir(store.path)) == ["hostgather.json", "hostgather.lock"]


def test_tables_that_are_saved_together_are_of_one_moment(store):
    both, ids, done = hg.zeros((8000, 256), "int32"), np.arange(8000), threading.Event()
    whole = np.asarray(both)
    halves = {"a": hg.UnifiedTensor(whole[:4000]), "b": hg.UnifiedTensor(whole[4000:, :200])}

    def write():
        version = 0
        while not done.is_set():
            both[ids] = (version := version + 1)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(5):
            store.update(halves)
            assert len(np.unique([np.asarray(store[name])[:, 0] for name in halves])) == 1
    finally:
        done.set()
        writer.join()


@pytest.mark.parametrize("residency", ["disk", "shared", "load"])
def test_a_table_of_any_residency_is_saved(store, residency):
    store["small"] = store["x"].quantize()
    source = reopened(store, residency=residency)
    store.update(y=source["x"], z=source["small"])
    assert_array_equal(store["y"], X)
    assert entry(store, "z")["encoding"] == "int8-rowwise"
    assert_array_equal(store["z"][np.arange(50)], store["small"][np.arange(50)])


def test_a_loaded_table_is_still_served_after_its_checkpoint(store):
    store = reopened(store, residency="load")
    table = store["x"]
    table[[0]] = 1
    with pytest.raises(ValueError, match="flush cannot save.*store"):
        table.flush()
    store.update(x=table, copy=table)
    table[[1]] = 2
    assert store["x"] is table and store.gather([1], ["x"])["x"].min() == 2
    assert_array_equal(store["copy"][[0, 1]], [np.ones(7), X[1]])
    assert_array_equal(reopened(store)["x"][[0, 1]], [np.ones(7), X[1]])
    store["x"] = np.asarray(table)
    table[[2]] = 3
    assert_array_equal(store["x"][2], X[2])


def test_each_remedy_for_a_read_only_table_works(store):
    with pytest.raises(ValueError, match='read-only.*residency "load"') as refusal:
        store["x"][[0]] = 1
    assert "writable" not in str(refusal.value)
    reopened(store, residency="load")["x"][[0]] = 1
    hg.UnifiedTensor(store["x"], copy=True)[[0]] = 1


def test_closing_frees_a_table_unless_it_has_unsaved_writes(store):
    store, before = reopened(store, residency="load"), memory_files()
    with store["x"]:
        assert memory_files() == before + 1
    assert memory_files() == before
    with pytest.warns(RuntimeWarning, match="not saved"), store["x"] as table:
        np.asarray(table)[3, 3] = 9
    with warnings.catch_warnings(action="error"), store["x"] as table:
        assert table[3, 3] == 9
        store["x"] = table
    assert memory_files() == before and store["x"][3, 3] == 9


@pytest.mark.parametrize("residency", ["auto", "map", "load", "shared", "disk"])
def test_appended_rows_follow_the_table_and_its_file_is_untouched(store, residency):
    first, old = entry(store, "x")["arrays"]["rows"], store["x"]
    stale = reopened(store)
    store.append("x", X + 1)
    stale.append("x", hg.UnifiedTensor(X[:3] + 2))
    store.append("x", [[3] * 7])
    store.append("x", [])
    expected = np.concatenate([X, X + 1, X[:3] + 2, np.full((1, 7), 3, "f4")])
    table, ids = reopened(store, residency=residency)["x"], np.arange(-104, 104)
    assert_array_equal(table[ids], expected[ids], strict=True)
    assert entry(store, "x")["arrays"]["rows"] == first and (len(old), len(store["x"])) == (50, 104)
    assert table.info()["writable"] == (residency == "load")
    store.verify()
    store["x"] = table
    assert entry(store, "x")["kind"] == "table"
    assert_array_equal(reopened(store)["x"], expected)


def test_many_small_appends_leave_few_files(store):
    for row in range(40):
        store.append("x", X[row : row + 1])
    assert len(entry(store, "x")["arrays"]) == 5 and len(os.listdir(store.path)) == 7
    assert_array_equal(store["x"], np.concatenate([X, X[:40]]))


def test_a_quantised_table_quantises_what_is_appended(store):
    store["small"] = store["x"].quantize()
    store.append("small", X)
    assert store["small"].info()["encoding"] == "int8-rowwise"
    assert_allclose(store["small"][np.arange(50, 100)], X, atol=1 / 253)


def test_an_append_that_is_refused_changes_nothing(store):
    store["counts"] = np.arange(3)
    before = entry(store, "x"), sorted(os.listdir(store.path))
    for error, match, name, rows, ids in [
        (KeyError, "y", "y", X, None),
        (TypeError, "float32, not float64", "x", X.astype("f8"), None),
        (TypeError, "int64, not float64", "counts", [0.5], None),
        (ValueError, r"shape \[7\], not \[3\]", "x", X[:, :3], None),
        (ValueError, "not fit int64", "counts", [np.array(2**63, "u8")], None),
        (ValueError, "no raw ids", "x", X, np.arange(50)),
    ]:
        with pytest.raises(error, match=match):
            store.append(name, rows, ids=ids)
    loaded = reopened(store, residency="load")
    loaded["x"][[0]] = 1
    with pytest.raises(ValueError, match="save it"):
        loaded.append("x", X)
    assert (entry(store, "x"), sorted(os.listdir(store.path))) == before


def test_a_table_keeps_its_raw_ids_through_saves_imports_and_appends(store, tmp_path):
    (tmp_path / "items.csv").write_text("id,a,b\ntea,1.5,2\n007,3,4\n")
    items = hg.open(tmp_path / "items.csv", id_column="id")
    store["items"] = items
    store.append("items", [[5, 6]], ids=["7"])
    for ids, match in [(None, "need ids"), (["tea"], "tea"), (["a", "b"], "2 ids")]:
        with pytest.raises(ValueError, match=match):
            store.append("items", [[7, 8]], ids=ids)
    store.import_("copy", store.path, key="items")
    items.id_map.save(store, "map")
    assert list(store) == ["x", "items", "copy"] and hg.IdMap.names(store) == ["map"]
    for table in (
        store["items"],
        store["copy"],
        hg.open(store.path, key="items", residency="disk"),
    ):
        assert table.lookup(["7", "007"]).tolist() == [[5, 6], [3, 4]]
    assert (len(hg.IdMap.load(store, "items")), len(hg.IdMap.load(store, "map"))) == (3, 2)

    slots = Path(store.path, entry(store, "items")["id_map"]["arrays"]["slots"]["file"])
    slots.chmod(0o644)
    slots.write_bytes(slots.read_bytes()[:-1] + b"?")
    with pytest.raises(hg.FormatError, match="checksum"):
        store.verify("items")


def test_fields_of_a_later_release_survive_an_append(store):
    path = Path(store.path, "hostgather.json")
    later = json.loads(path.read_text())
    later["novel"] = later["entries"]["x"]["novel"] = [1]
    later["entries"]["x"]["arrays"]["rows"]["novel"] = [1]
    path.write_text(json.dumps(later))
    store.append("x", X)
    now, x = json.loads(path.read_text()), entry(store, "x")
    assert now["novel"] == x["novel"] == x["arrays"]["rows"]["novel"] == [1]
    assert now["version"] == 1


def test_the_fixture_with_raw_ids_and_an_appended_table_opens():
    store = hg.FeatureStore.open(Path(__file__).parents[3] / "tests/fixtures/store-v1-appended")
    store.verify()
    assert store["items"].lookup(["007"]).tolist() == [[3, 4]]
    assert store["grown"].lookup(["jam", "tea"]).tolist() == [[5, 6], [1, 2]]
