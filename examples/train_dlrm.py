#!/usr/bin/env python3
"""Trains a DLRM on a made-up log of clicks, with its 26 tables in host memory.

    train_dlrm.py --steps 200
    torchrun --nproc-per-node 4 train_dlrm.py --steps 400

The second command goes on from the first one's checkpoint. A step is the same batch however many
ranks share it, so any mix of runs gives the numbers of one process, up to rounding.

It needs torch.
"""

import argparse
from pathlib import Path

import torch
from shared import ranks
from torch import nn

import hostgather.torch as hgt

FEATURES = [f"category_{number}" for number in range(26)]
NUMBERS, VECTORS, WIDTH = 13, len(FEATURES) + 1, 16


class DLRM(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        tables = [
            hgt.EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=WIDTH)
            for name, rows in zip(FEATURES, sizes, strict=True)
        ]
        # `shard` allocates them, so that no rank has a copy of its own.
        self.tables = hgt.EmbeddingBagCollection(tables, device="meta")
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        pairs = VECTORS * (VECTORS - 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: torch.Tensor, categories: hgt.KeyedJaggedTensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        vectors = torch.cat([dense, self.tables(categories).values()], 1).view(-1, VECTORS, WIDTH)
        first, second = torch.tril_indices(VECTORS, VECTORS, -1, device=dense.device)
        products = (vectors @ vectors.mT)[:, first, second]
        logits: torch.Tensor = self.top(torch.cat([dense, products], 1))
        return logits.squeeze(1)


def own_share_of_batch(
    step: int, size: int, sizes: list[int], device: str
) -> tuple[torch.Tensor, hgt.KeyedJaggedTensor, torch.Tensor]:
    """Numbers, categories and clicks. Low ids are common, and three of the features decide a click."""
    random, own = torch.Generator().manual_seed(step), slice(ranks.rank(), None, ranks.count())
    numbers = torch.randn(size, NUMBERS, generator=random)[own]
    ids = (torch.rand(size, len(sizes), generator=random) ** 4 * torch.tensor(sizes)).long()[own]
    clicks = (ids[:, :3] % 2).sum(1) + numbers[:, 0] / 2 > 1
    lengths = torch.ones(ids.numel(), dtype=torch.int64)
    categories = hgt.KeyedJaggedTensor.from_lengths_sync(FEATURES, ids.T.flatten(), lengths)
    return numbers.to(device), categories.to(device), clicks.float().to(device)


def train(options: argparse.Namespace, device: str) -> None:
    sizes = torch.logspace(0, 1, len(FEATURES), options.rows / 4).mul(4).round().long().tolist()
    torch.manual_seed(0)
    model = hgt.shard(DLRM(sizes)).to(device)
    optimizer = hgt.optim.RowwiseAdagrad(model.parameters(), lr=0.02, eps=1e-4)
    store, done = ranks.open_store(options.checkpoint), 0
    if len(store):
        saved = hgt.load(store)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        del saved  # Its tables would keep the old checkpoint's space on disk.
    print(f"ranks: {ranks.count()}, rows: {sum(sizes):,}, on {device}, from step {done}")

    wrapped = nn.parallel.DistributedDataParallel(model) if ranks.count() > 1 else model
    for step in range(done + 1, options.steps + 1):
        numbers, categories, clicks = own_share_of_batch(step, options.batch_size, sizes, device)
        logits = wrapped(numbers, categories)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")
        optimizer.zero_grad()
        # The ranks' gradients are averaged, and their shares may differ in size.
        (loss * ranks.count() / options.batch_size).backward()
        optimizer.step()
        if step % options.checkpoint_every == 0 or step == options.steps:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            hgt.save(state | {"step": step}, store)
            print(f"step {step}  loss {ranks.summed(loss.detach()) / options.batch_size:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=200, help="the step to stop after (default: 200)")
    add("--batch-size", type=int, default=2048, help="of all ranks together (default: 2048)")
    add("--rows", type=int, default=1_000_000, help="of the largest table (default: 1000000)")
    add("--checkpoint", type=Path, default=Path("dlrm_model"), help="default: dlrm_model")
    add("--checkpoint-every", type=int, default=50, help="default: 50")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.batch_size, options.rows, options.checkpoint_every) < 1:
        parser.error("--batch-size, --rows and --checkpoint-every must be at least 1")
    with ranks.joined(options.device) as device:
        train(options, device)


if __name__ == "__main__":
    main()
