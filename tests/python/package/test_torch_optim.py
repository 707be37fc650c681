"""`hostgather.torch.optim` beside `torch.optim`, and checkpoints of both kinds."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

ROWS, WIDTH = 30, 8
OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "maximize": True}),
    ("Adagrad", {"lr": 0.1}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.3, "initial_accumulator_value": 0.5, "eps": 1e-2}),
    ("SparseAdam", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
]


class Model(nn.Module):
    """Two tables and a dense layer. `home` is `hostgather.torch` or `torch.nn`."""

    def __init__(self, home, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.users = home.Embedding(ROWS, WIDTH, padding_idx=0, sparse=True, **options)
        self.items = home.EmbeddingBag(ROWS, WIDTH, sparse=True, **options)
        self.head = nn.Linear(WIDTH, 1, **options)

    def forward(self, batch):
        ids = torch.randint(ROWS, (6, 4), generator=torch.Generator().manual_seed(batch))
        return self.head(self.users(ids[:, 0]) * self.items(ids)).float().square().mean()


def set_up(home, name, seed=0, dtype=None, **options):
    model = Model(home, seed, dtype=dtype)
    model.head.requires_grad_(name != "SparseAdam")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, getattr(hgt.optim if home is hgt else torch.optim, name)(trained, **options)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def assert_same(model, other, **tolerance):
    assert_close(model.state_dict(), other.state_dict(), **tolerance)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name, options", OPTIMIZERS)
def test_it_gives_torchs_numbers_with_accumulation_and_a_scheduler(name, options):
    runs = [set_up(home, name, **options) for home in (hgt, nn)]
    for model, optimizer in runs:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(8):
            model(99).backward()
            (model if step % 2 else optimizer).zero_grad(set_to_none=step % 4 < 2)
            for part in range(step % 3):
                model(3 * step + part).backward()
            optimizer.step()
            scheduler.step()
    assert isinstance(runs[0][1], torch.optim.Optimizer)
    assert_same(runs[0][0], runs[1][0])
    assert not torch.equal(runs[0][0].items.weight, Model(nn).items.weight)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.3, "eps": 0.01, "maximize": True}])
def test_adam_is_torchs_on_the_rows_that_it_meets_and_leaves_the_rest(name, options):
    runs = []
    for home, optimizers in [(hgt, hgt.optim), (nn, torch.optim)]:
        torch.manual_seed(0)
        model = nn.Sequential(home.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 1))
        runs.append((model, getattr(optimizers, name)(model.parameters(), lr=0.1, **options)))
    first = runs[0][0][0].weight.detach().clone()
    for step in range(6):
        for model, optimizer in runs:
            optimizer.zero_grad()
            model(torch.tensor([2, 0, 1, 2])).sin().sum().backward()
            optimizer.step()
        if step == 2:
            states = [through_a_file(optimizer.state_dict()) for _, optimizer in runs]
            for (_, optimizer), state in zip(runs, reversed(states), strict=True):
                optimizer.load_state_dict(state)
    (ours, _), (theirs, _) = runs
    assert_close(ours[0].weight.data[:3], theirs[0].weight.data[:3])
    assert_close(ours[1].state_dict(), theirs[1].state_dict())
    assert torch.equal(ours[0].weight.data[3:], first[3:])


def test_rowwise_adagrad_gives_dense_parameters_plain_adagrad():
    runs = [set_up(hgt, "RowwiseAdagrad", lr=0.1), set_up(nn, "Adagrad", lr=0.1, eps=1e-8)]
    for run in runs:
        train(*run, [0])
    assert_same(runs[0][0].head, runs[1][0].head)


def test_rowwise_adagrad_follows_its_formula():
    module, ids = hgt.Embedding(ROWS, WIDTH), torch.tensor([3, 5, 3])
    optimizer = hgt.optim.RowwiseAdagrad(module.parameters(), lr=0.5, weight_decay=0.1)
    rows, sums, touched = module.table[:].clone(), torch.zeros(ROWS, 1), [3, 5]
    for _ in range(3):
        optimizer.zero_grad()
        module(ids).sin().sum().backward()
        gradient = (module.weight.grad.to_dense() + 0.1 * rows)[touched]
        sums[touched] += gradient.square().mean(1, keepdim=True)
        rows[touched] -= 0.5 * gradient / (sums[touched].sqrt() + 1e-8)
        optimizer.step()
    assert_close(module.table[:], rows)
    assert_close(optimizer.state[module.weight]["sum"], sums[:, 0])


@pytest.mark.parametrize("order, foreach", [(2, None), (1, True), (float("inf"), False)])
def test_clipping_by_norm_counts_the_tables(order, foreach):
    ours, theirs = Model(hgt), Model(nn)
    theirs.users.sparse = theirs.items.sparse = False
    norms = []
    for model, home in [(ours, hgt.optim), (theirs, torch.optim)]:
        model(0).backward(), model(1).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order, foreach=foreach))
        home.SGD(model.parameters(), lr=10).step()
    assert_close(*norms)
    assert_same(ours, theirs)
    with pytest.raises(RuntimeError, match="clamp.* is not supported"):
        nn.utils.clip_grad_value_(ours.parameters(), 0.01)


def test_autocast_and_a_scaler_give_torchs_numbers_and_skip_an_overflow():
    runs = [set_up(home, "Adagrad", lr=0.1) for home in (hgt, nn)]
    for model, optimizer in runs:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for batch in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch)
            if batch == 2:
                loss = loss + model.users(torch.tensor([1])).sum() * 1e38
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    assert_same(runs[0][0], runs[1][0])


@pytest.mark.parametrize(
    "kind, options, arguments, skips",
    [
        ("Embedding", {"padding_idx": 0}, (torch.tensor([1, 0]),), False),
        ("EmbeddingBag", {}, (torch.tensor([1, 2]), torch.tensor([0, 2])), False),
        (
            "EmbeddingBag",
            {"mode": "sum"},
            (torch.tensor([[1]]), None, torch.tensor([[3e38]])),
            True,
        ),
    ],
)
def test_a_scaler_judges_the_sums_that_reach_the_rows(kind, options, arguments, skips):
    """The length of a row of zeros, from padding or an empty bag, has a gradient of NaN."""
    module, scaler = getattr(hgt, kind)(ROWS, WIDTH, **options), torch.amp.GradScaler("cpu")
    before, rows = module.weight.detach().clone(), module(*arguments)
    scaler.scale(rows.sum() if skips else rows.square().sum(1).sqrt().sum()).backward()
    scaler.step(hgt.optim.SGD(module.parameters()))
    scaler.update()
    assert (scaler.get_scale() < 2**16) == torch.equal(module.weight, before) == skips
    assert module.weight.isfinite().all()


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_detection_sees_into_the_gradient():
    module = hgt.Embedding(ROWS, WIDTH)
    with torch.autograd.set_detect_anomaly(True):
        module(torch.tensor([1])).sum().backward()
        with pytest.raises(RuntimeError, match="returned nan"):
            module(torch.tensor(1)).backward(torch.full([WIDTH], torch.nan))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "SparseAdam", "RMSprop"])
def test_torchs_optimisers_name_ours_and_change_nothing(name):
    model = Model(hgt)
    with pytest.raises((TypeError, RuntimeError), match=r"hostgather\.torch\.optim"):
        train(model, getattr(torch.optim, name)(model.parameters()), [0])
    assert_same(model, Model(nn), rtol=0, atol=0)


def test_a_frozen_table_may_be_among_the_parameters_of_any_optimiser():
    model = Model(hgt).requires_grad_(False)
    model.head.requires_grad_()
    for optimizer in (torch.optim.AdamW, hgt.optim.Adagrad):
        train(model, optimizer(model.parameters()), [0])
    assert torch.equal(model.users.weight, Model(nn).users.weight)


def test_what_an_optimiser_lacks_is_refused_by_name():
    model = Model(hgt)
    with pytest.raises(ValueError, match="momentum"):
        hgt.optim.SGD(model.parameters(), momentum=0.9)
    with pytest.raises(ValueError, match="amsgrad"):
        hgt.optim.Adam(model.parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="learning rate"):
        hgt.optim.SparseAdam(model.users.parameters(), lr=-1)
    groups = [
        {"params": model.users.parameters()},
        {"params": model.head.parameters(), "momentum": 0.9},
    ]
    optimizer = hgt.optim.SGD(groups)
    train(model, optimizer, [0])
    assert "momentum_buffer" in optimizer.state[model.head.bias]


def test_state_dict_is_the_tables_memory_and_loads_in_place(tmp_path):
    model, other = Model(hgt), Model(nn, seed=1)
    state = model.state_dict()
    assert list(state) == list(other.state_dict()) and type(state["users.weight"]) is torch.Tensor
    save_file(other.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(state["users.weight"], other.users.weight) and model(0) == other(0)
    save_file(model.state_dict(), tmp_path / "ours.safetensors")
    assert_close(load_file(tmp_path / "ours.safetensors"), other.state_dict())
    for changes, words in [
        ({"users.weight": torch.zeros(1, WIDTH)}, "size mismatch for users.weight"),
        ({"users.bias": torch.zeros(1)}, "Unexpected.*users.bias"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            model.load_state_dict(state | changes)
    assert model.load_state_dict({}, strict=False).missing_keys == list(state)


@pytest.mark.parametrize("name, options", OPTIMIZERS)
@pytest.mark.parametrize("first, second", [(hgt, nn), (nn, hgt)])
def test_checkpoints_pass_between_ours_and_torchs(name, options, first, second):
    run, resumed = set_up(first, name, **options), set_up(second, name, seed=1)
    train(*run, range(3))
    for source, target in zip(run, resumed, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    train(*run, range(3, 6)), train(*resumed, range(3, 6))
    assert_same(run[0], resumed[0])


@pytest.mark.parametrize("name", hgt.optim.__all__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["torch.save", "store", "deepcopy"])
def test_training_resumes_bit_for_bit(name, dtype, way, tmp_path):
    run, resumed = (set_up(hgt, name, seed, dtype, lr=0.05) for seed in (0, 1))
    train(*run, range(3)), train(*resumed, [50])
    state = [part.state_dict() for part in run]
    if way == "deepcopy":
        resumed = copy.deepcopy(run)
    elif way == "store":
        hgt.save(state, hg.FeatureStore.create(tmp_path / "store"))
        state = hgt.load(hg.FeatureStore.open(tmp_path / "store"))
    if way != "deepcopy":
        state = through_a_file(state) if way == "torch.save" else state
        for part, saved in zip(resumed, state, strict=True):
            part.load_state_dict(saved)
    train(*run, range(3, 6)), train(*resumed, range(3, 6))
    assert_same(run[0], resumed[0], rtol=0, atol=0)


def test_another_optimisers_state_is_refused_and_changes_nothing():
    (model, adagrad), (_, adam) = set_up(hgt, "RowwiseAdagrad"), set_up(hgt, "SparseAdam")
    train(model, adagrad, [0])
    before = copy.deepcopy(adagrad.state_dict())
    with pytest.raises(ValueError, match="needs the state 'sum'"):
        adagrad.load_state_dict(adam.state_dict())
    assert_close(adagrad.state_dict()["state"], before["state"])
    assert adagrad.state_dict()["param_groups"] == before["param_groups"]
