"""`[]` and `[] =` against torch and NumPy, errors included."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import hostgather as hg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

ids = st.integers(-5, 4)
id_shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
id_arrays = st.one_of(
    arrays.arrays(st.sampled_from(["i8", "i4", "i2", "f4"]), id_shapes, elements=ids),
    arrays.arrays(st.sampled_from(["?", "u1"]), st.sampled_from([(4,), (3,), (4, 3)])),
    arrays.arrays("i8", 4, elements=ids).map(lambda array: array[::2]),
)
basic = st.one_of(ids, st.slices(5), st.sampled_from([None, ..., True, np.int64(1), 1.5]))
lists = st.one_of(st.lists(ids, max_size=3), st.builds(range, ids, ids))
shapes = st.sampled_from([(4,), (4, 3), (4, 3, 2), (0, 3), (4, 0)])


def keys(arrays):
    part = st.one_of(arrays, lists, basic)
    return st.one_of(part, st.tuples(arrays, basic), st.lists(part, max_size=3).map(tuple))


def outcome(action):
    try:
        return action(), None
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return None, type(error)


def numbered(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def check_read(x, key):
    rows, error = outcome(lambda: hg.UnifiedTensor(x)[key])
    expected, expected_error = outcome(lambda: x[key])
    assert (error, type(rows)) == (expected_error, type(expected))
    assert_array_equal(np.asarray(rows), np.asarray(expected), strict=True)


@given(shapes, keys(id_arrays))
def test_reads_as_numpy(shape, key):
    check_read(numbered(shape), key)


@given(shapes, keys(id_arrays | id_arrays.map(torch.tensor)))
def test_reads_as_torch(shape, key):
    check_read(torch.tensor(numbered(shape)), key)


def with_bool_masks(key):
    """torch refuses a `uint8` mask for some values only. We take it for all."""
    if isinstance(key, tuple):
        return tuple(map(with_bool_masks, key))
    return key.bool() if getattr(key, "dtype", None) is torch.uint8 else key


@given(st.data(), st.sampled_from([np.array, torch.tensor]), shapes)
def test_writes_as_the_framework(data, make, shape):
    key = data.draw(keys(id_arrays.map(make)))
    value = data.draw(st.sampled_from([7, make(np.float32(2)), make(-numbered(shape[1:]))]))
    x, expected = make(numbered(shape)), make(numbered(shape))
    feats = hg.UnifiedTensor(x)
    _, error = outcome(lambda: feats.__setitem__(key, value))
    key = key if 0 in shape else with_bool_masks(key)
    _, expected_error = outcome(lambda: expected.__setitem__(key, value))
    # With both a bad key and a bad value, either may be the one that is blamed.
    assert (error is None) == (expected_error is None)
    assert_array_equal(x, numbered(shape) if error else expected)


PARTS_OF_ROWS = [
    *[np.s_[:, 0], np.s_[1::2, 1:, 1], np.s_[..., 1], np.s_[2, 1, 0], np.s_[None, :3], np.s_[:]],
    *[np.s_[[3, 0], 1:], np.s_[[[3], [-1]], 2, None], np.s_[:, [2, 0]], np.s_[..., [1]]],
    *[np.s_[1:, [True, False, True]], np.s_[[3, 0], [1, 2]], np.s_[1, [0, 2]], np.s_[:, 0, [1, 0]]],
    *[np.s_[1:3, [0, 2], None, [1, 0]], np.s_[[0, 2], :, [1, 0]], np.s_[None, [1, 2]]],
    np.s_[np.int64(1), np.uint8(2)],
    numbered((4, 3, 2)) % 5 == 0,
]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_each_value_reaches_its_own_element(make):
    for key in PARTS_OF_ROWS:
        shape = make(numbered((4, 3, 2)))[key].shape
        for value in (-1 - numbered(shape), -1 - numbered(shape[-1:]), np.float32(-7)):
            padded, expected = (make(numbered((4, 5, 2))) for _ in range(2))
            hg.UnifiedTensor(padded[:, 1:4])[key] = make(value)
            expected[:, 1:4][key] = make(value)
            assert_array_equal(padded, expected, str(key))


def test_the_values_may_be_the_tables_own():
    def shuffle(x):
        x[1:] = x[:-1]
        x[:, 0] = x[::-1, 0]
        x[:, 1:] = x[2, :2]
        x[:, 1] += 1

    x, expected = numbered((300, 3)), numbered((300, 3))
    shuffle(hg.UnifiedTensor(x))
    shuffle(expected)
    assert_array_equal(x, expected)


def test_a_write_needs_no_memory_for_the_elements_that_it_names():
    feats, ones = hg.zeros((1 << 17, 32), "float32"), np.ones((1 << 17, 32), "f4")
    tracemalloc.start()
    feats[:], feats[:, 1:], feats[:, np.arange(30)] = ones, 2.0, 3
    feats[[5, 6], [31, 0]], feats[np.int64(7), [1]] = 4, 5
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(feats)
    assert feats[[5, 7, 8], 28:].tolist() == [[3, 3, 2, 4], [3, 3, 2, 2], [3, 3, 2, 2]]


def test_rows_come_back_in_the_ids_framework():
    x = numbered((4, 3))
    feats, mask = hg.UnifiedTensor(x), torch.tensor([1, 0, 0, 1], dtype=torch.uint8)
    assert torch.equal(feats[mask], torch.tensor(x[[0, 3]]))
    assert torch.equal(feats.gather(mask), torch.tensor(x[[1, 0, 0, 1]]))
    assert torch.equal(feats[torch.tensor(2)], torch.tensor(x[2]))
    assert torch.equal(feats[torch.tensor([2]), :2], torch.tensor(x[[2], :2]))


def test_gather_options():
    x = numbered((4, 3))
    feats, out = hg.UnifiedTensor(x), torch.zeros(2, 5)
    assert_array_equal(feats.gather([-1, 1], bounds="zero"), [0 * x[0], x[1]])
    assert_array_equal(feats.gather(np.array([9], ">u2"), bounds="remainder"), x[[1]])
    assert feats.gather([]).shape == (0, 3)
    feats.gather([3, 0], out=out[:, 1:4])
    assert_array_equal(out, np.pad(x[[3, 0]], [(0, 0), (1, 1)]))
    with pytest.raises(IndexError, match="id 4 at position 1 .* 4 rows"):
        feats[np.array([0, 4])]
    with pytest.raises(TypeError, match="integers"):
        feats.gather([True])
    with pytest.raises(ValueError, match="shape"):
        feats.gather([0], out=out)


def test_a_table_in_several_files_takes_every_key(tmp_path):
    x, paths = numbered((6, 3)), [tmp_path / "0.npy", tmp_path / "1.npy"]
    for path, part in zip(paths, np.split(x, 2), strict=True):
        np.save(path, part)
    for key in (4, slice(2, 5), (..., 1), ([5, 0], [1, 2]), x > 7, (None, 2)):
        assert_array_equal(hg.open(paths)[key], x[key], strict=True)
