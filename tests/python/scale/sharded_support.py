"""What the ranks' scripts share. Each is run as SCRIPT RANK RANKS FOLDER [CASE...]."""

import contextlib
import faulthandler
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn  # examples/shared/ranks.py says why
from torch import nn
from torch.testing import assert_close

import hostgather.torch as hgt
from hostgather.distributed import ShardedTensor, _one_host

RANK, RANKS, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
X = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))
KINDS = ("one host", "hosts", "by hand")
ALL = torch.arange(len(X))


class Model(nn.Module):
    def __init__(self, home=hgt, make_table=lambda _: X.clone(), sparse=True):
        super().__init__()
        torch.manual_seed(0)
        options = {"freeze": False, "sparse": sparse}
        self.users = home.Embedding.from_pretrained(make_table("range"), padding_idx=3, **options)
        self.items = home.EmbeddingBag.from_pretrained(make_table("remainder"), **options)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.users(ids[:, 0]) * self.items(ids)).square().mean()


class Placement:
    """Some ranks, and a way to put tables on them: on "one host", on several "hosts" or "by hand"."""

    def __init__(self, kind, members=None):
        self.kind, members = kind, list(range(RANKS)) if members is None else members
        self.group, self.count = dist.new_group(members, timedelta(seconds=60)), len(members)
        self.rank = members.index(RANK) if RANK in members else None

    def shard(self, model):
        is_apart = self.kind != "one host"
        apart = mock.patch.object(_one_host, "_this_host", lambda: RANK)
        with apart if is_apart else contextlib.nullcontext():
            return hgt.shard(model, self.group)

    def table(self, rows, partition):
        by_range = rows.tensor_split(self.count)[self.rank]
        own = by_range if partition == "range" else rows[self.rank :: self.count]
        return ShardedTensor(own.clone(), self.group, partition)

    def model(self, rows=X):
        if self.kind == "by hand":
            return self.shard(Model(hgt, lambda partition: self.table(rows, partition)))
        return self.shard(Model(hgt, lambda _: rows.clone()))

    def embedding(self, rows=X, **options):
        return self.shard(hgt.Embedding.from_pretrained(rows.clone(), freeze=False, **options))

    def ddp(self, model):
        return nn.parallel.DistributedDataParallel(model, process_group=self.group)

    def share(self, batch):
        return batch[self.rank :: self.count]


def batch(number):
    return torch.randint(len(X), (12, 3), generator=torch.Generator().manual_seed(number))


def rows_of(module):
    with torch.no_grad():
        return module.weight[torch.arange(len(module.weight))]


def assert_same(ours, theirs):
    for name in ("users", "items"):
        assert_close(rows_of(getattr(ours, name)), rows_of(getattr(theirs, name)))
    assert_close(ours.head.state_dict(), theirs.head.state_dict())


@contextlib.contextmanager
def counting_collectives():
    """Gives a function that counts what has reached any process group since."""
    groups = list(dist.distributed_c10d._world.pg_map)

    def total():
        return sum(group._get_sequence_number_for_group() for group in groups)

    before = total()
    yield lambda: total() - before


def run(after_shard, by_hand_too, at_last, once=()):
    """Calls the cases with each kind of placement or `once`, or only those that the command names."""
    faulthandler.dump_traceback_later(390, exit=True)
    store, timeout = dist.FileStore(str(FOLDER / "store"), RANKS), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS, timeout=timeout)
    for placement in map(Placement, KINDS):
        cases = by_hand_too + after_shard * (placement.kind != "by hand")
        for case in cases + list(once) * (placement.kind == "one host"):
            if case.__name__ in sys.argv[4:] or not sys.argv[4:]:
                print(f"{case.__name__}: {placement.kind}\n" * (RANK == 0), end="", flush=True)
                case(placement)
    dist.barrier()
    at_last()
    dist.barrier()
    dist.destroy_process_group()
