"""Our PyG loaders and data modules under Lightning's own trainer."""

import json
import os
import socket

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch_geometric.data import Data

from hostgather.pyg import LightningLinkData, LightningNodeData, LinkNeighborLoader, NeighborLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
NODES = torch.arange(40)
DATA = Data(x=NODES[:, None].float(), edge_index=torch.stack([NODES, NODES // 2]))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), {"train": [], "val": []}

    def training_step(self, batch):
        self.seen["train"].append(batch)
        return self.layer(batch.x).mean()

    def validation_step(self, batch):
        self.seen["val"].append(batch)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch.input_id.tolist(), batch.n_id[: batch.batch_size].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(module, folder):
    model = Model()
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "default_root_dir": folder}
    lightning.Trainer(accelerator="cpu", **options, **QUIET).fit(model, module)
    return model.seen


def test_a_node_data_module_trains_and_evaluates_on_our_loaders(tmp_path):
    data = DATA.clone().update({"train_mask": NODES < 10, "val_mask": NODES >= 10})
    for_evaluation = {"num_neighbors": [-1], "batch_size": 30}
    options = {"num_neighbors": [1], "batch_size": 5, "eval_loader_kwargs": for_evaluation}
    module = LightningNodeData(data, method="labor", **options)
    assert isinstance(module.train_dataloader(), NeighborLoader) and module.loader == "neighbor"
    seen = fit(module, tmp_path)
    assert [batch.num_edges for batch in seen["train"] + seen["val"]] == [5, 5, 20]
    assert (
        next(iter(LightningNodeData(data, loader="full", pin_memory=False).train_dataloader()))
        is data
    )


def test_a_link_data_module_passes_its_options_on(tmp_path):
    options = {"num_neighbors": [1], "batch_size": 20, "neg_sampling_ratio": 1.0}
    module = LightningLinkData(DATA, DATA.edge_index, **options)
    assert isinstance(module.train_dataloader(), LinkNeighborLoader)
    assert [len(batch.edge_label) for batch in fit(module, tmp_path)["train"]] == [40, 40]


class Predictor(Model):
    def predict_dataloader(self):
        rank = self.global_rank
        return [
            NeighborLoader(DATA, [2], batch_size=6),
            NeighborLoader(DATA, [2], NODES.chunk(2)[rank], batch_size=6),
            NeighborLoader(DATA, [2], batch_size=6, rank=rank, world_size=2, drop_last=True),
            NeighborLoader(DATA, [-1], batch_size=6, max_edges=5),
        ]


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, positions):
        path = os.path.join(trainer.default_root_dir, str(trainer.global_rank))
        with open(path, "w") as file:
            json.dump([predictions, positions], file)


def test_every_seed_is_predicted_once_whoever_shares_them_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork"}
    options |= {"callbacks": [Writer("epoch")], "default_root_dir": tmp_path}
    lightning.Trainer(**options, **QUIET).predict(Predictor(), return_predictions=False)
    ranks = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    for loader in range(4):
        seeds = [seed for batches, _ in ranks for _, seeds in batches[loader] for seed in seeds]
        assert sorted(seeds) == NODES.tolist()
        for batches, positions in ranks:
            assert [own for own, _ in batches[loader]] == positions[loader]
