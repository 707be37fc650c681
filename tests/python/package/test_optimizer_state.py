"""What is done to `optimizer.state` takes effect, as in torch, and a table's stays on the host."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def set_up(home, name, rows=None, **options):
    module = home.Embedding.from_pretrained(X.clone() if rows is None else rows, freeze=False)
    optim = hgt.optim if home is hgt else torch.optim
    return module, getattr(optim, name)(module.parameters(), lr=0.1, **options)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(3)).sin().sum().backward()
    optimizer.step()


def swap_and_back(module, optimizer):
    state = optimizer.state[module.weight]
    old, new = state["exp_avg"], torch.ones(3, 4)
    state["exp_avg"] = new
    step(module, optimizer)
    state["exp_avg"] = old
    return new


def load_and_back(module, optimizer):
    saved, other = optimizer.state_dict(), copy.deepcopy(optimizer.state_dict())
    other["state"][0]["exp_avg"].fill_(5)
    optimizer.load_state_dict(other)
    step(module, optimizer)
    optimizer.load_state_dict(saved)


def in_each(change):
    def apply(module, optimizer):
        state = optimizer.state[module.weight]
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = change(state[name])

    return apply


@pytest.mark.parametrize(
    "change",
    [
        swap_and_back,
        load_and_back,
        in_each(torch.clone),
        in_each(lambda state: state.mul_(2)),
        in_each(lambda state: state.share_memory_()),
        in_each(lambda state: setattr(state, "data", state * 3) or state),
        in_each(lambda state: state.T.contiguous().T),
        lambda module, optimizer: optimizer.state.clear(),
        lambda module, optimizer: optimizer.state[module.weight].clear(),
        lambda module, optimizer: optimizer.state[module.weight]["step"].zero_(),
        lambda module, optimizer: optimizer.state[module.weight]["step"].share_memory_().add_(5),
        lambda module, optimizer: optimizer.state[module.weight].update(step=torch.tensor(9.0)),
        lambda module, optimizer: optimizer.state[module.weight].update(step=torch.tensor(9)),
        lambda module, optimizer: optimizer.__setstate__({"state": copy.copy(optimizer.state)}),
    ],
)
def test_a_change_to_the_state_has_torchs_effect(change):
    seen = []
    for home in (hgt, nn):
        module, optimizer = set_up(home, "Adam")
        step(module, optimizer)
        kept = change(module, optimizer)
        step(module, optimizer), step(module, optimizer)
        seen.append([module.state_dict(), optimizer.state_dict()["state"], kept])
    assert_close(*seen, check_dtype=False)


def test_state_that_does_not_fit_is_refused_before_any_row_changes():
    module, optimizer = set_up(hgt, "Adagrad")
    optimizer.state[module.weight]["sum"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"'sum' of shape \(3, 4\)"):
        step(module, optimizer)
    assert torch.equal(module.table[:], X)


def test_state_stays_on_the_host_when_it_is_told_to_move():
    module, optimizer = set_up(hgt, "Adagrad")
    for sums in (optimizer.state[module.weight]["sum"], optimizer.state_dict()["state"][0]["sum"]):
        assert sums.to("cuda", non_blocking=True) is sums.cuda() is sums
        assert sums.to("meta", copy=True).is_meta and sums.to(torch.float64).dtype == torch.float64


def test_state_in_files_is_loaded_and_cleared_there_and_never_replaced(tmp_path):
    def in_a_file():
        return set_up(hgt, "Adagrad", table, initial_accumulator_value=2.0)

    table = hg.zeros((3, 4), path=tmp_path / "x.npy")
    (module, optimizer), other = in_a_file(), set_up(nn, "Adagrad")
    step(*other), step(*other)
    optimizer.load_state_dict(other[1].state_dict())
    del optimizer
    module, optimizer = in_a_file()
    expected = other[1].state_dict()["state"][0]["sum"].clamp(min=2)
    assert_close(optimizer.state[module.weight]["sum"], expected)
    assert optimizer.state[module.weight]["step"] == 2
    optimizer.state[module.weight]["sum"] = torch.ones(3, 4)
    with pytest.raises(ValueError, match="kept in files"):
        step(module, optimizer)
    optimizer.state.clear()
    step(module, optimizer)
    assert (hg.open(tmp_path / "x.npy.adagrad.sum.npy")[:] == 3).all()


def test_a_checkpoint_from_when_the_table_was_frozen_starts_its_sums_as_torchs_do():
    modules = []
    for home, optim in [(hgt, hgt.optim), (nn, torch.optim)]:
        frozen = home.Embedding.from_pretrained(X.clone())
        saved = optim.Adagrad(frozen.parameters(), initial_accumulator_value=3.0).state_dict()
        module, optimizer = set_up(home, "Adagrad")
        optimizer.load_state_dict(saved)
        step(module, optimizer)
        modules.append(module.state_dict())
    assert_close(*modules)


def test_hooks_see_a_tables_state_and_run_once():
    def double(optimizer, saved):
        saved["state"] = {0: saved["state"][0] | {"sum": saved["state"][0]["sum"] * 2}}

    model, seen = nn.Sequential(hgt.Embedding(3, 4), nn.Linear(4, 1)), []
    optimizer = hgt.optim.Adagrad(model.parameters())
    with register_optimizer_step_post_hook(lambda *_: seen.append("step")):
        step(model, optimizer)
    sums = optimizer.state[model[0].weight]["sum"].clone()
    optimizer.register_load_state_dict_pre_hook(double)
    optimizer.register_load_state_dict_post_hook(
        lambda _: seen.append(torch.equal(optimizer.state[model[0].weight]["sum"], 2 * sums))
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step", True]


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW"])
def test_torchs_distributed_checkpoint_resumes_a_fresh_optimiser(name, tmp_path):
    def new_run():
        frozen = hgt.Embedding.from_pretrained(hg.UnifiedTensor(X).quantize())
        model = nn.Sequential(hgt.Embedding(3, 4), nn.Linear(4, 1))
        model[1].frozen = frozen
        return model, getattr(hgt.optim, name)(model.parameters(), lr=0.1)

    run, resumed = new_run(), new_run()
    step(*run), step(*run)
    dcp = torch.distributed.checkpoint
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    step(*run), step(*resumed)
    assert_close(run[0].state_dict(), resumed[0].state_dict(), rtol=0, atol=0)


def test_tables_of_one_group_keep_their_own_counts():
    found = []
    for home, optim in (hgt, hgt.optim), (nn, torch.optim):
        tables = nn.ModuleList(
            home.Embedding.from_pretrained(X.clone(), freeze=False) for _ in range(2)
        )
        optimizer = optim.Adagrad(tables.parameters(), lr=0.1, lr_decay=0.5)
        for used in tables[:1], tables[:1], tables:
            step(lambda ids, used=used: sum(table(ids) for table in used), optimizer)
        assert [optimizer.state[table.weight]["step"] for table in tables] == [3, 1]
        found.append(tables.state_dict())
    assert_close(*found)


def test_a_step_notices_other_parameters_rows_and_counts_since_the_last():
    found = []
    for home, optim in (hgt, hgt.optim), (nn, torch.optim):
        tables = nn.ModuleList(
            home.Embedding.from_pretrained(X + index, freeze=False) for index in range(3)
        )
        optimizer = optim.Adagrad(tables.parameters(), lr=0.1, lr_decay=0.5)
        (group,), states = optimizer.param_groups, optimizer.state
        first, second, _ = tables.parameters()

        def step_all(tables=tables, optimizer=optimizer):
            step(lambda ids: sum(table(ids) for table in tables), optimizer)

        step_all()
        group["params"].reverse()
        step_all()
        first.data = 2 * X
        step_all()
        states[first]["step"].data = torch.tensor(20.0)
        step_all()
        states[first], states[second] = states[second], states[first]
        step_all()
        del group["params"][0]
        step_all()
        counts = [int(states[weight]["step"]) for weight in tables.parameters()]
        assert counts == [6, 23, 5]
        found.append(tables.state_dict())
    assert_close(*found)


def test_tables_that_take_turns_are_readied_once_each(monkeypatch):
    tables, made = nn.ModuleList(hgt.Embedding(3, 4) for _ in range(2)), []
    ready = hgt._base_optimizer.ReadyTables
    monkeypatch.setattr(
        hgt._base_optimizer, "ReadyTables", lambda *given: made.append(1) or ready(*given)
    )
    optimizer = hgt.optim.Adam(tables.parameters())
    for turn in range(7):
        step(tables[turn % 2], optimizer)
    assert [optimizer.state[table.weight]["step"] for table in tables] == [4, 3]
    assert len(made) == 2


def test_a_profile_names_zero_grad():
    module, optimizer = set_up(hgt, "SGD")
    step(module, optimizer)
    with torch.autograd.profiler.profile() as profile:
        optimizer.zero_grad()
    assert "Optimizer.zero_grad#SGD.zero_grad" in [event.name for event in profile.function_events]
    assert module.weight.grad is None
