"""The device routes, on the simulator."""

import ctypes
import warnings
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from producer import Legacy, Versioned

import hostgather as hg


@pytest.fixture
def x():
    return np.random.default_rng(0).random((50, 7), np.float32)


@pytest.mark.parametrize("kind", [Legacy, Versioned])
@pytest.mark.parametrize("ids", [[3, -1, 3], [[1, 2], [49, 0]], 5, np.zeros(0, np.int32)])
def test_rows_go_where_the_ids_are(cuda, x, kind, ids):
    feats = hg.UnifiedTensor(x, "cuda:0")
    for index in (0, 1):
        rows = feats[cuda.array(ids, index, kind)]
        assert rows.__dlpack_device__() == (2, index)
        assert_array_equal(cuda.read(rows, kind=kind), x[ids], strict=True)


def test_options_and_columns(cuda, x):
    feats, ids = hg.UnifiedTensor(x, "cuda:0"), cuda.array([4, 2])
    for route in ("direct", "split", "staged"):
        assert_array_equal(cuda.read(feats.gather([4, 2], device="cuda:1", route=route)), x[[4, 2]])
    assert_array_equal(feats.gather(ids, device="cpu"), x[[4, 2]])
    assert_array_equal(cuda.read(feats.gather(ids, device="cuda:1", max_sms=1)), x[[4, 2]])
    assert_array_equal(cuda.read(feats[ids, 1:4]), x[[4, 2], 1:4])
    assert_array_equal(cuda.read(feats[ids, cuda.array([0, 6])]), x[[4, 2], [0, 6]])
    assert_array_equal(np.from_dlpack(feats[ids], device="cpu"), x[[4, 2]])
    out = cuda.array(np.zeros((2, 7), np.float32))
    assert feats.gather(ids, out=out) is out
    assert_array_equal(cuda.read(out), x[[4, 2]])


def test_the_cpu_takes_its_share_of_device_ids_and_of_their_bags(cuda, x):
    feats, ids = hg.UnifiedTensor(x, "cuda:0"), [4, 2, 9, 7]
    feats.set_plan("cpu_share=0.75")
    assert feats.plan() == "route=split,cpu_share=0.75"
    assert_array_equal(cuda.read(feats[cuda.array(ids)]), x[ids])
    assert feats.stats(reset=True)["cpu_rows"] == 3
    feats.set_plan("auto")
    sums = feats.gather_pooled(cuda.array(ids), cuda.array([0, 3]), route="split")
    assert_array_equal(cuda.read(sums), feats.gather_pooled(ids, [0, 3]))
    assert feats.stats()["cpu_rows"] == 1
    with pytest.raises(IndexError, match="id 99 at position 1"):
        feats.gather(cuda.array([0, 99]), route="split", check=True)
    with pytest.raises(ValueError, match="cpu_share must be from 0 to 1"):
        feats.set_plan("route=split,cpu_share=50")


def test_the_last_wrapper_unpins(cuda, x):
    before = cuda.count("registered_bytes")
    first = hg.UnifiedTensor(x[10:20], "cuda:0")
    second = first.to("cuda:1")
    assert (first.to("cuda:0"), second.device) == (first, "cuda:1")
    del first
    assert cuda.count("registered_bytes") == before + x.nbytes
    assert_array_equal(cuda.read(second[cuda.array([0], 1)]), x[10:11])
    del second
    assert cuda.count("registered_bytes") == before


def test_a_bad_id_is_raised_once_and_a_good_one_follows(cuda, x):
    feats = hg.UnifiedTensor(x, "cuda:0")
    with pytest.raises(IndexError, match="id 50 at position 1"):
        feats.gather(cuda.array([0, 50]), check=True)
    feats[cuda.array([-51]), :2]
    with pytest.raises(IndexError, match="id -51"):
        feats.synchronize()
    assert_array_equal(cuda.read(feats[cuda.array([7])]), x[[7]])


