"""What each of two ranks does to train under Lightning, whose first rank alone saves."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from sharded_support import FOLDER, RANK, RANKS, Model, X, assert_same, batch, run

import hostgather.torch as hgt


class Trained(lightning.LightningModule):
    def __init__(self, on, rows):
        super().__init__()
        self.on, self.model = on, Model(hgt, lambda _: rows.clone())

    def setup(self, stage):
        self.on.shard(self)

    def training_step(self, ids):
        return self.model(self.on.share(batch(self.global_step)))

    def configure_optimizers(self):
        return hgt.optim.Adam(self.parameters(), lr=0.1)


def fit(module, epochs, checkpoint=None):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        gradient_clip_val=0.1,
        **quiet,
    )
    trainer.fit(module, [0, 1], ckpt_path=checkpoint)
    return trainer


def a_checkpoint_is_whole_or_refused(on):
    trainer, path = fit(Trained(on, X), 1), FOLDER / "lightning.ckpt"
    if on.kind == "hosts":
        if RANK == 0:
            with pytest.raises(RuntimeError, match="only its own"):
                trainer.save_checkpoint(path)
        return
    trainer.save_checkpoint(path)
    resumed, alone = Trained(on, -X), Model()
    fit(resumed, 2, path)
    optimizer = hgt.optim.Adam(alone.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad(), alone(batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1), optimizer.step()
    assert_same(resumed.model, alone)


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK=str(RANK), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    run([a_checkpoint_is_whole_or_refused], [], at_last=dist.barrier)
