"""An embedding's weight beside torch's: other memory, hooks, the meta device and forks."""

import copy
import gc
import multiprocessing
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([1, 2, 2, 5])
HOMES = [(hgt, hgt.optim), (nn, torch.optim)]


def embedding(home=hgt):
    module = home.Embedding(*X.shape)
    module.load_state_dict({"weight": X})
    return module


def step(module, optimizer):
    optimizer.zero_grad()
    module(IDS).sin().sum().backward()
    optimizer.step()


def test_swapping_data_keeps_both_tables_and_training_follows_it():
    seen = []
    for home, optim in HOMES:
        module, other = embedding(home), -X
        weight, optimizer = module.weight, optim.Adagrad(module.parameters(), lr=0.5)
        step(module, optimizer)
        trained, view = weight.data, module.state_dict()["weight"]
        weight.data = other
        step(module, optimizer)
        seen.append([other.clone(), trained.clone(), view.clone(), module(IDS)])
        weight.data = trained
        step(module, optimizer)
        seen[-1] += [other, view, module(IDS), optimizer.state[weight]["sum"]]
    assert_close(*seen)


def test_data_of_another_shape_resizes_the_table_and_needs_new_state():
    module = embedding()
    optimizer = hgt.optim.Adagrad(module.parameters())
    module.weight.data = torch.cat([X, X]).double()
    assert torch.equal(module(IDS + 6), X[IDS].double())
    with pytest.raises(ValueError, match="make a new optimiser"):
        step(module, optimizer)


def test_a_weight_is_not_parted_from_its_file(tmp_path):
    table = hg.zeros(X.shape, path=tmp_path / "x.npy")
    module = hgt.Embedding.from_pretrained(table, freeze=False)
    with pytest.raises(RuntimeError, match=r"copy_\(rows\)"):
        module.weight.data = X
    module.weight.data *= 2
    assert module.table is table


def test_a_converted_weight_gives_copies_and_refuses_a_write_to_one():
    module = embedding().half()
    module.weight.detach().float().zero_()
    assert module.weight.detach().float().dtype == torch.float32
    with pytest.raises(RuntimeError, match="would not reach the table"):
        nn.init.zeros_(module.weight[0])
    with pytest.raises(RuntimeError, match="state_dict"):
        save({"weight": module.weight.data})
    assert torch.equal(module.table[:], X)
    assert torch.equal(load(save({"weight": module.float().weight.data}))["weight"], X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "key",
    [(IDS, slice(2)), (IDS[:, None], IDS[:2]), (None, slice(1, 3)), (-1, 2), X[:, 0] > 0, [0, -1]],
)
def test_a_key_that_starts_with_rows_has_torchs_gradient(key, dtype):
    modules = [embedding(home).to(dtype) for home, _ in HOMES]
    for module in modules:
        module.weight[key].sin().sum().backward()
    assert_close(modules[0].weight.grad.to_dense(), modules[1].weight.grad)


@pytest.fixture(params=["eager", "compiled"])
def loss_of(request):
    def prepare(module):
        def loss(z):
            return (module(IDS) * z).sum() + module(IDS[:1]).sin().sum()

        torch._dynamo.reset()
        is_compiled = request.param == "compiled"
        return torch.compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss

    return prepare


def test_autograd_gives_the_weight_a_gradient_only_when_asked(loss_of):
    seen = []
    for home, _ in HOMES:
        module, z = embedding(home), torch.ones(4, requires_grad=True)
        loss, weight = loss_of(module), module.weight
        torch.autograd.grad(loss(z), z)
        loss(z).backward(inputs=[z])
        (gradient,) = torch.autograd.grad(loss(z), weight)
        assert weight.grad is None
        loss(z).backward(inputs=[weight])
        seen.append([gradient.to_dense(), weight.grad.to_dense(), z.grad])
    assert_close(*seen)


