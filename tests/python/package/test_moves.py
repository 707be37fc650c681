"""Wrapped memory that torch moves or writes, or that the program reads, behind a table's back."""

import ctypes
import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import hostgather as hg

# Large enough for its memory to go back to the system when it is freed.
LARGE = 1 << 20, 16
SHARES = [
    torch.Tensor.share_memory_,
    lambda x: x[:1].share_memory_(),
    lambda x: x.untyped_storage().share_memory_(),
    ForkingPickler.dumps,
]


def test_moves_are_followed():
    x = torch.zeros(4, 2)
    feats = hg.UnifiedTensor(x)
    x.resize_(1000, 2).fill_(1)
    assert len(feats) == 1000 and feats[[999]].eq(1).all()
    x.share_memory_()
    feats[[0]] = 5
    assert x[0].eq(5).all()
    x.t_()
    with pytest.raises(ValueError, match="copy=True"):
        feats[[0]]
    x.t_()
    assert feats[[0]].eq(5).all()


def test_a_slice_follows_the_move_that_sending_a_table_makes():
    x = torch.ones(1 << 16, 16)
    feats = hg.UnifiedTensor(x)
    part = feats[:1000]
    ForkingPickler.dumps(feats)
    x[0] = 2
    assert x.is_shared() and part.sum() == 1001 * 16


@pytest.mark.parametrize("export", [np.asarray, torch.from_dlpack])
def test_memory_under_a_view_does_not_move(export):
    x = torch.ones(1 << 16, 16)
    view, address = export(hg.UnifiedTensor(x))[5:], x.data_ptr()
    gc.collect()
    for share in SHARES:
        with pytest.raises(RuntimeError, match="before wrapping"):
            share(x)
    with pytest.raises(RuntimeError, match="not resizable"):
        x[:1].resize_(1 << 17, 16)
    with pytest.warns(hg.FallbackWarning, match="read-only copy"):
        copy = pickle.loads(ForkingPickler.dumps(hg.UnifiedTensor(x)))
    assert x.data_ptr() == address and torch.equal(copy[:], x) and copy[..., 0].sum() == len(x)
    with pytest.raises(ValueError, match="read-only"):
        copy[0] = 2
    del view
    assert x.share_memory_().is_shared()


@pytest.mark.parametrize("share", SHARES)
def test_an_epoch_goes_on_through_a_move(share):
    x = torch.ones(LARGE)
    loader = hg.Loader({"x": hg.UnifiedTensor(x)}, torch.arange(len(x)), batch_size=1 << 17)
    for number, batch in enumerate(loader, 1):
        assert batch["x"].eq(number).all()
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
        share(x)
        x += 1
    assert number == 8 and x.is_shared()


def test_memory_that_torch_does_not_own_stays_under_a_loader():
    x = torch.from_numpy(np.ones((8, 2)))
    batches = iter(hg.Loader({"x": hg.UnifiedTensor(x)}, [0, 1], batch_size=1))
    with pytest.raises(RuntimeError, match="a loader"):
        x.share_memory_()
    assert [batch["x"].sum() for batch in batches] == [2, 2]


def test_a_tensor_is_not_parted_from_numpys_memory_in_silence():
    feats = hg.UnifiedTensor(torch.from_numpy(np.zeros((4, 2))))
    with pytest.warns(hg.FallbackWarning, match="NumPy"):
        ForkingPickler.dumps(feats)


def test_a_storage_is_left_as_it_was_once_its_tables_are_gone():
    x = torch.ones(4, 2)
    hg.UnifiedTensor(x).close()
    hg.UnifiedTensor(x)[[0]]
    gc.collect()
    assert "_share_fd_cpu_" not in vars(x.untyped_storage())
    assert x.resize_(400, 2).share_memory_()[:4].eq(1).all()


def test_no_pin_and_no_kernel_is_left_on_memory_that_moves(cuda):
    gc.collect()
    x, before = torch.ones(8, 3), cuda.count("registered_bytes")
    feats, idle = hg.UnifiedTensor(x), hg.UnifiedTensor(x)
    feats.cache(1 << 20, device="cuda:0")
    queued = idle[cuda.array([7], 1), 1:]
    with pytest.raises(RuntimeError, match="not resizable"):
        x[:1].resize_(16, 3)
    x.share_memory_().fill_(4)
    assert cuda.count("registered_bytes") == before
    assert_array_equal(cuda.read(queued), [[1, 1]])
    assert_array_equal(cuda.read(feats[cuda.array([7])]), [[4, 4, 4]])
    assert feats.info()["mappings"][0]["cached_rows"] == 8


def test_memory_under_a_captured_graph_does_not_move(cuda):
    x, stream, graph = torch.ones(8, 1), ctypes.c_void_p(cuda.stream()), ctypes.c_void_p()
    feats = hg.UnifiedTensor(x, "cuda:0")
    ids, out = cuda.array([5]), cuda.array(np.zeros((1, 1), "f4"))
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    feats.gather(ids, out=out, stream=stream.value)
    cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    with pytest.raises(RuntimeError, match="a CUDA graph"):
        x.share_memory_()
    cuda.call("cuGraphDestroy", graph)
    feats.close()
    assert x.share_memory_().is_shared()


def wrapped():
    x = torch.zeros(8, 4)
    return hg.UnifiedTensor(x[2:]), x


def owned():
    feats = hg.zeros((8, 4), torch.float32)
    with torch.inference_mode():
        return feats.to("cuda:0"), feats[:]


