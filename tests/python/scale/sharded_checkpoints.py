"""What each of three ranks does to save sharded tables, and to load them on any number of ranks."""

import copy
import functools
import itertools
import warnings
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_support import (
    FOLDER,
    KINDS,
    RANK,
    Model,
    Placement,
    X,
    assert_same,
    batch,
    rows_of,
    run,
)
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt
from hostgather.torch import _host_view

RELEASED = Path(__file__).parents[2] / "fixtures/checkpoint-v1-sharded"
NUMBERS = itertools.count()


class Run:
    """A model in training, on some ranks or in one process. Every rank sees the whole batch."""

    def __init__(self, on=None, optimizer="RowwiseAdagrad", rows=X):
        self.model = Model(hgt, lambda _: rows.clone()) if on is None else on.model(rows)
        self.optimizer = getattr(hgt.optim, optimizer)(self.model.parameters(), lr=0.1)

    def train(self, *steps):
        for step in steps:
            self.optimizer.zero_grad(), self.model(batch(step)).backward(), self.optimizer.step()
        return self

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return self


def new_path():
    return FOLDER / f"checkpoint-{next(NUMBERS)}"


def new_store():
    path = new_path()
    if RANK == 0:
        hg.FeatureStore.create(path)
    dist.barrier()
    return hg.FeatureStore.open(path)


@functools.cache
def elsewhere():
    """Two of the ranks in each placement, and then the third as one process."""
    placements = [Placement(kind, [0, 2]) for kind in KINDS]
    return [None] if RANK == 1 else placements


def a_store_gets_whole_tables_that_load_anywhere(on):
    store, unbroken = new_store(), Run().train(0, 1, 2)
    with mock.patch("hostgather._source._PIECE_BYTES", 50):
        for steps in (1, 2):
            hgt.save(Run(on).train(*range(steps)).state() | {"rank": RANK}, store)
        for there in [on, *elsewhere()]:
            assert_same(Run(there, rows=-X).load(hgt.load(store)).train(2).model, unbroken.model)
    assert hgt.load(store)["rank"] == 0 and store["optimizer/state/0/sum"].shape == (11,)
    assert_close(
        torch.tensor(store["model/items.weight"][:]), rows_of(Run().train(0, 1).model.items)
    )
    assert all(file.name.startswith(("array", "hostgather")) for file in Path(store.path).iterdir())


def a_failed_save_raises_everywhere_and_keeps_the_last(on):
    store, state = new_store(), Run(on).state()
    hgt.save(state, store)
    with pytest.raises(Exception, match="pickle"):
        hgt.save(Run(on, rows=-X).state() | {"unfit": (each for each in ())}, store)
    with pytest.raises(ValueError, match="same sharded tables"):
        hgt.save(state if RANK else state["model"], store)
    assert_same(Run(rows=-X).load(hgt.load(store)).model, Run().model)


def a_store_for_each_rank_gets_its_shard(on):
    path = new_path()
    hgt.save(Run(on).train(0).state(), hg.FeatureStore.create(f"{path}-{RANK}"))
    dist.barrier()
    own, other = (hgt.load(hg.FeatureStore.open(f"{path}-{rank % 3}")) for rank in (RANK, RANK + 1))
    assert_same(Run(on, rows=-X).load(own).train(1).model, Run().train(0, 1).model)
    with pytest.raises(ValueError, match="only on the rank that saved it"):
        Run(on).load(other)
    with pytest.raises(RuntimeError, match="only its own"):
        Run().load(own)


def torchs_checkpoints_load_anywhere(on):
    for optimizer in ("Adagrad", "AdamW"):
        path, first = new_path(), Run(on, optimizer).train(0, 1)
        keys = ("model", "optimizer")
        state = dict(zip(keys, get_state_dict(first.model, first.optimizer), strict=True))
        dcp.save(state, checkpoint_id=path, process_group=on.group)
        for there in [on, *elsewhere()]:
            resumed = Run(there, optimizer, -X)
            state = dict(zip(keys, get_state_dict(resumed.model, resumed.optimizer), strict=True))
            where = {"no_dist": True} if there is None else {"process_group": there.group}
            dcp.load(state, checkpoint_id=path, **where)
            loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(resumed.model, resumed.optimizer, **loaded)
            assert_same(resumed.train(2).model, Run(None, optimizer).train(0, 1, 2).model)


def a_save_in_the_background_has_the_rows_of_its_moment(on):
    staging = StagingOptions(False, False, False, False)
    for options in ({}, {"async_stager": DefaultStager(staging)}):
        path, first, group = new_path(), Run(on).train(0), dist.new_group()
        saving = dcp.async_save(first.state(), checkpoint_id=path, process_group=group, **options)
        first.train(1)
        if on.kind == "by hand":
            with pytest.raises(dcp.CheckpointException, match="remainder"):
                saving.result()
            continue
        saving.result()
        state = (resumed := Run(rows=-X)).state()
        dcp.load(state, checkpoint_id=path, no_dist=True)
        assert_same(resumed.load(state).train(1).model, first.model)


