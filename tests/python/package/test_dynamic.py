"""The tables that grow, against a dict and plain torch."""

import copy
import io
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hostgather as hg
import hostgather.torch as hgt

DIM = 3
OPTIMIZERS = {
    "SGD": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "initial_accumulator_value": 0.5, "lr_decay": 0.01},
    "RowwiseAdagrad": {"lr": 0.1},
    "SparseAdam": {"lr": 0.1},
}


def first_row(id):
    return hgt.DynamicEmbedding(DIM, seed=5)([id]).detach()[0]


class Model:
    """A dict of ids over a plain table, in which no row is ever used twice. Row 0 stays zero."""

    def __init__(self, optimizer, max_rows, evict, admit_after):
        self.max_rows, self.evict, self.admit_after = max_rows, evict, admit_after
        self.rows, self.ranks, self.seen, self.pending = {}, {}, {}, set()
        self.table, self.used, self.clock = nn.Parameter(torch.zeros(3000, DIM)), 1, 0
        self.sums = torch.zeros(3000, 1)
        kind = getattr(torch.optim, optimizer, None)
        self.optimizer = kind and kind([self.table], **OPTIMIZERS[optimizer])

    def admit(self, ids):
        for id in ids:
            if id not in self.rows:
                self.seen[id] = self.seen.get(id, 0) + 1
        for id in dict.fromkeys(ids):
            if self.seen.get(id, 0) >= self.admit_after:
                del self.seen[id]
                self.rows[id], self.ranks[id], self.used = self.used, (0, 0), self.used + 1
                self.table.data[self.rows[id]] = first_row(id)
        for id in filter(self.rows.__contains__, ids):
            self.clock += 1
            self.ranks[id] = self.ranks[id][0] + (self.evict == "lfu"), self.clock
            self.pending.add(self.rows[id])
        free = [id for id in self.rows if self.rows[id] not in self.pending]
        excess = max(0, len(self.rows) - (self.max_rows or len(self.rows)))
        self.remove(sorted(free, key=self.ranks.get)[:excess])

    def remove(self, ids):
        for id in ids:
            self.rows.pop(id, None)
            self.seen.pop(id, None)

    def read(self, ids):
        rows = torch.tensor([self.rows.get(id, 0) for id in ids], dtype=torch.int64)
        return F.embedding(rows, self.table, padding_idx=0, sparse=True)

    def step(self):
        if self.optimizer:
            self.optimizer.step()
        elif self.table.grad is not None:
            gradient = self.table.grad.to_dense()
            self.sums += gradient.square().mean(1, keepdim=True)
            self.table.data -= 0.1 * gradient / (self.sums.sqrt() + 1e-8)
        self.table.grad = None
        self.pending.clear()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed):
    rng, optimizer_name = random.Random(seed), list(OPTIMIZERS)[seed % 4]
    torch.manual_seed(seed)
    evict, mode = rng.choice([None, "lru", "lfu"]), [None, "sum", "mean", "max"][seed // 4]
    options = {"max_rows": evict and 30, "evict": evict, "admit_after": rng.choice([1, 2, 3])}
    is_text = seed % 3 == 0
    universe = [f"{n}é" if is_text else rng.getrandbits(64) - 2**63 for n in range(70)]

    def make():
        kind, more = (
            (hgt.DynamicEmbeddingBag, {"mode": mode}) if mode else (hgt.DynamicEmbedding, {})
        )
        module = kind(DIM, seed=5, **options, **more)
        arguments = OPTIMIZERS[optimizer_name]
        return module, getattr(hgt.optim, optimizer_name)(module.parameters(), **arguments)

    def results(ids):
        given = ids if is_text else torch.tensor(ids)
        if mode is None:
            return ours(given), model.read(ids)
        offsets = torch.tensor(sorted([0, *rng.choices(range(len(ids) + 1), k=2)]))
        weights = torch.rand(len(ids)) if mode == "sum" else None
        pooling = {"mode": mode, "per_sample_weights": weights}
        theirs = F.embedding_bag(torch.arange(len(ids)), model.read(ids), offsets, **pooling)
        return ours(given, offsets, weights), theirs

    (ours, optimizer), model = make(), Model(optimizer_name, **options)
    served, lookups = hgt.DynamicEmbedding(DIM).eval(), 0
    for _ in range(150):
        ids = [universe[int(70 * rng.random() ** 2)] for _ in range(rng.randint(1, 8))]
        action = (
            "step" if lookups == 3 else rng.choice(["train"] * 5 + ["step"] * 2 + ["other"] * 3)
        )
        if action == "train":
            model.admit(ids)
            got, due = results(ids)
            assert_close(got, due)
            gradient, lookups = torch.randn_like(due), lookups + 1
            got.backward(gradient), due.backward(gradient)
        elif action == "step":
            optimizer.step(), optimizer.zero_grad(), model.step()
            lookups = 0
        elif rng.random() < 0.3:
            assert ours.remove(ids[:2]) == len(model.rows.keys() & ids[:2])
            model.remove(ids[:2])
        elif rng.random() < 0.5:
            served.apply_changes(through_a_file(ours.take_changes()))
            assert len(served) == len(ours)
            assert_close(served(universe), model.read(universe))
        elif lookups == 0:
            saved = through_a_file([ours.state_dict(), optimizer.state_dict()])
            ours, optimizer = make()
            for each, state in rng.sample(list(zip((ours, optimizer), saved, strict=True)), 2):
                each.load_state_dict(state)
        else:
            ours.eval()
            with torch.no_grad():
                assert_close(*results(ids))
            ours.train()
        assert list(ours.ids()) == sorted(model.rows)


def train(module, optimizer, steps):
    for step in steps:
        ids = (torch.rand(64, generator=torch.Generator().manual_seed(step)) ** 3 * 900).long()
        loss = (module(ids) - 1).square().sum()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()


def by_state_dicts(make, module, optimizer, folder):
    store, fresh = hg.FeatureStore.create(folder / "checkpoint"), make()
    hgt.save([module.state_dict(), optimizer.state_dict()], store)
    assert store["0/rows"].shape == (len(module), 5)
    assert any(name.startswith("1/state/0/") for name in store)
    for each, state in zip(fresh, hgt.load(store), strict=True):
        each.load_state_dict(state)
    return fresh


@pytest.mark.parametrize(
    "resume",
    [
        by_state_dicts,
        lambda _, module, optimizer, __: copy.deepcopy((module, optimizer)),
        lambda _, module, optimizer, __: pickle.loads(pickle.dumps((optimizer, module)))[::-1],
    ],
)
@pytest.mark.parametrize("kind", ["AdamW", "Adam", "RowwiseAdagrad"])
def test_training_resumes_bit_for_bit(kind, resume, tmp_path):
    def make():
        module = hgt.DynamicEmbedding(5, 150, "lfu", admit_after=2, max_waiting=40)
        return module, getattr(hgt.optim, kind)(module.parameters(), lr=0.1)

    original = make()
    train(*original, range(30))
    resumed = resume(make, *original, tmp_path)
    for pair in original, resumed:
        train(*pair, range(30, 60))
    assert_close(resumed[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)
    assert_close(*(pair[1].state_dict()["state"] for pair in (resumed, original)), rtol=0, atol=0)


def test_ids_of_every_form_name_the_same_rows():
    module, ids = hgt.DynamicEmbedding(DIM), [[3, 200], [7, 3]]
    due = module(torch.tensor(ids))
    forms = (
        ids,
        np.array(ids, np.uint8),
        torch.tensor(ids).int(),
        torch.tensor(ids).T.contiguous().T,
    )
    for form in (*forms, pd.DataFrame(ids)):
        assert torch.equal(module(form), due)
    assert torch.equal(module(torch.tensor(7)), due[1, 0]) and torch.equal(module(7), due[1, 0])
    assert module([]).shape == (0, DIM) and len(module) == 3
    for wrong in ["7"], torch.tensor([7.0]), torch.tensor([True]):
        with pytest.raises(TypeError):
            module(wrong)

    bags = hgt.DynamicEmbeddingBag(DIM, mode="sum")
    assert_close(bags(ids), due.sum(1))
    assert_close(bags(torch.tensor(ids), None, torch.full((2, 2), 2.0)), 2 * due.sum(1))
    words = hgt.DynamicEmbeddingBag(DIM, include_last_offset=True)
    assert_close(words([["a", "b"], ["", "a"]]), words(pd.Series(["a", "b", "", "a"]), [0, 2, 4]))
    assert words.ids() == ["", "a", "b"]


def test_weights_of_bags_get_their_gradient():
    module, weights = (
        hgt.DynamicEmbeddingBag(DIM, mode="sum", seed=5),
        torch.ones(2, requires_grad=True),
    )
    module([4, 9], [0], weights).sum().backward()
    assert_close(weights.grad, torch.stack([first_row(4).sum(), first_row(9).sum()]))


def test_a_row_is_held_from_its_lookup_to_its_step_and_no_longer():
    module = hgt.DynamicEmbedding(1, max_rows=2, evict="lru", init=0)
    optimizer = hgt.optim.SGD(module.parameters(), lr=1)
    scaler, kept = torch.amp.GradScaler("cpu"), module([1]).sum() + module([2]).sum()
    scaler.scale(kept).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(ValueError, match="await their step"):
        module([3])
    optimizer.zero_grad()
    module([3, 4]).sum().backward()
    optimizer.step()
    # The gradient is still there, and a second step must not give it to the new ids.
    rows = module([5, 6])
    optimizer.step()
    assert module.ids().tolist() == [5, 6] and not rows.any() and not module([5, 6]).any()


def test_only_training_adds_and_counts():
    module = hgt.DynamicEmbedding(DIM, admit_after=2)
    assert (
        not module.eval()([1, 1]).any() and not module.train().requires_grad_(False)([1, 1]).any()
    )
    module.requires_grad_()
    checkpoint(
        lambda ids: module(ids).sin(), torch.tensor([1]), use_reentrant=False
    ).sum().backward()
    assert len(module) == 0 and module
    with torch.no_grad():
        assert module([1]).all()


def test_a_whole_model_compiles_moves_and_trains():
    with torch.device("meta"):
        table = hgt.DynamicEmbedding(DIM, init=(-0.1, 0.1))
    model = nn.Sequential(table.to_empty(device="cpu"), nn.Linear(DIM, 1)).double()
    optimizer, ids = hgt.optim.AdamW(model.parameters(), lr=0.05), torch.tensor([10**15, -4])
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (compiled(ids)[:, 0] - torch.tensor([1, -1])).square().sum()).backward()
        optimizer.step()
    assert loss < 0.01 and loss.dtype == torch.float64 and len(table) == 2
    with pytest.raises(TypeError, match="cannot train"):
        torch.optim.SGD(model.parameters()).step()


def test_changes_are_as_large_as_what_changed():
    module = hgt.DynamicEmbedding(DIM)
    optimizer = hgt.optim.SGD(module.parameters())
    module(torch.arange(1000))
    assert len(module.take_changes()["rows"]) == 1000
    module([5, 2000]).sum().backward()
    optimizer.step()
    module.remove([9, 10]), module([10])
    changes = module.take_changes()
    assert (changes["ids"].tolist(), changes["removed"].tolist()) == ([5, 10, 2000], [9])
    assert changes["rows"].untyped_storage().nbytes() == 3 * DIM * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"embedding_dim": 0}, "at least one"),
        ({"evict": "lru"}, "max_rows"),
        ({"evict": "old", "max_rows": 5}, "lru"),
        ({"max_rows": 0}, "at least 1"),
        ({"admit_after": -1}, "admit_after"),
        ({"init": float("nan")}, "finite"),
        ({"init": (1, 0)}, "in order"),
        ({"init": nn.init.zeros_}, "standard deviation"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        hgt.DynamicEmbedding(**{"embedding_dim": DIM} | options)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    source, module = hgt.DynamicEmbedding(DIM), hgt.DynamicEmbedding(DIM, max_rows=2)
    source([1, 2, 3]), module([9])
    saved = source.state_dict()
    wrong = {
        "max_rows": saved,
        "repeated": saved | {"ids": torch.tensor([1, 1, 2])},
        "must be float32": saved | {"rows": saved["rows"][:, :2]},
        'no "scores"': {key: value for key, value in saved.items() if key != "scores"},
    }
    for words, state in wrong.items():
        with pytest.raises(RuntimeError, match=words):
            module.load_state_dict(state)
    optimizer = hgt.optim.Adagrad(source.parameters())
    source([1]).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="3 ids that the table does not have"):
        hgt.optim.Adagrad(module.parameters()).load_state_dict(optimizer.state_dict())
    assert module.ids().tolist() == [9]


