"""Writes, the cache and plans."""

import gc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import hostgather as hg

ALL = np.arange(50)


@pytest.fixture
def x():
    return np.random.default_rng(0).random((50, 8), np.float32)


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "complex64"]
)
def test_index_add_is_torchs(dtype):
    torch.manual_seed(0)
    table, rows = ((torch.rand(n, 5) * 100).to(getattr(torch, dtype)) for n in (9, 40))
    ids = torch.randint(9, (40,), dtype=torch.int32)
    # 16-bit floats are summed in float32, and rounded once.
    wide = torch.float32 if "float16" in dtype else table.dtype
    expected = table.to(wide, copy=True).index_add_(0, ids, rows.to(wide)).to(table.dtype)
    feats = hg.UnifiedTensor(table)
    assert feats.index_add_(ids, rows) is feats
    assert torch.equal(table, expected)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint8"])
def test_index_add_from_a_device_is_torchs(cuda, dtype):
    random = np.random.default_rng(0)
    # Whole numbers, whose sums are the same in any order.
    table, rows = (random.integers(60, size=(n, 5)).astype(dtype) for n in (9, 40))
    ids = random.integers(9, size=40)
    expected = torch.tensor(table).index_add_(0, torch.tensor(ids), torch.tensor(rows))
    feats = hg.UnifiedTensor(table, "cuda:0")
    feats.index_add_(cuda.array(ids), cuda.array(rows), route="direct", stream=cuda.stream())
    assert_array_equal(feats[:], expected.numpy(), strict=True)


def test_index_add_with_bad_arguments_changes_nothing(x):
    feats, old = hg.UnifiedTensor(x), x.copy()
    with pytest.raises(IndexError, match="id 50"):
        feats.index_add_([0, 50], x[:2].copy())
    with pytest.raises((TypeError, ValueError), match="float64"):
        feats.index_add_([0], np.ones((1, 8)))
    assert_array_equal(x, old)
    feats.index_add_([0, 50], [[1] * 8] * 2, bounds="zero")
    assert_array_equal(x[0], old[0] + 1)


@pytest.mark.parametrize("key", [[3], 3, slice(3, 4), (3, slice(None)), ([3] * 8, list(range(8)))])
def test_reads_wait_for_a_queued_write(cuda, x, key):
    feats = hg.UnifiedTensor(x, "cuda:0", copy=True)
    ids, rows = cuda.array([3]), cuda.array(-x[[3]])
    expected, lent = -x[3], [weakref.ref(ids), weakref.ref(rows)]
    feats[ids] = rows
    del ids, rows
    assert all(array() is not None for array in lent)
    assert cuda.count("pending"), "the simulator runs the write only once it is waited for"
    assert_array_equal(feats.to("cpu")[key].ravel(), expected)
    feats.synchronize()
    assert all(array() is None for array in lent)


def test_device_rows_by_host_keys_and_a_bad_device_id(cuda, x):
    feats, new = hg.UnifiedTensor(x, "cuda:0"), np.eye(2, 8, dtype=np.float32)
    for key in ([7, 5], slice(10, 14, 2)):
        feats[key] = cuda.array(new, 1)
        assert_array_equal(np.asarray(feats)[key], new)
    old = x.copy()
    with pytest.raises(IndexError, match="id 50"):
        feats[cuda.array([0, 50])] = cuda.array(new)
    assert_array_equal(x, old)


def test_the_cache_serves_the_highest_scores(cuda, x):
    feats = hg.UnifiedTensor(x, "cuda:0")
    cached = feats.cache(500, scores=torch.arange(50))
    (mapping,) = feats.info()["mappings"]
    assert 0 < cached == mapping["cached_rows"] < 50 and mapping["cache_bytes"] <= 500
    assert_array_equal(cuda.read(feats[cuda.array([49, 48, 47, 0])]), x[[49, 48, 47, 0]])
    counts = {
        "rows": 4,
        "merged_rows": 0,
        "cache_hits": 3,
        "hit_rate": 0.75,
        "cpu_rows": 0,
        "link_bytes": 32,
    }
    assert feats.stats(reset=True) == counts
    feats[cuda.array([0]), :2]
    assert feats.stats()["link_bytes"] == 8
    assert (feats.cache(0), feats.cache(10**30), hg.UnifiedTensor(x).cache(500)) == (0, 50, 0)
    with pytest.raises(ValueError, match="score"):
        feats.cache(500, scores=[1, 2])
    with pytest.raises(ValueError, match="negative"):
        feats.cache(-1)