@pytest.mark.parametrize("make", [wrapped, owned])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[2:4].detach().add_(1),
        lambda x: torch.add(x, 1, out=x),
        lambda x: hg.UnifiedTensor(x + 1).gather(torch.arange(len(x)), out=x),
    ],
)
def test_a_cache_notices_torchs_writes(cuda, make, write):
    feats, x = make()
    feats.cache(1 << 20, device="cuda:0")
    ids = cuda.array([0 if make is wrapped else 2])
    for expected in (1, 2):
        write(x)
        assert_array_equal(cuda.read(feats[ids]), [[expected] * 4])
    write(x)
    assert_array_equal(cuda.read(feats.gather_pooled(ids, [0])), [[3] * 4])
    assert feats.stats()["cache_hits"] == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda x, other: other.gather(np.arange(8), out=x),
        lambda x, other: other.gather([0, 1], out=x[2:4]),
        lambda x, other: other.gather_pooled(np.arange(8)[:, None], out=x),
        lambda x, other: other.gather(torch.arange(8), out=torch.from_numpy(x)),
        lambda x, other: hg.UnifiedTensor(x[2:]).__setitem__(np.s_[0, :], 7),
    ],
)
def test_the_librarys_own_writes_to_an_array_reach_every_table_over_it(cuda, write):
    x, other = np.zeros((8, 4), "f4"), hg.UnifiedTensor(np.full((8, 4), 7, "f4"))
    feats, uncached, ids = hg.UnifiedTensor(x, "cuda:0"), hg.UnifiedTensor(x), cuda.array([2])
    feats.cache(1 << 20)
    batches = iter(hg.Loader({"x": uncached}, [0, 2], batch_size=1))
    queued, _ = uncached[ids], next(batches)
    write(x, other)
    assert_array_equal(cuda.read(queued), [[0] * 4])
    assert_array_equal(cuda.read(feats[ids]), [[7] * 4])
    assert_array_equal(next(batches)["x"], [[7] * 4])


@pytest.mark.parametrize("residency", ["load", "disk"])
def test_the_zeros_of_bags_with_no_ids_reach_every_table_over_the_output(cuda, tmp_path, residency):
    x, no_ids = np.ones((8, 4), "f4"), np.zeros(0, np.int64)
    np.save(tmp_path / "other.npy", x)
    feats, other = (
        hg.UnifiedTensor(x, "cuda:0"),
        hg.open(tmp_path / "other.npy", residency=residency),
    )
    feats.cache(1 << 20)
    other.gather_pooled(no_ids, offsets=np.zeros(8, np.int64), out=x)
    assert not x.any() and not cuda.read(feats[cuda.array([2])]).any()
    assert other[no_ids].shape == (0, 4)


@pytest.mark.parametrize(
    "fill",
    [
        lambda feats, out: feats.gather([1], out=out),
        lambda feats, out: feats.gather_pooled([[1]], out=out),
    ],
)
def test_autograd_refuses_a_saved_tensor_that_a_gather_has_overwritten(fill):
    feats, out = hg.UnifiedTensor(torch.eye(2)), torch.zeros(1, 2)
    loss = torch.nn.Linear(2, 1)(out).sum()
    fill(feats, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert fill(feats, torch.zeros(1, 2)).tolist() == [[0, 1]]


def assign(feats, ids, rows):
    feats[ids] = rows


WRITES = [
    assign,
    lambda feats, ids, rows: assign(feats, slice(1, 2), rows),
    hg.UnifiedTensor.index_add_,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("look", [None, np.asarray, lambda feats: feats[:]])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_devices_write_is_there_for_whoever_can_look(cuda, zeros, look, write):
    x = zeros((3, 2), dtype=float)
    feats = hg.UnifiedTensor(x, "cuda:0", copy=look is not None)
    seen = x if look is None else look(feats)
    write(feats, cuda.array([1]), cuda.array(np.ones((1, 2))))
    assert seen.tolist() == [[0, 0], [1, 1], [0, 0]]


def test_a_step_waits_only_where_it_could_be_seen_unfinished(cuda):
    x, ids, rows = np.zeros((3, 2), "f4"), cuda.array([1]), cuda.array(np.ones((1, 2), "f4"))
    of_wrapped = hg.Optimizer(hg.UnifiedTensor(x), "sgd", lr=1)
    of_wrapped.step(ids, rows)
    assert x[1, 0] == -1
    of_owned = hg.Optimizer(hg.zeros((3, 2)), "sgd", lr=1)
    of_owned.step(ids, rows)
    assert cuda.count("pending") > 0 and of_owned.table[1, 0] == -1


def test_a_checked_step_that_a_bad_id_calls_off_is_not_counted(cuda):
    optimizer = hg.Optimizer(hg.zeros((3, 2), "float32"), "adam", lr=1)
    with pytest.raises(IndexError):
        optimizer.step(cuda.array([1, 3]), cuda.array(np.ones((2, 2), "f4")), check=True)
    assert optimizer.steps == 0 and not optimizer.table[:].any()


@pytest.mark.parametrize("let_go", ["close", "move"])
def test_an_optimiser_keeps_no_pin_on_a_table_that_has_gone(cuda, let_go):
    x, before = torch.zeros(8, 2), cuda.count("registered_bytes")
    feats, ids, rows = hg.UnifiedTensor(x), cuda.array([1]), cuda.array(np.ones((1, 2), "f4"))
    optimizer = hg.Optimizer(feats, "sgd", lr=2)
    optimizer.step(ids, rows)
    assert cuda.count("registered_bytes") > before
    feats.close() if let_go == "close" else x.share_memory_()
    assert cuda.count("registered_bytes") == before and (optimizer.steps, optimizer.lr) == (1, 2)
    if let_go == "close":
        with pytest.raises(ValueError, match="closed"):
            optimizer.step(ids, rows)
    else:
        optimizer.step(ids, rows)
        assert optimizer.steps == 2 and x[1].tolist() == [-4, -4]
