"""Making, describing and exporting tables, on the host."""

import os
import signal
import subprocess
import sys
import warnings
import weakref
from collections import deque

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import hostgather as hg

DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout


def test_dgls_surface():
    x = torch.rand(65536, 128)
    feats, ids = hg.UnifiedTensor(x, device="cpu"), torch.randint(65536, (8192,))
    assert (len(feats), feats.shape, feats.dtype, feats.device) == (
        65536,
        x.shape,
        x.dtype,
        x.device,
    )
    assert (feats.size(), feats.size(-1), feats.dim(), feats.element_size()) == (x.shape, 128, 2, 4)
    assert repr(feats) == "UnifiedTensor(shape=(65536, 128), dtype=float32, device='cpu')"
    assert torch.equal(feats[ids], x[ids]) and torch.equal(feats[torch.arange(65536)], x)
    assert np.asarray(feats).ctypes.data == torch.from_dlpack(feats).data_ptr() == x.data_ptr()
    with pytest.raises(ValueError, match="on the CPU"):
        hg.UnifiedTensor(x.to("meta"), "cpu")


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("copy", [False, True])
def test_every_dtype_keeps_its_bits(name, copy):
    dtype, numpy_dtype = getattr(torch, name), np.dtype(getattr(ml_dtypes, name, name))
    raw = torch.randint(2 if name == "bool" else 256, (5, 3 * dtype.itemsize), dtype=torch.uint8)
    for x in (raw.view(dtype), raw.numpy().view(numpy_dtype)):
        feats = hg.UnifiedTensor(x, copy=copy)
        rows = feats[torch.tensor([4, 1])]
        assert rows.dtype == dtype and torch.equal(rows.view(torch.uint8), raw[[4, 1]])
        assert feats[np.array([4, 1])].dtype == feats.dtype == x.dtype
        assert np.asarray(feats).tobytes() == raw.numpy().tobytes()


@pytest.mark.parametrize(
    "x",
    [torch.rand(4, 6).T, torch.rand(6).expand(3, 6), np.eye(4)[::-1], np.eye(4, dtype=">f4")],
)
def test_only_an_asked_for_copy_mends_a_layout(x):
    with pytest.raises(ValueError, match="copy=True"):
        hg.UnifiedTensor(x)
    assert_array_equal(hg.UnifiedTensor(x, copy=True)[[2, 0]], x[[2, 0]])


def test_a_column_slice_is_wrapped_in_place_and_let_go():
    x = np.zeros((4, 6))
    feats, alive = hg.UnifiedTensor(x[:, 2:4]), weakref.ref(x)
    feats[[1]] = [5, 6]
    assert x[1].tolist() == [0, 0, 5, 6, 0, 0]
    del x
    feats.close()
    assert alive() is None
    with pytest.raises(ValueError, match="closed"):
        feats[np.array([0])]


def test_files(tmp_path):
    x, path = np.arange(12.0).reshape(4, 3), tmp_path / "x.npy"
    np.save(path, x)
    feats = hg.open(path)
    assert not np.asarray(feats).flags.writeable and not feats.info()["writable"]
    for key in ([0], slice(2)):
        with pytest.raises(ValueError, match="read-only"):
            feats[key] = 1
    with pytest.raises(BufferError, match="copy=True"):
        torch.from_dlpack(feats)
    torch.from_dlpack(feats, copy=True).zero_()
    feats[torch.tensor(1)].zero_()
    assert_array_equal(feats[:], x)
    with hg.open(path, writable=True) as writable:
        writable[2] = 9
        writable.flush()
    assert np.load(path)[2].tolist() == [9, 9, 9]
    assert hg.open(path, dtype=np.float64, shape=(-1, 2), offset=128).shape == (6, 2)
    with pytest.raises(FileNotFoundError):
        hg.open(tmp_path / "none.npy")
    (tmp_path / "cut.npy").write_bytes(path.read_bytes()[:-8])
    with pytest.raises(hg.FormatError):
        hg.open(tmp_path / "cut.npy")


def test_ctrl_c_ends_a_load_early(tmp_path):
    path, still_loading = tmp_path / "sparse.bin", []
    path.touch()
    os.truncate(path, 512 << 20)

    def interrupt(*_):
        with open("/proc/self/maps") as maps:
            still_loading.append("sparse.bin" in maps.read() or is_open(path))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            hg.open(path, dtype="uint8", shape=(-1, 64), residency="load")
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert still_loading == [True]


