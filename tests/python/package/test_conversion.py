"""Conversion in the gather, and quantised tables."""

import io
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

import hostgather as hg

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
WIDTH = 67
X = np.random.default_rng(0).standard_normal((50, 7), np.float32)


def hard_values(dtype):
    """Every value of a narrow type. Of a wide one, random bits and those around each tie."""
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)
    noise = np.random.default_rng(0).integers(256, size=2048 * dtype.itemsize, dtype=np.uint8)
    parts = [torch.from_numpy(noise).view(dtype)]
    parts.append(
        torch.tensor([0, np.inf, np.nan, 65519.99, 65520, 3.4028235e38, 1e-46], dtype=dtype)
    )
    for narrow in FLOATS[1:]:
        bits = torch.arange(0, 2 ** (8 * narrow.itemsize - 1) - 1, 61 ** (narrow.itemsize - 1) * 17)
        low, high = ((bits + up).to(BITS[narrow.itemsize]).view(narrow).double() for up in (0, 1))
        ties = ((low + high) / 2).to(dtype)
        # One float64 step from a tie is the tie again as float32, so rounding twice differs.
        parts += [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]
    return torch.cat([*parts, *(-part for part in parts)])


@pytest.mark.parametrize("to", FLOATS, ids=str)
@pytest.mark.parametrize("stored", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("route", ["cpu", "direct", "split", "staged"])
def test_conversion_is_torchs_bit_for_bit(request, route, stored, to):
    bits = hard_values(stored).view(BITS[stored.itemsize])
    table = torch.cat([bits, bits[: -len(bits) % WIDTH]]).view(stored).view(-1, WIDTH)
    feats, ids = hg.UnifiedTensor(table), torch.arange(len(table)).flip(0)
    if route == "cpu":
        rows = feats.gather(ids, dtype=to)
    else:
        on_device = request.getfixturevalue("cuda").array(ids.numpy())
        rows = torch.from_dlpack(feats.gather(on_device, dtype=to, route=route).copy_to("cpu"))
    expected = table.to(to)[ids]
    assert rows.dtype == to
    assert torch.equal(rows.isnan(), expected.isnan())
    numbers, as_bits = ~expected.isnan(), BITS[to.itemsize]
    assert torch.equal(rows.view(as_bits)[numbers], expected.view(as_bits)[numbers])


def test_the_hard_values_tell_one_rounding_from_two():
    values = hard_values(torch.float64).numpy()
    values = values[np.abs(values) < 60000]
    assert (values.astype(np.float16) != values.astype(np.float32).astype(np.float16)).sum() > 10


def test_types_by_any_name_and_impossible_ones():
    feats, out = hg.UnifiedTensor(X), np.empty((1, 7), np.float16)
    for dtype in ("float16", np.float16, torch.float16):
        assert_array_equal(feats.gather([2], dtype=dtype), X[[2]].astype(np.float16), strict=True)
    assert feats.gather([2], dtype="float16", out=out) is out
    assert_array_equal(out, X[[2]].astype(np.float16))
    with pytest.raises((TypeError, ValueError), match="int32"):
        feats.gather([2], dtype="int32")


@pytest.fixture
def small():
    return hg.UnifiedTensor(X).quantize("int8-rowwise")


def test_a_quantised_table_is_within_half_a_step(small):
    assert (small.shape, small.dtype) == (X.shape, np.float32)
    assert (small.info()["encoding"], small.info()["writable"]) == ("int8-rowwise", False)
    step = np.abs(X).max(axis=1, keepdims=True) / 127
    assert (np.abs(small[np.arange(50)] - X) <= step * 0.5001).all()
    with pytest.raises(ValueError, match="only floats"):
        hg.UnifiedTensor(np.arange(3)).quantize()
    with pytest.raises(ValueError, match="int4"):
        hg.UnifiedTensor(X).quantize("int4")


KEYS = [3, -1, np.int64(4), [3, 1], [], slice(2, 9), slice(None, None, 3), slice(0), ..., ()]
KEYS += [(3, 2), (slice(5), 2), (..., 1), ([3, 1], slice(2, 4)), ([3, 1], [0, 6]), (3, None)]
KEYS += [X[:, 0] > 0, (X[:, 0] > 0, 1), (slice(4), [0, 6]), ([[1], [2]], [0, 6])]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_keys_on_a_quantised_table(key, wrap):
    small = hg.UnifiedTensor(wrap(X)).quantize()
    expected = small.gather(np.arange(50))[key]
    assert type(small[key]) is type(expected)
    assert_array_equal(np.asarray(small[key]), np.asarray(expected), strict=True)


def test_a_quantised_table_refuses_writes_and_views(small):
    for key in (3, [3], slice(2), (3, 1)):
        with pytest.raises(ValueError, match="read-only"):
            small[key] = 0
    with pytest.raises(ValueError, match="no views"):
        np.asarray(small)
    with pytest.raises(BufferError, match="no views"):
        small.__dlpack__()
    for key in (50, X > 0):
        with pytest.raises(IndexError):
            small[key]


def test_a_quantised_table_on_a_device(cuda, small):
    mapped = small.to("cuda:0")
    assert_array_equal(cuda.read(mapped[cuda.array([4, 2])]), small[[4, 2]])
    assert mapped.stats()["link_bytes"] == 2 * (4 + 8)
    assert_array_equal(cuda.read(mapped[cuda.array([4, 2]), 1:3]), small[[4, 2], 1:3])


def test_a_quantised_table_is_kept_quantised(small, tmp_path):
    store, saved = hg.FeatureStore.create(tmp_path / "store"), io.BytesIO()
    store["saved"] = small
    np.save(tmp_path / "x.npy", X)
    store.import_("imported", tmp_path / "x.npy", convert_to="int8-rowwise")
    torch.save(small, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for copy in (*store.values(), pickle.loads(pickle.dumps(small)), loaded):
        assert copy.info()["encoding"] == "int8-rowwise"
        assert_array_equal(copy[:], small[:], strict=True)


@pytest.mark.filterwarnings("error::hostgather.FallbackWarning")
def test_a_quantised_table_goes_to_a_worker(small):
    loader = DataLoader(small, batch_size=50, num_workers=1, multiprocessing_context="spawn")
    assert_array_equal(next(iter(loader)), small[:])
