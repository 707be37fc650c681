"""Id maps, and tables that have one."""

import copy
import multiprocessing
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import hostgather as hg

INTEGERS = [70, -3, 2**40, 0]
TEXT = ["007", "7", "", "é\n"]


def chunked(ids):
    return pa.chunked_array([pa.array(ids[-1:] + ids).slice(1, 1), ids[1:]])


EITHER_KIND = [
    list,
    tuple,
    iter,
    np.array,
    lambda ids: np.array(ids, object),
    lambda ids: np.array(ids[::-1])[::-1],
    pd.Series,
    pd.Index,
    pd.array,
    pd.Categorical,
    lambda ids: pd.Series(ids, dtype=object),
    lambda ids: pd.Series(ids, dtype="category"),
    lambda ids: pd.Series(ids).convert_dtypes(dtype_backend="pyarrow"),
    pa.array,
    lambda ids: pa.array(ids[:1] + ids).slice(1),
    lambda ids: pa.array(ids).dictionary_encode(),
    chunked,
    pl.Series,
]
FORMS = [(form, ids) for form in EITHER_KIND for ids in (INTEGERS, TEXT)] + [
    (torch.tensor, INTEGERS),
    (lambda ids: np.array(ids, ">i8"), INTEGERS),
    (lambda ids: [np.int64(id) for id in ids], INTEGERS),
    (lambda ids: np.array(ids, np.dtypes.StringDType()), TEXT),
    (lambda ids: np.array([id.encode() for id in ids]), TEXT),
    (lambda ids: pl.Series(ids, dtype=pl.Categorical), TEXT),
]


@pytest.mark.parametrize(("form", "ids"), FORMS)
def test_every_form_of_ids_means_the_same(form, ids):
    assert hg.IdMap(form(ids)).to_ids(range(4)).tolist() == ids
    assert hg.IdMap(ids[::-1]).to_rows(form(ids)).tolist() == [3, 2, 1, 0]


def values_of(elements):
    return st.tuples(st.lists(elements), st.lists(elements))


@settings(max_examples=100)
@given(
    values_of(st.integers(-(2**63), 2**63 - 1))
    | values_of(st.integers(0, 2**64 - 1))
    | values_of(st.text(max_size=3))
)
def test_a_map_agrees_with_a_dict(lists):
    values, others = lists
    expected = {id: row for row, id in enumerate(dict.fromkeys(values))}
    id_map = hg.IdMap.from_values(values)
    assert id_map.to_ids(range(len(id_map))).tolist() == list(expected)
    assert id_map.to_rows(others, default=-5).tolist() == [expected.get(id, -5) for id in others]
    rows = [expected.setdefault(id, len(expected)) for id in others]
    assert id_map.add_values(others).tolist() == rows
    assert pickle.loads(pickle.dumps(id_map)).to_rows(others).tolist() == rows


def test_rows_take_the_shape_and_the_framework_of_the_ids():
    numbers, words = hg.IdMap(INTEGERS), hg.IdMap(TEXT)
    assert torch.equal(numbers.to_rows(torch.tensor([[0], [70]])), torch.tensor([[3], [0]]))
    assert_array_equal(words.to_rows([["7", ""], ["7", "007"]]), [[1, 2], [1, 0]], strict=True)
    assert (words.to_rows("7"), words.to_ids(0), numbers.to_rows(-3)) == (1, "007", 1)
    assert words.to_ids(torch.tensor([[1], [0]])).tolist() == [["7"], ["007"]]
    assert numbers.to_rows([-3, 2**64 - 3, 2**70], default=-1).tolist() == [1, -1, -1]
    assert ("7" in words, 7 in words, "8" in words, None in words) == (True, False, False, False)
    assert (len(words), words.dtype, repr(numbers)) == (4, object, "IdMap(4 ids, int64)")


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (["a", "b", "a"], ValueError, 'id "a" is repeated, in rows 0 and 2'),
        ([7, "7"], TypeError, "all text or all integers"),
        ([-1, 2**63], ValueError, "neither int64 nor uint64"),
        ([2**64], ValueError, "does not fit in 64 bits"),
        ([1.0], TypeError, "not 1.0 at position 0"),
        ([True], TypeError, "not True"),
        (np.ones(2), TypeError, "not float64"),
        (torch.ones(2), TypeError, "not float32"),
        (pa.table({"id": [1]}), TypeError, "one column"),
        ("abc", ValueError, "1-D"),
        ([[1, 2]], ValueError, "1-D"),
        ([b"\xff"], ValueError, "not UTF-8"),
        (["a", None], ValueError, "position 1 is missing"),
        (["a", float("nan")], ValueError, "position 1 is missing"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "position 1 is missing"),
        (pd.Series([1, None], dtype="Int64"), ValueError, "position 1 is missing"),
        (pa.array(["a", None]), ValueError, "position 1 is missing"),
    ],
)
def test_bad_ids_are_named(ids, error, message):
    with pytest.raises(error, match=message):
        hg.IdMap(ids)


