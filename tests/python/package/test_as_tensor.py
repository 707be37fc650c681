"""The tensor that stands for a table, and the pinned-tensor functions, which need only torch."""

import copy
import gc
import multiprocessing
import pickle
import runpy
import weakref

import numpy as np
import pytest
import torch

import hostgather as hg
import hostgather.torch
from hostgather.dgl import gather_pinned_tensor_rows, pin_memory_inplace, scatter_pinned_tensor_rows
from hostgather.torch import as_tensor

X = torch.arange(24.0).view(6, 4)
IDS = torch.tensor([4, 0, 4])


@pytest.fixture(params=["torch", "file"])
def table(request, tmp_path):
    if request.param == "torch":
        return hg.UnifiedTensor(X.clone())
    np.save(tmp_path / "x.npy", X.numpy())
    return hg.open(tmp_path / "x.npy")


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[IDS],
        lambda x: x[IDS.int().view(1, 3)],
        lambda x: x[IDS, :2],
        lambda x: x[1:4],
        lambda x: x[2],
        lambda x: x[2, 1],
        lambda x: x[[1, 5]],
        lambda x: x[X[:, 0] > 5],
        lambda x: x.index_select(-2, IDS),
        lambda x: torch.index_select(x, 0, IDS, out=x.new_empty(3, 4)),
        lambda x: torch.nn.functional.embedding(IDS, x),
        lambda x: x.detach().to("cpu").contiguous()[IDS],
        lambda x: pickle.loads(pickle.dumps(x))[IDS],
        lambda x: copy.deepcopy(x)[IDS],
    ],
)
def test_it_reads_as_the_tensor_would(table, read):
    x = as_tensor(table)
    assert (x.shape, x.dtype, x.device) == (X.shape, X.dtype, X.device)
    rows = read(x)
    assert np.array_equal(rows.numpy(), read(X))


def test_a_write_to_a_read_only_table_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    x = as_tensor(hg.open(tmp_path / "x.npy"))
    with pytest.raises(RuntimeError, match="read-only"):
        x[:2].zero_()
    assert torch.equal(x[:2], X[:2])
    with pytest.raises(ValueError, match="read-only"):
        x[IDS] = 0


def test_writes_reach_the_table():
    wrapped = X.clone()
    as_tensor(hg.UnifiedTensor(wrapped))[IDS] = -1
    assert wrapped[:, 0].tolist() == [-1, 4, 8, 12, -1, 20]


@pytest.mark.parametrize("use", [torch.sum, torch.clone, lambda x: X + x, torch.flatten])
def test_work_on_the_whole_table_is_refused(table, use):
    with pytest.raises(RuntimeError, match=r"x\[ids\]"):
        use(as_tensor(table))


@pytest.mark.parametrize(
    "use", [torch.nn.Linear(4, 2), torch.relu, lambda x: X @ x, lambda x: torch.cat([X, x])]
)
def test_a_bare_table_in_a_torch_operation_names_the_remedy(table, use):
    with pytest.raises(RuntimeError, match=r"hostgather\.torch\.as_tensor"):
        use(table)


def test_the_pinned_functions_share_the_tensor_and_hold_the_pin():
    tensor = X.clone()
    handle = pin_memory_inplace(tensor)
    assert len(handle.info()["mappings"]) == any("cuda" in d["device"] for d in hg.devices())
    scatter_pinned_tensor_rows(tensor, IDS.int(), -X[:3])
    assert torch.equal(tensor[[0, 4]], -X[1:3])
    assert torch.equal(gather_pinned_tensor_rows(tensor, IDS), tensor[IDS])
    assert torch.equal(gather_pinned_tensor_rows(tensor[:, 1:], IDS), tensor[IDS, 1:])
    with pytest.raises(IndexError):
        gather_pinned_tensor_rows(tensor, IDS + 2)

    pin = weakref.ref(handle)
    del handle
    gc.collect()
    assert pin() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.half().float(),
        lambda x: x.long().unsqueeze(1).squeeze(),
        lambda x: x.view(-1, 2, 2).double().flatten(1),
        lambda x: pickle.loads(pickle.dumps(x.bool().unsqueeze(1))),
    ],
)
def test_another_type_or_row_shape_is_given_to_rows_as_they_are_read(change):
    rows = X / 7
    x, expected = change(as_tensor(hg.UnifiedTensor(rows))), change(rows)
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
    for read in (lambda x: x[IDS], lambda x: x.index_select(0, IDS), lambda x: x[1:3, 0]):
        assert torch.equal(read(x), read(expected))