def assign_data(mean, new):
    mean.data = (mean.data + new.data) / 2


@pytest.mark.parametrize(
    "write",
    [
        lambda mean, new: mean.lerp_(new, 0.5),
        lambda mean, new: mean.detach().copy_(new),
        lambda mean, new: mean.data.mul_(0.5),
        lambda mean, new: mean.__iadd__(new),
        lambda mean, new: mean.__setitem__(..., new),
        lambda mean, new: torch._foreach_lerp_([mean], [new], 0.5),
        lambda mean, new: torch.add(mean, new, out=mean),
        lambda mean, new: nn.init.normal_(mean),
        lambda mean, new: nn.init.xavier_uniform_(mean),
        assign_data,
    ],
)
def test_a_write_to_the_parameter_is_refused_since_it_would_miss_the_rows(write):
    module = hgt.DynamicEmbedding(DIM)
    with torch.no_grad(), pytest.raises(RuntimeError, match="holds no rows"):
        write(*copy.deepcopy(module).parameters(), *module.parameters())


def test_an_average_of_models_is_refused_but_the_parameter_can_be_read_and_moved():
    module = hgt.DynamicEmbedding(DIM)
    average = torch.optim.swa_utils.AveragedModel(module)
    rows = module([1, 2])
    with pytest.raises(RuntimeError, match="weight averaging"):
        average.update_parameters(module)
    (parameter,) = module.parameters()
    for each in copy.deepcopy(parameter.data), pickle.loads(pickle.dumps(parameter.detach())):
        assert type(each) is torch.Tensor and each.norm() == 0
    parameter.data = parameter.data.double()
    module.to_empty(device="cpu").share_memory()
    assert_close(module([1, 2]), rows.double())
