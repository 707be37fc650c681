"""`offload` on models in plain torch, and a whole model under Lightning."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hostgather.torch as hgt

IDS = torch.tensor([[1, 0, 4], [2, 2, 3]])


class Scaled(nn.Embedding):
    def __init__(self, *sizes):
        super().__init__(*sizes, padding_idx=0)
        self.scale = nn.Parameter(torch.tensor(3.0))

    def forward(self, ids):
        return super().forward(ids) * self.scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bags = Scaled(5, 4), nn.EmbeddingBag(5, 4, mode="max")
        self.frozen = nn.Embedding(5, 4).requires_grad_(False)
        self.head = nn.Linear(4, 1)
        self.bags.weight = self.words.weight

    def forward(self, ids):
        rows = (self.words(ids) + self.frozen(ids)).sum(1) + self.bags(ids)
        return self.head(rows).square().mean()


@pytest.mark.parametrize(
    "then",
    [
        lambda model: model,
        hgt.offload,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_an_offloaded_model_trains_as_it_did(then):
    ours, theirs = then(hgt.offload(Model())), Model()
    assert isinstance(ours.words, Scaled) and ours.words.table is ours.bags.table
    assert repr(ours) == repr(theirs) and not ours.frozen.weight.requires_grad
    for model, optim in [(ours, hgt.optim), (theirs, torch.optim)]:
        model(IDS).backward()
        optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(IDS), theirs(IDS))


def test_hooks_and_a_pending_gradient_move_too_and_the_old_rows_are_freed():
    models = Model(), Model()
    for model in models:
        model.words.weight.register_hook(lambda gradient: gradient * 2)
        model.words.register_forward_hook(lambda module, arguments, rows: rows + 1)
        model(IDS).backward()
    old = weakref.ref(models[0].words.weight)
    hgt.offload(models[0], ["bags"])
    for model in models:
        model(IDS).backward()
    assert_close(models[0].words.weight.grad.to_dense(), models[1].words.weight.grad)
    assert old() is None and type(models[0].frozen) is nn.Embedding


def test_a_model_on_meta_is_offloaded_before_it_has_rows():
    with torch.device("meta"):
        model = hgt.offload(Model())
    model.load_state_dict(Model().state_dict(), assign=True)
    assert model.frozen.table.shape == (5, 4) and model(IDS) == Model()(IDS)


@pytest.mark.parametrize(
    "change, names, words",
    [
        (lambda model: setattr(model.head, "weight", model.words.weight), ["bags"], "head.weight"),
        (lambda model: setattr(model.words, "max_norm", 1.0), ["frozen", "bags"], "max_norm"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.frozen), ["frozen"], "computed"),
        (lambda model: None, ["frozen", "head"], "'head' is not one of"),
    ],
)
def test_what_cannot_move_is_refused_and_nothing_moves(change, names, words):
    model = Model()
    change(model)
    with pytest.raises(ValueError, match=words):
        hgt.offload(model, names)
    assert not any(hasattr(module, "table") for module in model.modules())


def test_an_optimiser_from_before_is_refused():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    hgt.offload(model)(IDS).backward()
    with pytest.raises(ValueError, match="make the optimiser after"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["AdamW", "RowwiseAdagrad"])
def test_lightning_trains_and_resumes_with_no_wrapper(name, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = hgt.offload(Model())

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return getattr(hgt.optim, name)(self.parameters(), lr=0.1)

    def fit(epochs, checkpoint=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            gradient_clip_val=0.5,
            enable_checkpointing=False,
            **quiet,
        )
        trainer.fit(module := Lit(), torch.utils.data.DataLoader(IDS, 2), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.model.state_dict()

    plain = hgt.offload(Model())
    optimizer = getattr(hgt.optim, name)(plain.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        plain(IDS).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    fit(2)
    assert_close(fit(4, tmp_path / "last.ckpt"), plain.state_dict())


def test_a_tie_that_is_only_in_memory_is_not_broken():
    flat = torch.randn(40)
    model = nn.ModuleDict({name: nn.Embedding(5, 4) for name in ("tied", "free")})
    model.tied.weight.data, model.free.weight.data = flat.view(2, 5, 4)
    model["head"] = nn.Linear(5, 4)
    model.head.weight = nn.Parameter(model.tied.weight.detach().T)
    with pytest.raises(ValueError, match="tied cannot move.*shares memory with head.weight"):
        hgt.offload(model, ["tied"])
    with pytest.warns(UserWarning, match="tied cannot move"):
        hgt.offload(model)
    assert isinstance(model.free, hgt.Embedding) and not isinstance(model.tied, hgt.Embedding)
