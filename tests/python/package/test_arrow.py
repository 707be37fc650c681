"""Arrow data in memory, shards, columns and CSV."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

X = np.random.default_rng(0).random((50, 3), np.float32)
LISTS = pa.FixedSizeListArray.from_arrays(X.ravel(), 3)


@pytest.mark.parametrize("wrap", [hg.UnifiedTensor, hg.open])
@pytest.mark.parametrize(
    "data",
    [
        LISTS,
        pa.chunked_array([LISTS]),
        pa.table({"x": LISTS}),
        pl.Series(LISTS),
        pl.DataFrame({"x": LISTS}),
    ],
    ids=lambda data: type(data).__name__,
)
def test_one_chunk_is_used_where_it_lies(wrap, data):
    feats = wrap(data)
    assert_array_equal(feats, X, strict=True)
    assert np.shares_memory(np.asarray(feats), X)
    with pytest.raises(ValueError, match="read-only"):
        feats[0] = 1


def test_chunks_and_columns_are_copied(tmp_path):
    chunks = pa.chunked_array([LISTS[:20], LISTS[20:]])
    assert_array_equal(hg.UnifiedTensor(chunks), X)
    with pytest.raises(ValueError, match="one chunk"):
        hg.open(chunks, residency="map")
    assert hg.UnifiedTensor(LISTS, copy=True).info()["writable"]
    for frame in (pl.DataFrame(X, schema=list("abc")), pd.DataFrame(X, columns=list("abc"))):
        assert_array_equal(hg.open(frame, columns=["c", "a"]), X[:, [2, 0]])
        assert_array_equal(hg.open(frame, key="b"), X[:, 1])
    store = hg.FeatureStore.create(tmp_path)
    store["x"] = chunks
    assert_array_equal(store["x"], X)
    with pytest.raises(hg.FormatError, match="null"):
        hg.UnifiedTensor(pa.array([1.0, None]))


def test_arrows_memory_lives_as_long_as_the_table():
    before = pa.total_allocated_bytes()
    feats = hg.UnifiedTensor(pa.array(range(1000)))
    assert pa.total_allocated_bytes() >= before + 8000 and feats[[999]] == 999
    del feats
    assert pa.total_allocated_bytes() == before


def test_rows_go_out_as_arrow(monkeypatch):
    feats = hg.UnifiedTensor(X)
    assert feats.gather_arrow([4, -1]).equals(LISTS.take([4, 49]))
    assert feats.gather_arrow(pa.array([4]), dtype="float64").type == pa.list_(pa.float64(), 3)
    with pytest.raises(IndexError, match="id 50"):
        feats.gather_arrow([50])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        rows = feats.gather_arrow([4])
        feats.gather_arrow([5])  # released without a consumer
    assert_array_equal(pl.Series(rows).to_numpy(), X[[4]])
    with pytest.raises(ValueError, match="taken"):
        pa.array(rows)


def test_shards_in_the_order_given(tmp_path):
    paths = [tmp_path / "b.parquet", tmp_path / "a.parquet"]
    for path, rows in zip(paths, (X[:20], X[20:]), strict=True):
        pq.write_table(pa.table(dict(zip("abc", rows.T, strict=True))), path)
    assert_array_equal(hg.open(paths, columns=["c", "a"]), X[:, [2, 0]], strict=True)
    with pytest.raises(ValueError):
        hg.open([])


def test_csv_options(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("9;9\n1;2\n3,5;4\n;\n5;6,25\n")
    options = {"separator": ";", "decimal": ",", "skip_lines": 1, "skip_empty_rows": True}
    assert hg.open(path, header=False, **options)[:].tolist() == [[1, 2], [3.5, 4], [5, 6.25]]
    assert hg.open(path, header=True, columns=["2", "1"], **options)[0].tolist() == [4, 3.5]
    for bad in ({"separator": ";;"}, {"skip_lines": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            hg.open(path, **bad)