def test_bad_queries_are_named():
    words = hg.IdMap(TEXT)
    with pytest.raises(KeyError, match='"07" at position 1'):
        words.to_rows(["7", "07"])
    with pytest.raises(TypeError, match="must be text, not integers"):
        words.to_rows([7], default=-1)
    with pytest.raises(IndexError, match="-1"):
        words.to_ids([-1])


def test_a_saved_map_is_mapped_and_can_grow(tmp_path):
    store = hg.FeatureStore.create(tmp_path / "store")
    for name, ids, new in [("numbers", INTEGERS, [5]), ("words", TEXT, ["x"]), ("none", [], [1])]:
        hg.IdMap(ids).save(store, name)
        loaded = hg.IdMap.load(hg.FeatureStore.open(store.path), name)
        with open("/proc/self/maps") as maps:
            assert store.path in maps.read()
        before = copy.copy(loaded)
        loaded.extend(new)
        assert loaded.to_rows(ids + new).tolist() == list(range(len(ids) + 1))
        assert len(before) == len(hg.IdMap.load(store, name)) == len(ids)
    assert (hg.IdMap.names(store), list(store)) == (["numbers", "words", "none"], [])
    store.verify()


@pytest.fixture
def x():
    return np.arange(1, 9, dtype=np.float32).reshape(4, 2)


def test_lookup_is_a_gather_by_raw_id(x):
    plain = hg.UnifiedTensor(x)
    feats = plain.with_id_map(hg.IdMap(TEXT))
    assert_array_equal(feats.lookup(["7", "007"]), x[[1, 0]], strict=True)
    assert_array_equal(feats.lookup(["?", ""], missing="zero"), [[0, 0], x[2]])
    out = np.empty((1, 2), np.float16)
    assert feats.lookup([""], out=out, dtype="float16") is out and out.tolist() == [[5, 6]]
    assert_array_equal(feats.quantize().lookup("7").round(), x[1])
    with pytest.raises(KeyError, match='"8"'):
        feats.lookup(["8"])
    assert plain.id_map is None
    with pytest.raises(ValueError, match="no raw ids"):
        plain.lookup([0])
    with pytest.raises(ValueError, match="3 ids, but the table has 4 rows"):
        plain.with_id_map(hg.IdMap(TEXT[:3]))


def test_lookup_on_a_device(cuda, x):
    feats = hg.UnifiedTensor(x, "cuda:0").with_id_map(hg.IdMap(INTEGERS))
    rows = feats.lookup(cuda.array([0, 1, -3]), missing="zero", route="direct")
    assert_array_equal(cuda.read(rows), [x[3], [0, 0], x[1]])
    assert_array_equal(cuda.read(feats.lookup([70], device="cuda:1")), x[:1])
    with pytest.raises(KeyError, match="id 1 at"):
        feats.lookup(cuda.array([1]))


def test_a_table_keeps_its_map(x, tmp_path):
    tensor = torch.from_numpy(x).clone()
    feats = hg.UnifiedTensor(tensor).with_id_map(hg.IdMap(TEXT))
    tensor.share_memory_()
    store = hg.FeatureStore.create(tmp_path / "store")
    store["x"] = feats
    stored = hg.FeatureStore.open(store.path)["x"]
    sent = multiprocessing.reduction.ForkingPickler.dumps(stored)
    pickled = [pickle.dumps(feats), sent]
    for table in [feats, copy.copy(feats), stored, *map(pickle.loads, pickled)]:
        assert table.lookup([""]).tolist() == [[5, 6]]
    assert hg.IdMap.load(store, "x").to_rows("7") == 1