@pytest.mark.parametrize("write", [lambda x: x.__setitem__(IDS, 0), lambda x: x[:, 1].zero_()])
def test_a_conversion_takes_no_writes_and_never_shows_later_ones(write):
    x = as_tensor(hg.zeros((6, 4)))
    converted = x.double()
    with pytest.raises(RuntimeError, match="takes no writes"):
        write(converted)
    write(x)
    with pytest.raises(RuntimeError, match="convert it again"):
        converted[IDS]


def test_an_old_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.3.1+cpu"))
    with pytest.raises(ImportError, match="needs torch 2.4 or later, not 2.3.1"):
        runpy.run_path(hostgather.torch._oldest_torch.__file__)


@pytest.mark.parametrize(
    "stand_in",
    [
        as_tensor,
        lambda table: as_tensor(table).double(),
        lambda table: hostgather.torch.Embedding.from_pretrained(table).weight,
        lambda table: hostgather.torch.Embedding.from_pretrained(table).weight.narrow(0, 1, 5),
    ],
)
def test_the_library_reads_a_tensor_that_has_no_memory_and_does_not_wrap_it(
    table, stand_in, tmp_path
):
    x, store = stand_in(table), hg.FeatureStore.create(tmp_path / "store")
    store["x"], written = x, hg.zeros(x.shape)
    written[np.arange(len(x))] = x
    for each in (store["x"], written, hg.UnifiedTensor(x, copy=True)):
        assert np.array_equal(each[np.arange(len(x))], X[-len(x) :])
    if type(x) is not torch.Tensor:
        with pytest.raises(TypeError, match="no memory of its own"):
            hg.UnifiedTensor(x)


WRITES = {
    "rows": lambda table, x: table.__setitem__(IDS, 1.0),
    "a column": lambda table, x: table.__setitem__(np.s_[:, 0], 1.0),
    "an addition": lambda table, x: table.index_add_(IDS, torch.ones(3, 4)),
    "a step": lambda table, x: hg.Optimizer(table, "sgd", lr=1).step(IDS, torch.ones(3, 4)),
    "another table": lambda table, x: hg.UnifiedTensor(x[4:]).__setitem__(0, 1.0),
    "torch": lambda table, x: x.zero_(),
    "after a move": lambda table, x: hg.UnifiedTensor(x.share_memory_()).__setitem__(0, 1.0),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_conversion_never_shows_a_later_write(write):
    x = X.clone().add_(0)
    converted = as_tensor(table := hg.UnifiedTensor(x)).double()
    assert torch.equal(converted[IDS], X[IDS].double())
    if write == "after a move":
        x.share_memory_()
        assert torch.equal(converted[IDS], X[IDS].double())
    WRITES[write](table, x)
    with pytest.raises(RuntimeError, match="convert it again"):
        converted[IDS]
    assert torch.equal(as_tensor(table).double()[IDS], x[IDS].double())


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_conversion_is_outdated_by_a_forked_childs_write_through_another_table(device):
    rows, ids = torch.zeros(4, 2, dtype=torch.float16), torch.tensor([0])
    table, other = hg.UnifiedTensor(rows, device), hg.UnifiedTensor(rows)
    converted = as_tensor(table).to("cpu").float()

    def child():
        assert converted[ids].eq(0).all()
        other[ids] = 1
        with pytest.raises(RuntimeError):
            converted[ids]
        rows.share_memory_()
        assert as_tensor(table).to("cpu").float()[ids].eq(1).all()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
