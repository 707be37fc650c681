"""Arrays that cross by DLPack's C exchange table: torch's on the host, and a test producer's."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch
from exchanging import Framework
from numpy.testing import assert_array_equal

import hostgather as hg
from hostgather import _frameworks
from hostgather._frameworks import torch as adapter


@pytest.fixture
def x():
    return np.random.default_rng(0).random((50, 8), np.float32)


@pytest.fixture(params=[True, False], ids=["describes", "only exports"])
def framework(cuda, request):
    framework = Framework(cuda, describes=request.param)
    framework.stream = cuda.stream()
    _frameworks.of(framework.array([0]))
    yield framework
    cuda.call("cuCtxSynchronize")
    framework.allocated.clear()


@pytest.fixture
def only_native_code(monkeypatch):
    """Leaves the adapters no way to borrow an array or to give one back."""
    yield lambda: [
        monkeypatch.setattr(kind, method, None)
        for kind in (_frameworks.Exchanging, adapter.Torch, type(_frameworks.NUMPY))
        for method in ("device_of", "borrow", "to_host", "adopt")
    ]
    monkeypatch.undo()


@pytest.fixture(params=["exchange", "capsules"])
def either_torch(request, monkeypatch):
    """Also as a torch from before the exchange table."""
    assert adapter.TORCH.exchange is not None
    if request.param == "capsules":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
        monkeypatch.delitem(_frameworks.EXCHANGING, torch.Tensor)
        monkeypatch.setattr(adapter, "TORCH", adapter.Torch())
        monkeypatch.setitem(_frameworks._BY_TYPE, torch.Tensor, adapter.TORCH)
        assert adapter.TORCH.exchange is None


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_plain_gathers_on_the_host_are_one_native_call(only_native_code, x, wrap, make):
    feats, ids, out = hg.UnifiedTensor(wrap(x)), make([[3, -1]]), make(np.zeros((1, 2, 8), "f4"))
    only_native_code()
    with_options = feats.gather(ids, dtype="float32", bounds="remainder", device="cpu")
    pooled = feats.gather_pooled(make([[[3], [49]]]))
    for rows in (feats[ids], feats.gather(ids), with_options, pooled):
        assert type(rows) is (np.ndarray if wrap is make is np.array else torch.Tensor)
        assert_array_equal(np.asarray(rows), x[None, [3, -1]], strict=True)
    assert feats.gather(ids, out=out) is out
    assert_array_equal(out, x[None, [3, -1]])
    with pytest.raises(IndexError, match="id 50 at position 1"):
        feats.gather(make([[0, 50]]), out=out)
    assert_array_equal(out, x[None, [3, -1]])


def test_torch_tensors_that_do_not_hold_their_values(either_torch, x):
    feats, ids = hg.UnifiedTensor(torch.tensor(x)), torch.tensor([3, 9, 4])
    assert_array_equal(feats[ids[::2]], x[[3, 4]])
    assert_array_equal(feats[torch._neg_view(ids)], x[[-3, -9, -4]])
    with pytest.raises(ValueError, match="negated"):
        feats.gather(ids, out=torch._neg_view(torch.zeros(3, 8)))
    with pytest.raises(ValueError, match="conjugate"):
        hg.zeros(10, "complex64").gather(ids, out=torch.zeros(3, dtype=torch.complex64).conj())
    with pytest.raises(ValueError, match="gradient"):
        feats.gather(ids, out=torch.zeros(3, 8, requires_grad=True))
    with pytest.raises(ValueError, match="sparse"):
        feats.gather(ids, out=torch.zeros(3, 8).to_sparse())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_torch_in_and_out(either_torch, dtype):
    tensor, ids = torch.rand(9, 4).to(dtype), torch.tensor([8, 0])
    feats, expected = hg.UnifiedTensor(tensor), tensor.float()[ids]
    out = torch.zeros(2, 4, dtype=dtype)
    for rows in (feats[ids], feats.gather(ids), feats[ids.numpy()], feats.gather(ids, out=out)):
        assert rows.dtype == dtype and torch.equal(rows.float(), expected)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_gather_sees_that_a_tensor_has_moved(either_torch, make):
    tensor = torch.zeros(4, 2)
    feats = hg.UnifiedTensor(tensor)
    assert feats[make([3])].sum() == 0
    tensor.share_memory_().fill_(1)
    assert feats[make([3])].sum() == 2
    tensor.resize_(3, 2)
    with pytest.raises(IndexError, match="3 rows"):
        feats.gather(make([3]))


def test_a_subclass_that_only_wraps_a_tensor(x):
    ids = pytest.importorskip("torch_geometric").Index([3, 1])
    assert_array_equal(hg.UnifiedTensor(x)[ids], x[[3, 1]])
    assert hg.Graph.from_edges(ids, ids).num_nodes == 4


def test_numpy_outputs_that_cannot_be_filled(x):
    feats, ids, frozen = hg.UnifiedTensor(x), np.array([1]), np.zeros((1, 8), "f4")
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        feats.gather(ids, out=frozen)
    with pytest.raises(ValueError, match="byte order"):
        feats.gather(ids, out=np.zeros((1, 8), ">f4"))
    with pytest.raises(ValueError, match="overlaps"):
        feats.gather(ids, out=x[:1])
    assert_array_equal(feats[ids.astype(">i8")], x[[1]])


def test_a_tensor_that_refers_to_its_table_is_collected():
    tensor = torch.zeros(4, 2)
    tensor.table = hg.UnifiedTensor(tensor)
    table = weakref.ref(tensor.table)
    del tensor
    gc.collect()
    assert table() is None


def test_device_rows_are_the_frameworks_and_on_its_stream(framework, only_native_code, x):
    feats, ids = hg.UnifiedTensor(x, "cuda:0"), framework.array([[3, -1]])
    only_native_code()
    rows, out = feats[ids], framework.array(np.zeros((1, 2, 8), "f4"))
    assert framework.allocated == [rows] and feats.gather(ids, out=out) is out
    assert ids.streams == rows.streams == out.streams == [], "`__dlpack__` was not called"
    # The simulator runs only the stream that is waited for.
    for result in (rows, out):
        assert_array_equal(framework.read(result), x[None, [3, -1]], strict=True)


def test_options_keep_the_allocator_and_the_stream(cuda, framework, x):
    feats, ids, side = hg.UnifiedTensor(x, "cuda:0"), framework.array([7, 99]), cuda.stream()
    rows = feats.gather(ids, bounds="zero", dtype="float16")
    assert_array_equal(framework.read(rows), np.float16([x[7], 0 * x[7]]), strict=True)
    assert ids.streams == []
    aside = feats.gather(ids, bounds="remainder", stream=side)
    assert framework.allocated == [rows, aside] and ids.streams == aside.streams == [side]
    assert_array_equal(cuda.read(aside, side), x[[7, 49]])
    assert_array_equal(feats.gather(ids, bounds="remainder", device="cpu"), x[[7, 49]])


def test_a_gather_keeps_its_arguments_until_the_kernel_has_run(framework, x):
    feats = hg.UnifiedTensor(x, "cuda:0")
    ids, out = framework.array([5]), framework.array(np.zeros((1, 8), "f4"))
    feats.gather(ids, out=out)
    lent = [weakref.ref(ids), weakref.ref(out)]
    del ids, out
    gc.collect()
    assert all(array() is not None for array in lent)
    feats.synchronize()
    assert all(array() is None for array in lent)


def test_the_frameworks_lack_of_memory_is_raised(framework, x):
    framework.is_full = True
    with pytest.raises(MemoryError, match="the framework's memory is full"):
        hg.UnifiedTensor(x, "cuda:0")[framework.array([0])]


def test_a_loaders_batches_are_the_frameworks(cuda, framework, x):
    seeds = np.arange(200) % 50
    loader = hg.Loader({"x": hg.UnifiedTensor(x, "cuda:0")}, framework.array(seeds), batch_size=2)
    waits = cuda.count("cuCtxSynchronize") + cuda.count("cuCtxRecordEvent")
    batches = list(loader)
    assert cuda.count("cuCtxSynchronize") + cuda.count("cuCtxRecordEvent") == waits
    assert all(type(batch["x"]) is type(batch.ids) is framework.Array for batch in batches)
    assert_array_equal(np.concatenate([framework.read(batch["x"]) for batch in batches]), x[seeds])


@pytest.mark.parametrize("on_default_stream", [True, False])
@pytest.mark.parametrize("options", [{}, {"bounds": "zero", "device": "cuda:0", "max_sms": 4}])
def test_a_gather_makes_at_most_eight_driver_calls(cuda, framework, x, on_default_stream, options):
    framework.stream = None if on_default_stream else framework.stream
    feats = hg.UnifiedTensor(x, "cuda:0")
    ids, out = framework.array([3]), framework.array(np.zeros((1, 8), "f4"))
    calls = []
    for _ in range(48):
        before = cuda.count("calls")
        feats.gather(ids, out=out, **options)
        calls.append(cuda.count("calls") - before)
        assert_array_equal(framework.read(out), x[[3]])
    # One call in eight also asks whether the earlier ones' arrays can be let go.
    assert 0 < np.median(calls[16:]) < max(calls[16:]) <= 8, calls


def test_later_calls_let_go_of_arrays_whose_work_has_run(framework, x):
    feats, alive = hg.UnifiedTensor(x, "cuda:0"), weakref.WeakSet()
    out = framework.array(np.zeros((1, 8), "f4"))
    for row in range(40):
        alive.add(ids := framework.array([row]))
        assert_array_equal(framework.read(feats.gather(ids, out=out)), x[[row]])
        assert len(alive) <= 9


def test_outputs_are_let_go_sooner_since_they_may_be_views_of_more(cuda, framework, x):
    feats, ids, alive = hg.UnifiedTensor(x, "cuda:0"), framework.array([4]), weakref.WeakSet()
    for _ in range(10):
        alive.add(out := framework.array(np.zeros((1, 8), "f4")))
        feats.gather(ids, out=out)
        cuda.call("cuCtxSynchronize")
        assert len(alive) == 1
        time.sleep(0.002)


def test_torch_may_free_our_rows_in_the_middle_of_another_call(x):
    """It does so without the GIL. A garbage collection can start this at any allocation."""
    results = [hg.UnifiedTensor(x)[torch.tensor([1])], torch.from_dlpack(hg.zeros((4, 2)))]

    class Id:
        def __index__(self):
            results.clear()
            return 7

    assert hg.IdMap([Id()]).to_ids([0]) == [7] and not results
