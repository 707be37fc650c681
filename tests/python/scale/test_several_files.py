"""One table over several files."""

import multiprocessing.reduction
import pickle

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import hostgather as hg

X = np.random.default_rng(0).random((3000, 5), np.float32)
IDS = np.random.default_rng(1).integers(-3000, 3000, 5000)


def save_arrow(path, rows):
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 5)})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table, max_chunksize=333)


SAVE = {
    "npy": np.save,
    "safetensors": lambda path, rows: safetensors.numpy.save_file({"x": rows}, path),
    "arrow": save_arrow,
}


def shards(folder, kind="npy"):
    parts = np.split(X, [1, 1, 1200, 2999])
    paths = [folder / f"{number}.{kind}" for number in range(len(parts))]
    for path, rows in zip(paths, parts, strict=True):
        SAVE[kind](path, rows)
    return paths


@pytest.mark.parametrize("kind", SAVE)
@pytest.mark.parametrize("residency", ["auto", "map", "disk"])
def test_shards_are_read_where_they_lie(tmp_path, kind, residency):
    table = hg.open(shards(tmp_path, kind), residency=residency)
    for key in [IDS, IDS[:3], 1200, np.s_[1190:1210], np.s_[IDS, 1:3]]:
        assert_array_equal(table[key], X[key], strict=True)
    assert_array_equal(table.gather(IDS, dtype="float16"), X[IDS].astype("f2"))
    assert_array_equal(table.gather([3000, 0], bounds="zero"), [np.zeros(5), X[0]])
    with pytest.raises(IndexError, match="id 3000 .* 3000 rows"):
        table[[0, 3000]]
    assert_array_equal(pickle.loads(pickle.dumps(table)), X)
    assert table.info()["backing"] == ("disk" if residency == "disk" else "mapped")


@pytest.mark.parametrize("residency", ["map", "disk"])
def test_shards_that_must_stay_have_no_views_writes_or_handles(tmp_path, residency):
    table = hg.open(shards(tmp_path), residency=residency)
    with pytest.raises(ValueError, match="no views"):
        np.asarray(table)
    with pytest.raises(ValueError, match="read-only"):
        table[[0]] = 0
    with pytest.raises(TypeError, match="open it in the other process"):
        multiprocessing.reduction.ForkingPickler.dumps(table)


def test_auto_loads_shards_for_a_write_or_a_view(tmp_path):
    paths = shards(tmp_path)
    written, viewed = hg.open(paths), hg.open(paths)
    written[[1]] = 7
    assert_array_equal(written[[1, 2]], [[7] * 5, X[2]])
    assert_array_equal(np.asarray(viewed), X)
    assert written.info()["backing"] == viewed.info()["backing"] == "allocated"
    assert_array_equal(hg.open(paths)[[1]], X[[1]])
