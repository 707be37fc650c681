"""Cases for `sharded_training.py`: tables that grow, beside one process with the whole batch."""

import copy
import io
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_support import FOLDER, RANK, RANKS, Placement
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

LAST = RANK == RANKS - 1


class Growing(nn.Module):
    def __init__(self, mode="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.users = hgt.DynamicEmbedding(4, admit_after=3, seed=1)
        self.words = hgt.DynamicEmbeddingBag(4, 1000, "lfu", seed=2, mode=mode)
        self.plain = hgt.Embedding(5, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, numbers):
        words = [f"é{number}" for number in numbers.flatten().tolist()]
        bags = self.words(words, torch.arange(len(numbers)) * numbers.shape[1])
        users = self.users((numbers[:, 0] % 15 - 7) << 59) + self.plain(numbers[:, 1] % 5)
        return self.head(users * bags).square().mean()


def train(model, optimizer, steps, on=None):
    wrapped = on.ddp(model) if on else model
    for step in steps:
        model.zero_grad()
        for part in range(2):
            seeded = torch.Generator().manual_seed(2 * step + part)
            numbers = torch.randint(20 + 10 * step, (12, 3), generator=seeded)
            wrapped(on.share(numbers) if on else numbers).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()


def saved(name, state, on):
    if on.rank == 0:
        hg.FeatureStore.create(FOLDER / name)
    dist.barrier(on.group)
    hgt.save(state, store := hg.FeatureStore.open(FOLDER / name))
    return hgt.load(store)


def comparable(model, optimizer):
    """Without the times of the last lookups, which each part counts by itself."""
    state = model.state_dict()
    state["words.scores"], state["words.counters"] = state["words.scores"][:, 0], None
    return state, optimizer.state_dict()["state"]


def growing_tables_match_one_process_and_resume_on_any_ranks(on):
    two = Placement("hosts", [0, 1])
    for kind, mode in [("SGD", "max"), ("RowwiseAdagrad", "sum"), ("SparseAdam", "mean")]:

        def make(on=None, kind=kind, mode=mode):
            model = on.shard(Growing(mode)) if on else Growing(mode)
            tables = [each for name, each in model.named_parameters() if "head" not in name]
            return model, getattr(hgt.optim, kind)(tables, lr=0.1)

        def assert_like_one_process(checkpoint, expected):
            for each, state in zip(alone := make(), checkpoint, strict=True):
                each.load_state_dict(state)
            assert_close(comparable(*alone), comparable(*expected))

        ours, theirs = make(on), make()
        train(*ours, range(3), on), train(*theirs, range(3))
        assert len(ours[0].users) == len(theirs[0].users) > 0
        assert ours[0].words.ids() == theirs[0].words.ids()
        assert torch.equal(ours[0].users.ids(), theirs[0].users.ids())
        checkpoint = saved(f"grown-{kind}", [each.state_dict() for each in ours], on)
        assert_like_one_process(checkpoint, theirs)
        assert len(checkpoint[0]["users.waiting"]) > 0

        if two.rank is not None:
            model, optimizer = resumed = make(two)
            optimizer.load_state_dict(checkpoint[1]), model.load_state_dict(checkpoint[0])
            for each in resumed:
                each.load_state_dict(copy.deepcopy(each.state_dict()))
            train(*resumed, range(3, 5), two), train(*theirs, range(3, 5))
            again = saved(f"resumed-{kind}", [each.state_dict() for each in resumed], two)
            assert_like_one_process(again, theirs)


def a_growing_table_gets_the_first_ranks_rows_and_keeps_a_server_up_to_date(on):
    ours, theirs, served = (hgt.DynamicEmbedding(2) for _ in range(3))
    optimizers = [hgt.optim.Adagrad(each.parameters(), lr=0.5) for each in (ours, theirs)]
    ours([*range(RANK, 9000), 2**63 + 1]).sum().backward()
    theirs([*range(9000), 2**63 + 1]).sum().backward()
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()
    on.shard(ours)
    rng = random.Random(0)
    for day in range(3):
        ids, gone = rng.choices(range(8990, 9020), k=9), rng.sample(range(9020), 30)
        if day == 2:
            # So that this part alone would send all that it has.
            owners = ours.anchor.table._distinct(hgt._dynamic_table.HostIds.of(range(40_000)))[2]
            gone = (owners == 0).nonzero()[0].tolist()
            ours(gone), theirs(gone)
        # The last rank has no batch, and makes no backward pass.
        rows = ours([] if LAST else ids[RANK :: RANKS - 1])
        if not LAST:
            rows.square().sum().backward()
        (theirs(ids).square().sum() / RANKS).backward()
        assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (ours, theirs)))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        assert ours.remove(on.share(gone)) == theirs.remove(gone) > 0
        served.apply_changes(changes := ours.take_changes())
        assert (len(changes["ids"]) < 10) == (day == 1)
        assert len(ours) == len(served) == len(theirs)
        assert served.ids().tolist() == theirs.ids().tolist()
        assert_close(served.state_dict()["rows"], theirs.state_dict()["rows"])
    assert not ours.eval()([-1 - RANK, 50_000]).any() and len(ours) == len(theirs)