@pytest.mark.filterwarnings("error::UserWarning")
def test_hooks_see_the_whole_gradient_once(loss_of):
    seen = []
    for home, _ in HOMES:
        module, calls = embedding(home), []
        module.weight.register_hook(lambda g, calls=calls: calls.append(g.to_dense()) or g * 2)
        module.weight.register_post_accumulate_grad_hook(
            lambda weight, calls=calls: calls.append(weight.grad.to_dense())
        )
        (loss_of(module)(torch.ones(4)) + module(IDS).sum()).backward()
        seen.append(calls)
    assert_close(*seen)


def test_an_optimiser_can_step_within_the_backward_pass(loss_of):
    modules = [embedding(home) for home, _ in HOMES]
    for module, (_, optim) in zip(modules, HOMES, strict=True):
        _apply_optimizer_in_backward(optim.Adagrad, module.parameters(), {"lr": 0.5})
        loss = loss_of(module)
        for _ in range(2):
            loss(torch.ones(4)).backward()
        assert module.weight.grad is None
    assert_close(*(module.state_dict() for module in modules))


def test_a_compiled_module_follows_changes_to_its_weight_and_frees_its_table():
    torch._dynamo.reset()
    module = copy.deepcopy(embedding().requires_grad_(False))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert not compiled(IDS).requires_grad
    module.requires_grad_().double()
    module.weight.data = torch.cat([X, -X])
    compiled(IDS + 6).sum().backward()
    assert module.weight.grad.to_dense()[:, 0].tolist() == (IDS + 6).bincount().tolist()
    table = weakref.ref(module.table)
    del module, compiled
    torch._dynamo.reset()
    gc.collect()
    assert table() is None


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_code_may_slice_the_weight_and_read_it_whole(dtype):
    def loss(module):
        weight = module.weight
        return ((module(IDS) + weight[:4]) @ weight.detach().to(dtype, copy=True).T).sin().sum()

    torch._dynamo.reset()
    ours, theirs = (embedding(home).to(dtype) for home, _ in HOMES)
    torch.compile(loss, backend="aot_eager")(ours).backward()
    loss(theirs).backward()
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_on_meta_gets_its_table_later(assign):
    with torch.device("meta"):
        model = nn.Sequential(hgt.EmbeddingBag(2**40, 4), hgt.Embedding(*X.shape)).double()
    assert model[1](IDS.to("meta")).shape == (4, 4) and model[0].weight.is_meta
    module = model[1] if assign else model[1].to_empty(device="cpu")
    module.load_state_dict({"weight": X.double()}, assign=assign)
    step(module, hgt.optim.SGD(module.parameters(), lr=1))
    assert_close(module.table[5], (X[5] - X[5].cos()).double())
    assert module.to("meta").weight.is_meta


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_changes_the_parents_rows_only_after_share_memory():
    module = embedding()
    optimizer = hgt.optim.Adagrad(module.parameters(), lr=1)

    def unshared():
        for write in (
            lambda: step(module, optimizer),
            lambda: module.load_state_dict({"weight": -X}),
            lambda: module.state_dict()["weight"].zero_(),
            lambda: module.weight.data[0].zero_(),
            lambda: module.weight.data[:, 0].zero_(),
            module.reset_parameters,
        ):
            with pytest.raises(RuntimeError, match="share_memory"):
                write()
        own = copy.deepcopy(module)
        step(own, hgt.optim.SGD(own.parameters()))

    in_a_fork(unshared)
    assert torch.equal(module.table[:], X)
    module.share_memory()
    in_a_fork(lambda: step(module, optimizer))
    assert_close(F.embedding(IDS, module.weight), X[IDS] - X[IDS].cos().sign())
    assert not optimizer.state[module.weight]["sum"].any()


def test_load_state_dict_hooks_see_the_weight_and_its_key():
    def rename(module, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}old") + module.weight.detach()

    model = nn.Sequential(embedding())
    model[0].register_load_state_dict_pre_hook(rename)
    model.load_state_dict({"0.old": X})
    assert torch.equal(model[0].table[:], 2 * X)