def cpu_gives_a_copy_if_the_model_is_on_a_gpu(on):
    def rows_in(state):
        return [state["model"]["users.weight"], state["optimizer"]["state"][0]["sum"]]

    def values(tensor):
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    run = Run(on).train(0)
    # torch has no GPU here, so only the record of the move is made.
    _host_view.note_device(run.model.users.table._held, torch.device("cuda"))
    copies = [tensor.cpu() for tensor in rows_in(run.state())]
    before = [values(tensor).clone() for tensor in copies]
    run.train(1)
    assert all(map(torch.equal, map(values, copies), before))


def one_rank_saves_everything_or_raises(on):
    first, path = Run(on).train(0), new_path()
    state, kept = first.state(), copy.deepcopy(first.state())
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"hostgather\.torch\.save"):
            safetensors.torch.save_file(state["model"], path)
        if on.kind == "one host":
            dcp.save(state, checkpoint_id=f"{path}-alone", no_dist=True)
            dcp.load((alone := Run(rows=-X)).state(), checkpoint_id=f"{path}-alone", no_dist=True)
            assert_same(alone.model, first.model)
            torch.save(state, path)
            assert_same(Run(rows=-X).load(torch.load(path)).train(1).model, Run().train(0, 1).model)
        else:
            with pytest.raises(dcp.CheckpointException, match="only its own"):
                dcp.save(state, checkpoint_id=f"{path}-alone", no_dist=True)
            for each in (state["model"], state["optimizer"], kept):
                with pytest.raises(RuntimeError, match="only its own"):
                    torch.save(each, path)
    assert_same(first.train(1, 2).load(kept).train(1).model, Run().train(0, 1).model)


def one_processs_checkpoint_and_replaced_state_load(on):
    resumed = Run(on, rows=-X).load(Run().train(0).state())
    unbroken = Run().train(0, 1)
    assert_same(resumed.train(1).model, unbroken.model)
    for each in (resumed, unbroken):
        state = each.optimizer.state
        assert (
            state[each.model.users.weight]["sum"].to("cuda:0")
            is state[each.model.users.weight]["sum"]
        )
        state[each.model.users.weight]["sum"] = torch.arange(11.0)
        state[each.model.items.weight].clear()
    assert_same(resumed.train(2).model, unbroken.train(2).model)


def a_table_with_fewer_rows_than_ranks_is_saved(on):
    for rows in (X[:2].bfloat16(), X[:0]):
        path, store, state = new_path(), new_store(), on.embedding(rows).state_dict()
        dcp.save(state, checkpoint_id=path, process_group=on.group), hgt.save(state, store)
        first, second = on.embedding(-rows), on.embedding(-rows)
        dcp.load(first.state_dict(), checkpoint_id=path, process_group=on.group)
        second.load_state_dict(hgt.load(store))
        assert torch.equal(rows_of(first), rows) and torch.equal(rows_of(second), rows)


def what_the_first_release_saved_still_loads():
    """Its tables started as `rows`, and took one step of Adagrad with the gradient `rows + 1`."""
    rows, ids = torch.arange(10.0).view(5, 2), torch.arange(5)
    for on in [Placement(kind, [0, 1]) for kind in KINDS]:
        if on.rank is None:
            continue
        store = hg.FeatureStore.open(RELEASED / f"rank-{RANK}")
        for saved in (hgt.load(store), torch.load(RELEASED / f"rank-{RANK}.pt")):
            users = on.table(0 * rows, "range") if on.kind == "by hand" else 0 * rows
            tables = {"users": users, "goods": on.table(0 * rows, "remainder")}
            made = {
                name: hgt.Embedding.from_pretrained(t, freeze=False) for name, t in tables.items()
            }
            model = on.shard(nn.ModuleDict(made))
            optimizer = hgt.optim.Adagrad(model.parameters())
            model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
            ((model.users(ids) + model.goods(ids)) * (rows + 1)).sum().backward(), optimizer.step()
            for module in model.values():
                assert_close(rows_of(module), rows - 0.5 - 0.5 / 2**0.5)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict(torch.load(RELEASED / f"rank-{1 - RANK}.pt")["model"])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    run(
        [
            a_failed_save_raises_everywhere_and_keeps_the_last,
            a_table_with_fewer_rows_than_ranks_is_saved,
        ],
        [
            a_store_gets_whole_tables_that_load_anywhere,
            a_store_for_each_rank_gets_its_shard,
            torchs_checkpoints_load_anywhere,
            a_save_in_the_background_has_the_rows_of_its_moment,
            one_rank_saves_everything_or_raises,
            cpu_gives_a_copy_if_the_model_is_on_a_gpu,
            one_processs_checkpoint_and_replaced_state_load,
        ],
        at_last=what_the_first_release_saved_still_loads,
    )