def a_full_part_raises_everywhere_and_evicts_nothing_that_awaits_a_step(on):
    module = on.shard(hgt.DynamicEmbedding(2, 30, "lru", init=0))
    optimizer = hgt.optim.SGD(module.parameters(), lr=RANKS)
    rows = module([1, 2, 3] if RANK == 0 else [])
    for start in range(100, 200, 5):
        module(range(start, start + 5))
    assert len(module) == 30
    if RANK == 0:
        rows.sum().backward()
    optimizer.step(), optimizer.zero_grad()
    assert module([1, 2, 3]).eq(-1).all()
    with pytest.raises(ValueError, match="part of the table, which has its share of max_rows=30"):
        module(range(1000, 1100) if LAST else [])

    # A full table's ids do not fall evenly, and yet all of them load.
    alone = hgt.DynamicEmbedding(2, 30, "lru")
    rows = alone(range(30))
    module.load_state_dict(alone.state_dict())
    assert torch.equal(module(range(30)), rows) and module([77]).shape == (1, 2)
    assert len(module) == 30


def an_overflow_in_a_growing_table_skips_the_step_on_all(on):
    module, scaler = on.shard(hgt.DynamicEmbedding(2, init=0)), torch.amp.GradScaler("cpu")
    optimizer = hgt.optim.SGD(module.parameters(), lr=1)
    for factor, expected in [(torch.inf if LAST else 1, 0), (1, -1)]:
        optimizer.zero_grad()
        scaler.scale(module(range(9)).sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
        assert_close(module(range(9)).detach(), torch.full((9, 2), float(expected)))


def a_growing_table_is_sharded_on_meta_and_then_moved_and_compiled(on):
    with torch.device("meta"):
        model = nn.Sequential(hgt.DynamicEmbedding(2, init=0), nn.Linear(2, 1))
    on.shard(model).to_empty(device="cpu").to_empty(device="cpu").double()
    nn.init.ones_(model[1].weight)
    optimizer = hgt.optim.SGD(model[0].parameters(), lr=RANKS)
    empty = saved("empty", model.state_dict(), on)
    on.ddp(torch.compile(model, backend="eager"))(torch.tensor([[RANK]])).sum().backward()
    optimizer.step()
    assert_close(model[0](range(RANKS)), -torch.ones(RANKS, 2, dtype=torch.float64))
    model.load_state_dict(empty)
    assert len(model[0]) == 0


def mistakes_with_growing_tables_are_refused(on):
    model = nn.Sequential(hgt.DynamicEmbedding(2), nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match=r"shard\(model\)"):
        on.ddp(model)
    with pytest.raises(ValueError, match="drift apart"):
        hgt.exclude_from_ddp(model)
    model[0].requires_grad_(False), on.ddp(model), model[0].requires_grad_()
    model[0]([1]).sum().backward()
    with pytest.raises(ValueError, match="drift apart"):
        hgt.optim.SGD(model.parameters()).step()
    with pytest.raises(ValueError, match="same growing tables"):
        on.shard(hgt.DynamicEmbedding(2, seed=RANK))

    module = on.shard(hgt.DynamicEmbedding(2))
    optimizer = hgt.optim.Adagrad(module.parameters())
    with pytest.raises(TypeError, match="all text or all integers"):
        module(["a"] if LAST else [1])
    with pytest.raises(ValueError, match="neither int64 nor uint64"):
        module([-1] if LAST else [2**63])
    with pytest.raises(TypeError if LAST else RuntimeError):
        module([1.5] if LAST else [1])
    module(range(9)).sum().backward(), optimizer.step()
    if RANK == 0:
        assert len(module) == 9
        for value in (module.state_dict(), optimizer.state_dict(), module):
            with pytest.raises(RuntimeError, match=r"hostgather\.torch\.save on every rank"):
                torch.save(value, io.BytesIO())
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        with pytest.raises(dcp.CheckpointException, match="one rank's part"):
            dcp.save(module.state_dict(), checkpoint_id=FOLDER / "part", no_dist=True)
        with pytest.raises(RuntimeError, match="one rank's part"):
            hgt.DynamicEmbedding(2).load_state_dict(module.state_dict())

    before = (source := hgt.DynamicEmbedding(2))([5]), source.state_dict()
    with pytest.raises(RuntimeError, match="rows of 2 float32"):
        module.load_state_dict(before[1] | {"rows": torch.zeros(1, 3)})
    fails = mock.Mock(side_effect=MemoryError) if LAST else hgt._dynamic_table.DynamicTable.step
    with (
        mock.patch.object(hgt._dynamic_table.DynamicTable, "step", fails),
        pytest.raises(MemoryError if LAST else RuntimeError),
    ):
        optimizer.step()
    with pytest.raises(RuntimeError, match="half a step"):
        module([5])
    module.load_state_dict(before[1])
    assert torch.equal(module([5]), before[0])


CASES = [
    growing_tables_match_one_process_and_resume_on_any_ranks,
    a_growing_table_gets_the_first_ranks_rows_and_keeps_a_server_up_to_date,
    a_full_part_raises_everywhere_and_evicts_nothing_that_awaits_a_step,
    an_overflow_in_a_growing_table_skips_the_step_on_all,
    a_growing_table_is_sharded_on_meta_and_then_moved_and_compiled,
    mistakes_with_growing_tables_are_refused,
]