@pytest.mark.parametrize("key", [3, [3], slice(2, 5), (3, 1), ([3, 4], [0, 1]), (..., 2)])
def test_every_write_keeps_every_cache_true(cuda, x, key):
    feats = hg.UnifiedTensor(x, "cuda:0")
    assert feats.cache(1 << 20) == feats.cache(1 << 20, device="cuda:1") == 50
    hg.UnifiedTensor(x)[key] = -1
    assert (x[key] == -1).all()
    for index in (0, 1):
        assert_array_equal(cuda.read(feats[cuda.array(ALL, index)]), x)


def test_a_write_behind_its_back_needs_refresh(cuda, x):
    feats, old = hg.UnifiedTensor(x, "cuda:0"), x.copy()
    feats.cache(1 << 20)
    x += 1
    assert_array_equal(cuda.read(feats[cuda.array(ALL)]), old)
    feats.refresh()
    assert_array_equal(cuda.read(feats[cuda.array(ALL)]), x)


def test_a_plan_is_tuned_saved_and_set_again(cuda, x):
    feats, other = hg.UnifiedTensor(x, "cuda:0"), hg.UnifiedTensor(x, "cuda:0")
    assert feats.plan() == "auto"
    tuning = feats.tune([3, 1], route="direct", max_sms=2)
    assert min(tuning["trials"], key=lambda trial: trial["seconds"])["plan"] == tuning["plan"]
    assert len(tuning["trials"]) > 1 and feats.plan() == tuning["plan"] != "auto"
    other.set_plan(tuning["plan"])
    assert (other.plan(), other.plan(device="cuda:1")) == (tuning["plan"], "auto")
    assert_array_equal(cuda.read(other[cuda.array([3, 1])]), x[[3, 1]])
    with pytest.raises(ValueError, match="speed"):
        other.set_plan("speed=9")
    with pytest.raises(ValueError, match="CPU route"):
        hg.UnifiedTensor(x).tune([0])


def test_the_cache_and_the_plan_follow_torchs_moves(cuda):
    gc.collect()
    tensor = torch.rand(50, 8)
    feats = hg.UnifiedTensor(tensor, "cuda:0")
    feats.cache(500, scores=ALL)
    feats.set_plan("sms=2")
    tensor.share_memory_()
    assert_array_equal(cuda.read(feats[cuda.array([49])]), tensor[[49]])
    assert (feats.stats()["cache_hits"], feats.plan()) == (1, "sms=2")
    tensor.resize_(40, 8)
    with pytest.warns(hg.FallbackWarning, match="cache on cuda:0 is gone"):
        assert feats.info()["mappings"][0]["cached_rows"] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_table_sums_in_float32(dtype):
    table, ids = torch.zeros(3, 2, dtype=dtype), torch.zeros(4096, dtype=torch.int64)
    feats = hg.UnifiedTensor(table)
    feats.index_add_(ids, torch.ones(4096, 2, dtype=dtype))
    # Either type would round each of these addends to 1 or -1, and their sum to nothing.
    addends = torch.tensor([[1 + 2**-12] * 2, [-1] * 2])
    feats.index_add_([1, 1], addends)
    feats.index_add_([2, 2], addends.tolist())
    assert table[:, 0].tolist() == [4096, 2**-12, 2**-12]


def test_float32_addends_from_a_device(cuda):
    feats = hg.UnifiedTensor(np.zeros((2, 2), "f2"), "cuda:0")
    feats.index_add_(cuda.array([1, 1]), cuda.array(np.float32([[1 + 2**-12] * 2, [-1] * 2])))
    assert feats[:, 0].tolist() == [0, 2**-12]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_negative_id_is_not_pooled_added_to_or_trained(cuda, on_device):
    feats, place = hg.zeros((3, 1)), cuda.array if on_device else np.array
    ids, ones = place([[0, -1]]), place(np.ones((1, 2, 1), "f4"))
    step = hg.Optimizer(feats, "sgd", lr=1).step
    for call, rows in [(feats.gather_pooled, []), (feats.index_add_, [ones]), (step, [ones])]:
        with pytest.raises(IndexError, match="id -1 at position 1"):
            call(ids, *rows, check=True)
    assert not feats[:].any()
