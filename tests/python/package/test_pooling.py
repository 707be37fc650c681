"""`gather_pooled`, held to torch's `embedding_bag`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn.functional import embedding_bag

import hostgather as hg

IDS = torch.tensor([4, 9, 2, 7, 7, 1, 2, 0])
OFFSETS = torch.tensor([0, 3, 3, 6, 7])


@pytest.fixture
def x():
    return torch.randn(10, 37, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 2, -3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_mode_is_torchs(x, mode, padding_idx, dtype):
    x, options = x.to(dtype), {"mode": mode, "padding_idx": padding_idx}
    feats, with_end = hg.UnifiedTensor(x), torch.cat([OFFSETS, torch.tensor([8])])
    for ids, offsets, last in [
        (IDS, OFFSETS, False),
        (IDS.int(), with_end.int(), True),
        (IDS.view(2, 4), None, False),
        (IDS.view(2, 4).T, None, False),
    ]:
        expected = embedding_bag(ids, x, offsets, include_last_offset=last, **options)
        ours = feats.gather_pooled(ids, offsets, include_last_offset=last, **options)
        torch.testing.assert_close(ours, expected)


def test_weights_and_plain_lists(x):
    weights = torch.linspace(-1, 1, 8, requires_grad=True)
    expected = embedding_bag(IDS, x, OFFSETS, mode="sum", per_sample_weights=weights).detach()
    feats = hg.UnifiedTensor(x.numpy())
    torch.testing.assert_close(feats.gather_pooled(IDS, OFFSETS, weights=weights), expected)
    plain = feats.gather_pooled(IDS.tolist(), OFFSETS.tolist(), weights=weights.tolist())
    torch.testing.assert_close(plain, expected.numpy())
    assert_array_equal(feats.gather_pooled([3], [0], weights=[2]), 2 * x[3:4].numpy())
    assert_array_equal(feats.gather_pooled([], [0, 0]), np.zeros((2, 37)))
    assert feats.gather_pooled([], []).shape == (0, 37)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_tables_are_added_in_float32(dtype):
    feats = hg.UnifiedTensor(torch.ones(1, 20).to(dtype))
    sums = feats.gather_pooled(torch.zeros(1, 4096, dtype=torch.long))
    assert sums.dtype == (dtype if dtype.itemsize == 2 else torch.float32)
    assert sums.tolist() == [[4096] * 20]


def test_a_quantised_table_fills_out_in_another_type(x):
    feats, out = hg.UnifiedTensor(x).quantize("int8-rowwise"), torch.empty(5, 37, dtype=torch.half)
    assert feats.gather_pooled(IDS, OFFSETS, out=out, dtype=torch.half) is out
    torch.testing.assert_close(out, embedding_bag(IDS, feats[:], OFFSETS, mode="sum").half())


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_go_on_across_the_windows_of_a_table_on_disk(tmp_path, mode):
    random = np.random.default_rng(0)
    table = random.standard_normal((40, 1 << 14), np.float32)
    np.save(tmp_path / "x.npy", table)
    on_disk = hg.open(tmp_path / "x.npy", residency="disk", disk_cache_bytes=1 << 20)
    ids, offsets = random.integers(-2, 42, size=1300), [0, 0, 3, 128, 256, 256, 1100, 1300]
    options = {"mode": mode, "padding_idx": 5, "bounds": "zero", "include_last_offset": True}
    expected = hg.UnifiedTensor(table).gather_pooled(ids, offsets, **options)
    assert_array_equal(on_disk.gather_pooled(ids, offsets, **options), expected)
    assert_array_equal(on_disk.gather_pooled([], [0]), np.zeros((1, 1 << 14)))


def test_errors_name_their_cause(x):
    feats, out = hg.UnifiedTensor(x), torch.ones(2, 37)
    with pytest.raises(IndexError, match="id 10 at position 1"):
        feats.gather_pooled([0, 10], [0, 1], out=out)
    for offsets in ([1, 2], [0, 3]):
        with pytest.raises(ValueError, match="offset . is wrong"):
            feats.gather_pooled([0, 1], offsets, out=out)
    assert out.eq(1).all()
    with pytest.raises(ValueError, match="mode must be"):
        feats.gather_pooled([[0]], mode="min")
    with pytest.raises(ValueError, match="padding_idx"):
        feats.gather_pooled([[0]], padding_idx=2**70)
    with pytest.raises(TypeError, match="per_sample_weights"):
        feats.gather_pooled([[0]], per_sample_weights=[[1.0]])


def test_device_ids_are_pooled_on_their_device(cuda, x):
    feats, weights = hg.UnifiedTensor(x.numpy()), np.linspace(0, 1, 8, dtype=np.float32)
    ids, offsets = cuda.array(IDS.numpy()), cuda.array(OFFSETS.numpy())
    expected = feats.gather_pooled(IDS, OFFSETS, weights=weights)
    for given in (offsets, OFFSETS.tolist()):
        rows = feats.gather_pooled(ids, given, weights=cuda.array(weights), route="direct")
        assert_array_equal(cuda.read(rows), expected)
    feats.gather_pooled(ids, cuda.array([0, 9]))
    with pytest.raises(ValueError, match="offset 1 is wrong"):
        feats.synchronize()