def is_open(path):
    return any(os.path.realpath(fd) == str(path) for fd in os.scandir("/proc/self/fd"))


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(12.0).reshape(4, 3)
    for feats, key in [
        (hg.UnifiedTensor(np.array(x)), jnp.array([3, 0])),
        (hg.UnifiedTensor(x), [3, 0]),
    ]:
        assert type(feats[key]) is type(x)
        assert_array_equal(feats[key], x[::-3])
    with pytest.raises(ValueError, match="read-only"):
        feats[0] = 1
    with pytest.raises(TypeError, match="out"):
        feats.gather([0], out=x[:1])


def test_numpy_is_all_that_it_needs():
    script = """
import sys
sys.modules["ml_dtypes"] = None
import hostgather as hg
assert hg.zeros((2, 2))[[0]].shape == (1, 2)
assert not {"torch", "jax", "cupy"} & set(sys.modules)
assert "libcuda" not in open("/proc/self/maps").read()
try:
    hg.zeros(2, "bfloat16")[[0]]
except ImportError as error:
    print(error)
"""
    assert b"pip install ml_dtypes" in run("-c", script)


def test_the_command():
    assert run("-m", "hostgather", "--version").split() == [b"hostgather", hg.__version__.encode()]


def test_an_out_of_tree_torch_device():
    # In a process of its own, since torch cannot forget a device.
    assert run(os.path.join(os.path.dirname(__file__), "out_of_tree.py")) == b"staged\n"


def test_one_graph_serves_every_batch_size():
    from torch._dynamo.testing import CompileCounterWithBackend

    x, counter = torch.rand(30, 4), CompileCounterWithBackend("aot_eager")
    feats, other = hg.UnifiedTensor(x), hg.UnifiedTensor(2 * x.numpy())

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def step(ids):
        return feats[ids][:, :2] + other[ids, :2] + feats.gather(ids)[:, :2] * feats.size(1)

    for batch in (5, 9, 17):
        ids = torch.randint(30, (batch,))
        torch.testing.assert_close(step(ids), 7 * x[ids, :2])
    assert counter.frame_count == 1
    with pytest.raises(IndexError, match="id 30"):
        step(torch.tensor([0, 30, 1]))


def test_jax_does_not_narrow_values_in_silence():
    ids = pytest.importorskip("jax.numpy").array([1, 0])
    assert hg.UnifiedTensor(np.array([7, -5]))[ids].tolist() == [-5, 7]
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        hg.UnifiedTensor(np.array([2**40 + 7, 5]))[ids]
    assert np.isnan(hg.UnifiedTensor(np.array([0.5, np.nan]))[ids]).tolist() == [True, False]
    for lost in (1e300, 1.7e9 + 1, 0.1j):
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            hg.UnifiedTensor(np.array([lost, 5]))[ids]
    assert hg.UnifiedTensor(np.array([0.1, 5])).gather(ids, dtype="float32")[1] == np.float32(0.1)


class DataSet:
    """Like h5py's, it reads its values afresh each time."""

    dtype, shape, ndim, chunks = np.dtype("f4"), (3, 2), 2, None

    def __array__(self, dtype=None, copy=None):
        assert copy is False, "it may not fit in memory twice"
        raise ValueError("this cannot be viewed")

    def __getitem__(self, rows):
        return np.ones(self.shape, self.dtype)[rows]


class OlderDataSet:
    def __array__(self, dtype=None):
        return np.ones((3, 2), "f4")


@pytest.mark.parametrize("make", [DataSet, OlderDataSet, lambda: deque([np.ones(2, "f4")] * 3)])
def test_an_input_that_can_only_be_copied_says_so(make):
    with pytest.warns(hg.FallbackWarning, match="copy=True"):
        feats = hg.UnifiedTensor(make())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for table in (feats, hg.UnifiedTensor(make(), copy=True)):
            assert table.info()["backing"] == "allocated"
            assert_array_equal(table[:], np.ones((3, 2), "f4"), strict=True)


@pytest.mark.filterwarnings("error")
def test_an_input_that_lends_its_memory_is_wrapped_in_place():
    class Holder:
        values = np.zeros(4, np.uint8)

        def __array__(self, dtype=None):
            return self.values

    buffer = bytearray(4)
    for input, memory in [(Holder(), Holder.values), (buffer, buffer)]:
        hg.UnifiedTensor(input)[[2]] = 7
        assert memory[2] == 7
