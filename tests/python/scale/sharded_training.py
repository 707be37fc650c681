"""What each of two ranks does to train sharded tables, beside plain torch with the whole batch.

sharded_training.py RANK FOLDER
"""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # examples/shared/ranks.py says why
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt
from hostgather.distributed import ShardedTensor

RANK, RANKS, FOLDER = int(sys.argv[1]), 2, Path(sys.argv[2])
X = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, home, make_table, sparse=True):
        super().__init__()
        torch.manual_seed(0)
        options = {"freeze": False, "sparse": sparse}
        self.users = home.Embedding.from_pretrained(make_table("range"), padding_idx=3, **options)
        self.items = home.EmbeddingBag.from_pretrained(make_table("remainder"), **options)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.users(ids[:, 0]) * self.items(ids)).square().mean()


def own_rows(rows, partition):
    return rows.tensor_split(RANKS)[RANK] if partition == "range" else rows[RANK::RANKS]


def sharded(partition):
    return ShardedTensor(own_rows(X, partition).clone(), partition=partition)


def whole(partition):
    return X.clone()


def batch(number):
    return torch.randint(len(X), (8, 3), generator=torch.Generator().manual_seed(number))


def under_ddp(model):
    hgt.exclude_from_ddp(model)
    return DistributedDataParallel(model)


def assert_same(ours, theirs):
    for name in ("users", "items"):
        assert_close(getattr(ours, name).table[torch.arange(len(X))], getattr(theirs, name).weight)
    assert_close(ours.head.state_dict(), theirs.head.state_dict())


def ranks_match_one_process(name, clips=False):
    ours, theirs = Model(hgt, sharded), Model(nn, whole, sparse=not clips)
    runs = [(under_ddp(ours), ours, hgt.optim, RANKS), (theirs, theirs, torch.optim, 1)]
    for wrapped, model, home, shares in runs:
        tables = getattr(home, name)([model.users.weight, model.items.weight], lr=0.1)
        dense = torch.optim.Adam(model.head.parameters())
        for step in range(4):
            model.zero_grad()
            for part in range(2):
                wrapped(batch(2 * step + part)[RANK % shares :: shares]).backward()
            if clips:
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            tables.step(), dense.step()
    assert_same(ours, theirs)


def a_rank_with_no_gradient_or_a_bad_id_holds_up_nobody():
    module = hgt.Embedding.from_pretrained(sharded("range"), freeze=False)
    optimizer, ids = hgt.optim.SGD(module.parameters(), lr=2), torch.tensor([10])
    rows = module(ids)
    if RANK == 0:
        rows.sum().backward()
        with pytest.raises(IndexError, match="id -10"):
            module(-ids)
    else:
        module(ids)
    assert nn.utils.clip_grad_norm_(module.parameters(), 100) == 1
    optimizer.step()
    assert_close(module(ids), X[ids] - 1)
    with pytest.raises(RuntimeError, match="allreduce_ is not supported"):
        dist.all_reduce(module.weight.grad)


def an_overflow_on_one_rank_skips_the_step_on_all():
    module = hgt.Embedding.from_pretrained(sharded("range"), freeze=False)
    optimizer, scaler = hgt.optim.SGD(module.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(module(torch.tensor([1])).sum() * (1e38 if RANK else 1)).backward()
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**15 and torch.equal(module.table.local[:], own_rows(X, "range"))


def each_rank_saves_its_shard_and_takes_its_share_of_a_whole_table():
    model, plain = Model(hgt, sharded), Model(nn, lambda _: -X)
    store = hg.FeatureStore.create(FOLDER / f"rank-{RANK}")
    hgt.save(model.state_dict(), store)
    assert f"items.weight_remainder_{RANK}_of_2" in store
    model.load_state_dict(plain.state_dict())
    assert_same(model, plain)
    dist.barrier()
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(hgt.load(hg.FeatureStore.open(FOLDER / f"rank-{1 - RANK}")))
    model.load_state_dict(hgt.load(store))
    assert_same(model, Model(nn, whole))


def replicas_are_refused_unless_frozen():
    model = Model(hgt, whole)
    with pytest.raises(RuntimeError, match="exclude_from_ddp"):
        DistributedDataParallel(model)
    with pytest.raises(ValueError, match="drift apart"):
        hgt.exclude_from_ddp(model)
    model.users.requires_grad_(False), model.items.requires_grad_(False)
    wrapped = under_ddp(model)
    wrapped(batch(RANK)).backward()
    model.users.requires_grad_()
    wrapped(batch(RANK)).backward()
    with pytest.raises(ValueError, match="drift apart"):
        hgt.optim.SGD(model.users.parameters()).step()


if __name__ == "__main__":
    store, timeout = dist.FileStore(str(FOLDER / "store"), RANKS), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS, timeout=timeout)
    for optimizer_name in ("SGD", "Adagrad", "SparseAdam"):
        ranks_match_one_process(optimizer_name)
    ranks_match_one_process("SGD", clips=True)
    a_rank_with_no_gradient_or_a_bad_id_holds_up_nobody()
    an_overflow_on_one_rank_skips_the_step_on_all()
    each_rank_saves_its_shard_and_takes_its_share_of_a_whole_table()
    replicas_are_refused_unless_frozen()
    dist.barrier()
    dist.destroy_process_group()
