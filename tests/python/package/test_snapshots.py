"""What torch gives as a copy stays as it is, and a write to what is only a copy is never lost."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

IDS = torch.arange(3)


def step(module, optimizer):
    optimizer.zero_grad()
    module(IDS).sin().sum().backward()
    optimizer.step()


def views_of(module, optimizer):
    weight, sums = module.weight, optimizer.state[module.weight]["sum"]
    saved = module.state_dict()["weight"]
    of_weight = [weight.data[:2], weight.detach().T[1], weight.data.view(-1), saved, saved[1:].data]
    return of_weight, [sums, sums[:2], sums.detach(), optimizer.state_dict()["state"][0]["sum"]]


def changes(tensors, views):
    """Whether each of `tensors` shows a write to all `views`."""
    before = [torch.as_tensor(tensor).clone() for tensor in tensors]
    for view in views:
        view.add_(1)
    return [not torch.equal(torch.as_tensor(a), b) for a, b in zip(tensors, before, strict=True)]


@pytest.fixture
def on_gpu(cuda, monkeypatch):
    # The simulator is no driver for torch, which may still label a tensor that has no memory.
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    module = hgt.Embedding.from_pretrained(hg.zeros((3, 4), "float32"), freeze=False)
    optimizer = hgt.optim.Adagrad(module.parameters())
    module.weight.move(torch.device("cuda:0"), torch.float32)
    return module, optimizer


@pytest.mark.parametrize(
    "to_host",
    [
        lambda x: x.cpu(),
        lambda x: x.detach().to("cpu"),
        lambda x: x.to(device="cpu", dtype=torch.float32),
        lambda x: x.numpy(force=True),
        lambda x: x.contiguous().float().cpu().numpy(),
    ],
)
def test_what_comes_to_the_host_is_a_copy_only_if_the_model_is_on_a_gpu(on_gpu, to_host):
    module, _ = on_gpu
    views = [view for some in views_of(*on_gpu) for view in some]
    assert not any(changes([to_host(view) for view in views], views))
    assert all(changes([view.float() for view in views], views))
    module.weight.move(torch.device("cpu"), torch.float32)
    views = [view for some in views_of(*on_gpu) for view in some if view.is_contiguous()]
    assert all(changes([to_host(view) for view in views], views))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_weight_of_a_model_on_a_gpu_is_still_changed_and_saved_in_place(on_gpu, tmp_path):
    from safetensors.torch import load_file, save_file

    module, optimizer = on_gpu
    assert torch.nn.init.ones_(module.weight) is module.weight
    module.weight.data[1:].mul_(2)
    module.weight.data[:, 0] = module.weight.data[:, 1] + 1
    expected = torch.tensor([[2.0, 1, 1, 1], [3, 2, 2, 2], [3, 2, 2, 2]])
    save_file(module.state_dict(), tmp_path / "x")
    state = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
    hgt.save(state, store := hg.FeatureStore.create(tmp_path / "store"))
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    module.weight.data.zero_()
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    for rows in (module.table, load_file(tmp_path / "x")["weight"], store["module/weight"]):
        assert torch.equal(rows[IDS], expected)


def test_lightning_leaves_the_state_where_it_is_after_a_fit(on_gpu):
    from lightning.fabric.utilities.optimizer import _optimizers_to_device

    module, optimizer = on_gpu
    sums = optimizer.state[module.weight]["sum"]
    _optimizers_to_device([optimizer], torch.device("cpu"))
    assert optimizer.state[module.weight]["sum"] is sums


def test_a_conversion_back_to_the_tables_type_is_a_copy():
    module = hgt.Embedding(3, 4).bfloat16()
    views, _ = views_of(module, hgt.optim.Adagrad(module.parameters()))
    assert not any(changes([view.float() for view in views], views))
    assert all(changes([view.cpu() for view in views], views))
    assert {type(pickle.loads(pickle.dumps(view))) for view in views} == {torch.Tensor}


def test_a_slice_that_had_to_be_copied_shows_later_writes_as_a_view_would():
    module = hgt.Embedding(3, 4).double()
    optimizer, x = hgt.optim.SGD(module.parameters(), lr=1), hgt.as_tensor(module.table)
    slices = [module.weight[1:], module.weight[:].detach()[1:], x.view(3, 2, 2)[1:].flatten(1)]
    converted, before = x.double()[1:], module.table[IDS][1:]
    step(module, optimizer)
    for rows in slices:
        assert torch.equal(rows.float(), module.table[1:]) and not torch.equal(rows.float(), before)
    assert torch.equal(converted.float(), before)


def growing(steps):
    module = hgt.DynamicEmbedding(4)
    optimizer = hgt.optim.Adagrad(module.parameters(), lr=0.1)
    for _ in range(steps):
        step(module, optimizer)
    return module, optimizer


@pytest.mark.parametrize(
    "average",
    [
        lambda old, new: old.copy_(0.9 * old + 0.1 * new),
        lambda old, new: old.data.mul_(0.9).add_(new.data, alpha=0.1),
        lambda old, new: torch._foreach_lerp_([old], [new], 0.1),
        lambda old, new: torch.lerp(old, new, 0.1, out=old),
        lambda old, new: old.__setitem__(0, new[0]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_averaging_into_a_growing_tables_state_dict_is_refused(average, mode):
    module, optimizer = growing(1)
    with mode():
        for saved in (module.state_dict()["rows"], optimizer.state_dict()["state"][0]["sum"]):
            with pytest.raises(RuntimeError, match="would not reach the table"):
                average(saved, torch.ones(3, 4))
    edited = {name: value.clone() for name, value in module.state_dict().items()}
    average(edited["rows"], torch.ones(3, 4))
    module.load_state_dict(edited)
    assert torch.equal(module.eval()(IDS), edited["rows"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("then_loads", [True, False])
def test_a_growing_table_is_loaded_in_place_by_distributed_checkpoint(tmp_path, then_loads):
    def state_of(module, optimizer):
        return {"module": module.state_dict(), "optimizer": optimizer.state_dict()}

    trained, (module, optimizer) = growing(3), growing(1)
    dcp.save(state_of(*trained), checkpoint_id=tmp_path / "first")
    dcp.load(state := state_of(module, optimizer), checkpoint_id=tmp_path / "first")
    if then_loads:
        module.load_state_dict(state["module"])
        optimizer.load_state_dict(state["optimizer"])
    for _ in range(2):
        step(*trained)
        step(module, optimizer)
        assert_close(*(copy.deepcopy(each.state_dict()) for each in (module, trained[0])))
        # To save the same tensors again must not bring their rows back.
        dcp.save(state, checkpoint_id=tmp_path / "second")


def test_a_growing_tables_state_dict_can_be_saved_in_every_way(tmp_path):
    from safetensors.torch import load_file, save_file

    saved = growing(1)[0].state_dict()
    save_file(saved, tmp_path / "x.safetensors")
    torch.save(saved, tmp_path / "x.pt")
    hgt.save(saved, store := hg.FeatureStore.create(tmp_path / "store"))
    for loaded in (load_file(tmp_path / "x.safetensors"), torch.load(tmp_path / "x.pt")):
        assert torch.equal(loaded["rows"], store["rows"][IDS])