def test_dropped_ids_outlive_the_kernel(cuda, x):
    feats, ids, stream = hg.UnifiedTensor(x, "cuda:0"), cuda.array([9, 8]), cuda.stream()
    rows, alive = feats.gather(ids, stream=stream), weakref.ref(ids)
    assert ids.streams == [stream]
    del ids
    assert alive() is not None and cuda.count("pending") > 0
    assert_array_equal(cuda.read(rows, cuda.stream()), x[[9, 8]])
    feats.synchronize()
    assert alive() is None


def test_each_stream_value_of_the_protocol(cuda, x):
    feats = hg.UnifiedTensor(x, "cuda:0")
    for stream in (None, 1, 2, cuda.stream()):
        rows = feats.gather([6], device="cuda:0", stream=cuda.stream())
        assert_array_equal(cuda.read(rows, stream), x[[6]])
    waits = cuda.count("cuStreamWaitEvent")
    rows.__dlpack__(stream=-1)
    assert cuda.count("cuStreamWaitEvent") == waits
    with pytest.raises(ValueError, match="stream 0"):
        rows.__dlpack__(stream=0)


@pytest.mark.parametrize("key", [[3], 3, slice(None), (3, slice(2))])
def test_a_write_waits_for_queued_gathers(cuda, x, key):
    feats, old = hg.UnifiedTensor(x, "cuda:0"), x[[3]]
    rows = feats[cuda.array([3])]
    feats.to("cpu")[key] = -1
    assert_array_equal(cuda.read(rows), old)
    assert x[3, 0] == -1


def test_writing_from_a_device(cuda, x):
    hg.UnifiedTensor(x, "cuda:0")[cuda.array([1, 1])] = cuda.array(np.eye(2, 7, dtype=np.float32))
    assert_array_equal(x[1], np.eye(2, 7)[1])


def test_capture(cuda, x):
    feats, ids = hg.UnifiedTensor(x, "cuda:0"), cuda.array([5])
    out, stream = cuda.array(np.zeros((1, 7), np.float32)), ctypes.c_void_p(cuda.stream())
    graph = ctypes.c_void_p()
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    feats.gather(ids, out=out, stream=stream.value)
    with pytest.raises(hg.DeviceError, match="captured"):
        feats.gather(ids, stream=stream.value)
    cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    replay = cuda.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    x[5] = 2
    cuda.call("cuGraphLaunch", replay, stream)
    assert_array_equal(cuda.read(out, stream.value), x[[5]])
    cuda.call("cuGraphExecDestroy", replay)
    cuda.call("cuGraphDestroy", graph)
    feats.close()


def test_a_fall_back_warns_at_the_callers_line(cuda, x):
    cuda.library.cudaSimSet(b"fail=cuMemHostRegister_v2:0:801")
    with pytest.warns(hg.FallbackWarning) as caught:
        feats = hg.UnifiedTensor(x, "cuda:0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_array_equal(cuda.read(feats[cuda.array([2])]), x[[2]])
    assert [warning.filename for warning in caught] == [__file__]
    assert feats.info()["mappings"][0]["route"] == "staged"
    with pytest.raises(hg.DeviceError):
        feats.gather(cuda.array([2]), route="direct")


def test_bad_devices(cuda, x):
    with pytest.raises(ValueError, match="must be on the CPU"):
        hg.UnifiedTensor(cuda.array(x), "cuda:0")
    with pytest.raises(hg.DeviceError):
        hg.UnifiedTensor(x, "cuda:9")
    with pytest.raises(ValueError, match="unknown device"):
        hg.UnifiedTensor(x, "gpu")
    assert [entry["device"] for entry in hg.devices()][:3] == ["cpu", "cuda:0", "cuda:1"]


def test_an_integer_is_that_cuda_device(cuda, x):
    feats = hg.UnifiedTensor(x, 0)
    assert (feats.device, feats.to(np.int64(1)).device) == ("cuda:0", "cuda:1")
    assert hg.zeros(4, torch.float32, device=1).device == torch.device("cuda:1")
    assert feats.gather([3], device=1).device == "cuda:1"
    assert feats.cache(1 << 20, device=1) == 50
    assert next(iter(hg.Loader({"x": feats}, [3], batch_size=1, device=0)))["x"].device == "cuda:0"
    with pytest.raises(ValueError, match="negative"):
        feats.to(-1)
    with pytest.raises(TypeError, match="True"):
        feats.to(True)
