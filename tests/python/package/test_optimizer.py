"""`hg.Optimizer`, held to torch's optimisers."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn.functional import embedding, embedding_bag

import hostgather as hg

TORCHS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}


def batches(count, rows=30, width=20):
    random = np.random.default_rng(1)
    for _ in range(count):
        yield random.integers(rows, size=24), random.standard_normal((24, width), np.float32)


def train(optimizer, steps):
    for ids, grads in steps:
        optimizer.step(ids, grads)


@pytest.fixture
def x():
    return torch.randn(30, 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("algorithm", TORCHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_steps_give_the_numbers_of_torchs_sparse_optimisers(x, algorithm, dtype):
    weight = torch.nn.Parameter(x.to(dtype, copy=True))
    theirs = TORCHS[algorithm]([weight], lr=0.1)
    ours = hg.Optimizer(hg.UnifiedTensor(x := x.to(dtype)), algorithm, lr=0.1)
    for ids, grads in batches(6):
        ids, grads = torch.tensor(ids).view(4, 6), torch.tensor(grads).view(4, 6, 20)
        theirs.zero_grad()
        embedding(ids, weight, padding_idx=3, sparse=True).backward(grads.to(dtype))
        theirs.step()
        ours.step(ids, grads, padding_idx=3)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.9
    torch.testing.assert_close(x, weight.detach())
    for name, table in ours.state.items():
        torch.testing.assert_close(table[:], theirs.state[weight][name])
    assert ours.steps == 6


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bags_gradient_is_autograds(x, mode):
    weight, offsets = x.clone().requires_grad_(), torch.tensor([0, 9, 9, 20])
    ids, grads = (torch.tensor(array) for array in next(batches(1)))
    weights = grads[:, 0] if mode == "sum" else None
    options = {"mode": mode, "padding_idx": int(ids[0])}
    embedding_bag(ids, weight, offsets, per_sample_weights=weights, **options).backward(grads[:4])
    optimizer = hg.Optimizer(hg.UnifiedTensor(x), "sgd", lr=1)
    optimizer.step(ids, grads[:4], offsets=offsets, weights=weights, **options)
    torch.testing.assert_close(x, weight.detach() - weight.grad)


def test_plain_lists_and_a_gradient_that_is_one_repeated_number():
    table = hg.zeros((3, 2))
    optimizer = hg.Optimizer(table, "rowwise-adagrad", lr=1, eps=0)
    optimizer.step([0], [[2, -2]])
    optimizer.step(
        torch.tensor([[1, 1, 7]]), torch.ones(()).expand(1, 2), mode="sum", bounds="zero"
    )
    assert_array_equal(table[:], [[-1, 1], [-1, -1], [0, 0]])
    assert_array_equal(optimizer.state["sum"][:], [4, 4, 0])


def test_a_copy_goes_on_bit_for_bit_and_apart(x):
    first = hg.Optimizer(hg.UnifiedTensor(x.bfloat16()), "adam", lr=0.01, seed=5)
    train(first, batches(2))
    state = {name: hg.UnifiedTensor(table[:].clone()) for name, table in first.state.items()}
    table = hg.UnifiedTensor(first.table[:].clone())
    resumed = hg.Optimizer(table, "adam", lr=0.01, seed=5, state=state)
    resumed.steps = first.steps
    others = [resumed, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    for optimizer in [first, *others]:
        train(optimizer, batches(3))
    assert all(torch.equal(other.table[:], first.table[:]) for other in others)


def test_a_step_follows_a_tensor_that_torch_has_moved(x):
    optimizer = hg.Optimizer(hg.UnifiedTensor(x.zero_()), "sgd", lr=1)
    optimizer.step([0], torch.ones(1, 20))
    x.share_memory_()
    optimizer.step([0], torch.ones(1, 20))
    assert x[0].eq(-2).all() and optimizer.steps == 2


def on_file(path):
    return hg.Optimizer(hg.open(path, writable=True), "adam", lr=0.1)


def test_the_state_of_a_file_is_in_files_and_training_goes_on_from_them(tmp_path, x):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/emb.npy", x)
    steps, in_memory = list(batches(6)), hg.Optimizer(hg.UnifiedTensor(x), "adam", lr=0.1)
    train(in_memory, steps)
    train(on_file(tmp_path / "a/emb.npy"), steps[:2])
    train(on_file(tmp_path / "a/emb.npy"), steps[2:4])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    optimizer = on_file(tmp_path / "b/emb.npy")
    train(optimizer, steps[4:])
    optimizer.flush()
    assert_array_equal(np.load(tmp_path / "b/emb.npy"), x)
    saved = np.load(tmp_path / "b/emb.npy.adam.exp_avg.npy")
    assert_array_equal(saved, in_memory.state["exp_avg"][:])


def test_state_files_that_do_not_belong_to_the_table_are_refused(tmp_path, x):
    np.save(path := tmp_path / "emb.npy", x)
    train(on_file(path), batches(1))
    path.rename(tmp_path / "old.npy")
    for table, words in [(x, "an earlier file"), (x[:5], "another shape")]:
        np.save(path, table)
        with pytest.raises(ValueError, match=words):
            on_file(path)
    (tmp_path / "emb.npy.adam.steps.npy").unlink()
    with pytest.raises(ValueError, match="lacks a file; delete those files"):
        on_file(path)
    for state in tmp_path.glob("emb.npy.adam.*.npy"):
        state.unlink()
    assert on_file(path).steps == 0


def test_errors_name_their_cause_and_change_nothing(x):
    before, table = x.clone(), hg.UnifiedTensor(x)
    optimizer = hg.Optimizer(table, "adagrad", lr=0.1)
    with pytest.raises(IndexError, match="id 30 at position 1"):
        optimizer.step([0, 30], np.ones((2, 20)))
    for name, value in [("lr", -1), ("betas", (0.9, 1)), ("betas", [0.9]), ("steps", -1)]:
        with pytest.raises(ValueError, match=name):
            setattr(optimizer, name, value)
    assert torch.equal(x, before) and (optimizer.lr, optimizer.steps) == (0.1, 0)
    with pytest.raises(ValueError, match="rowwise-adagrad"):
        hg.Optimizer(table, "rmsprop", lr=0.1)
    with pytest.raises(ValueError, match="keeps the state"):
        hg.Optimizer(table, "adam", lr=0.1, state=optimizer.state)
    with pytest.raises(TypeError, match="must be a UnifiedTensor"):
        hg.Optimizer(x, "sgd", lr=0.1)
    constant = np.zeros((2, 2))
    constant.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        hg.Optimizer(hg.UnifiedTensor(constant), "sgd", lr=0.1)
    table.close()
    with pytest.raises(ValueError, match="closed"):
        optimizer.step([0], np.ones((1, 20)))


@pytest.mark.parametrize("algorithm", ["adam", "adamw"])
def test_gradients_on_a_device_are_applied_from_there(cuda, x, algorithm):
    on_host, on_device = (
        hg.Optimizer(hg.UnifiedTensor(x, copy=True), algorithm, lr=0.1, weight_decay=0.5)
        for _ in "ab"
    )
    for ids, grads in batches(3):
        on_host.step(ids, grads[:2], offsets=[0, 7], mode="mean")
        arrays = cuda.array(ids), cuda.array(grads[:2])
        on_device.step(*arrays, offsets=cuda.array([0, 7]), mode="mean", route="direct")
    assert_allclose(on_device.table[:], on_host.table[:], atol=1e-6)
