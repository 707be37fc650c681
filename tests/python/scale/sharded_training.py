"""What each rank does to train sharded tables, beside plain torch with the whole batch."""

import contextlib
import os
import threading
import time
from unittest import mock

import numpy as np
import pytest
import sharded_growing
import torch
import torch.distributed as dist
from sharded_support import (
    ALL,
    FOLDER,
    RANK,
    RANKS,
    Model,
    Placement,
    X,
    assert_same,
    batch,
    counting_collectives,
    rows_of,
    run,
)
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt
from hostgather.distributed import ShardedTensor, _ranks

LAST = RANK == RANKS - 1


def ranks_match_one_process(on):
    for name, clips in [("SGD", False), ("Adagrad", False), ("SparseAdam", False), ("SGD", True)]:
        ours, theirs = on.model(), Model(nn, sparse=not clips)
        runs = [
            (on.ddp(ours), ours, hgt.optim, on.share),
            (theirs, theirs, torch.optim, lambda x: x),
        ]
        for wrapped, model, home, share in runs:
            tables = getattr(home, name)([model.users.weight, model.items.weight], lr=0.1)
            dense = torch.optim.Adam(model.head.parameters())
            for step in range(3):
                model.zero_grad()
                for part in range(2):
                    wrapped(share(batch(2 * step + part))).backward()
                if clips:
                    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
                tables.step(), dense.step()
        assert_same(ours, theirs)


def every_kind_of_bag_matches_torch(on):
    ids, offsets = batch(RANK).flatten()[:9], torch.tensor([0, 0, 4, 9])
    for mode, dtype in [("sum", torch.float64), ("mean", torch.bfloat16), ("max", torch.float32)]:
        options = {"mode": mode, "padding_idx": int(ids[1]), "include_last_offset": True}
        bag = on.shard(hgt.EmbeddingBag.from_pretrained(X.to(dtype, copy=True), False, **options))
        weights = torch.rand(9, dtype=dtype) if mode == "sum" else None
        whole = X.to(dtype).double()
        expected = nn.functional.embedding_bag(
            ids, whole, offsets, per_sample_weights=weights, **options
        )
        assert_close(bag(ids, offsets, weights), expected.to(dtype))


def a_compiled_model_trains_alike(on):
    ours, theirs = Model(), Model(nn)
    if on.kind == "one host":
        wrapped = on.ddp(torch.compile(on.shard(ours), backend="aot_eager"))
    else:
        wrapped = on.ddp(on.shard(torch.compile(ours, backend="aot_eager")))
    wrapped(on.share(batch(0))).backward(), theirs(batch(0)).backward()
    hgt.optim.SGD(ours.parameters(), lr=1).step(), torch.optim.SGD(theirs.parameters(), lr=1).step()
    assert_same(ours, theirs)


def the_first_ranks_values_win_and_an_earlier_optimiser_goes_on(on):
    ours, theirs = Model(), Model(nn)
    frozen = hgt.Embedding.from_pretrained(X)
    ours.tied, ours.frozen = hgt.Embedding(len(X), 4), frozen
    ours.tied.weight = ours.users.weight
    optimizers = hgt.optim.Adagrad(ours.parameters()), torch.optim.Adagrad(theirs.parameters())
    for step in range(2):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model.zero_grad(), model(batch(step)).backward(), optimizer.step()
        ours.users.weight.data.add_(RANK if step == 0 else 0)
        on.shard(ours)
    assert_same(ours, theirs)
    assert ours.tied.weight is ours.users.weight and type(frozen.table) is hg.UnifiedTensor


def a_shard_in_a_file_is_trained_through_two_weights(on):
    if on.kind == "by hand":
        path = FOLDER / f"shard-{RANK}.npy"
        table = ShardedTensor(hg.zeros((2, 4), path=path), on.group)
        model = nn.ModuleList(hgt.Embedding.from_pretrained(table, freeze=False) for _ in range(2))
        optimizer = hgt.optim.Adagrad(model.parameters(), lr=1)
        sum(module(torch.arange(2 * RANKS)).sum() for module in model).backward(), optimizer.step()
        assert_close(torch.from_numpy(np.load(path)), torch.full((2, 4), -1 - 0.5**0.5))


def a_step_makes_three_collectives_for_any_number_of_tables(on):
    kinds = [(3, torch.float32), (8, torch.float32), (8, torch.bfloat16), (5, torch.float64)]
    torch.manual_seed(0)
    model = on.shard(
        nn.ModuleList(
            hgt.Embedding(1 + n, kinds[n % 4][0], dtype=kinds[n % 4][1]) for n in range(26)
        )
    )
    before = [rows_of(table) for table in model]
    groups = [{"params": model[:9].parameters()}, {"params": model[9:].parameters(), "lr": 2.0}]
    optimizer = hgt.optim.SGD(groups, lr=1.0)
    with counting_collectives() as count:
        sum(table(torch.tensor([n])).sum() for n, table in enumerate(model)).backward()
        assert count() == (0 if on.kind == "one host" else 3 * 26)
    with counting_collectives() as count:
        optimizer.step()
        assert count() == 3
    for n, (table, rows) in enumerate(zip(model, before, strict=True)):
        rows[n] -= 1 if n < 9 else 2
        assert_close(rows_of(table), rows, **({"atol": 0.05, "rtol": 0} if n % 4 == 2 else {}))
    with counting_collectives() as count:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        # torch asks once for each type.
        assert (
            count() == 3 * 3 and abs(norm - sum(kinds[n % 4][0] for n in range(26)) ** 0.5) < 0.05
        )


def collection_of(kind, tables, device=None):
    """Some tables share a feature, some have two, and their widths and types differ."""
    torch.manual_seed(0)
    config = hgt.EmbeddingConfig if kind == "rows" else hgt.EmbeddingBagConfig
    configs = [
        config(5 + n, 2 + n % 3, f"t{n}", feature_names=[f"f{n}", f"f{n + 1}"][: 1 + n % 2])
        for n in range(tables)
    ]
    if kind == "rows":
        return hgt.EmbeddingCollection(configs, device)
    configs[0].pooling = hgt.PoolingType.MEAN if kind == "bags" else hgt.PoolingType.SUM
    return hgt.EmbeddingBagCollection(configs, kind == "weighted", device)


def features_of(rank, tables, weighted=False):
    """The last rank has no samples."""
    random, keys = torch.Generator().manual_seed(rank), [f"f{n}" for n in range(tables, -1, -1)]
    lengths = torch.randint(4, (len(keys) * 3 * (RANKS - 1 - rank),), generator=random)
    ids = torch.randint(5, (int(lengths.sum()),), generator=random)
    weights = torch.rand(len(ids), generator=random).requires_grad_() if weighted else None
    return hgt.KeyedJaggedTensor.from_lengths_sync(keys, ids, lengths, weights)


def values_of(result):
    if isinstance(result, dict):
        return torch.cat([each.values().flatten() for each in result.values()])
    return result.values()


def a_collection_makes_at_most_six_collectives(on):
    for kind, tables in [("bags", 26), ("bags", 2), ("weighted", 4), ("rows", 4), ("compiled", 3)]:
        ours, alone = collection_of(kind, tables), collection_of(kind, tables)
        # A frozen table is not sharded.
        for model in (ours, alone):
            list(model.parameters())[1].requires_grad_(tables == 2)
        on.shard(ours)
        call = (
            torch.compile(ours, backend="aot_eager", fullgraph=True) if kind == "compiled" else ours
        )
        optimizers = [hgt.optim.Adam(each.parameters(), 0.1, eps=1e-3) for each in (ours, alone)]
        batches = [features_of(rank, tables, kind == "weighted") for rank in range(RANKS)]
        own = features_of(RANK, tables, kind == "weighted")
        for _ in range(2):
            ours.zero_grad(), alone.zero_grad()
            with counting_collectives() as count:
                (found := values_of(call(own))).square().sum().backward()
                optimizers[0].step()
                assert count() == (3 if on.kind == "one host" else 6)
            expected = [values_of(alone(each)) for each in batches]
            (sum(each.square().sum() for each in expected) / RANKS).backward()
            optimizers[1].step()
            assert_close(found, expected[RANK])
        for weights in zip(ours.parameters(), alone.parameters(), strict=True):
            assert_close(*(weight.detach()[torch.arange(len(weight))] for weight in weights))
        if kind == "weighted" and not LAST:
            assert_close(own.weights().grad, batches[RANK].weights().grad * RANKS)


def a_collection_names_a_bad_id_and_holds_up_nobody(on):
    ours, features = on.shard(collection_of("bags", 2, "meta")), features_of(0, 2)
    assert all(0 < rows_of(table).abs().max() <= 0.45 for table in ours.embedding_bags.values())
    if RANK == 0:
        features.values()[-1] = 5
    with pytest.raises(IndexError, match="f0") if RANK == 0 else contextlib.nullcontext():
        assert ours(features).values().shape == (6, 8)


def a_rank_with_no_gradient_or_a_bad_id_holds_up_nobody(on):
    module = on.embedding()
    optimizer, ids = hgt.optim.Adagrad(module.parameters(), lr=2), torch.tensor([10])
    optimizer.step()
    assert optimizer.state[module.weight]["step"] == 0
    rows = module(ids)
    if RANK == 0:
        rows.sum().backward()
        with pytest.raises(IndexError, match="id -10"):
            module(-ids)
    else:
        module(ids)
    assert_close(nn.utils.clip_grad_norm_(module.parameters(), 100).item(), 2 / RANKS)
    optimizer.step()
    assert_close(module(ids), X[ids] - 2)
    with pytest.raises(RuntimeError, match="allreduce_ is not supported"):
        dist.all_reduce(module.weight.grad)


def an_overflow_on_one_rank_skips_the_step_on_all(on):
    module = on.embedding()
    optimizer, scaler = hgt.optim.SGD(module.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(module(torch.tensor([1])).sum() * (1e38 if LAST else 1)).backward()
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**15 and torch.equal(rows_of(module), X)


def a_model_on_meta_gets_the_numbers_of_one_process(on):
    def build(home, device):
        with torch.device(device):
            return nn.Sequential(home.Embedding(1001, 3, padding_idx=-2), nn.Linear(3, 1))

    model, plain = build(hgt, "meta"), build(nn, "cpu")
    # The rows are drawn in several pieces.
    with mock.patch("hostgather._source._PIECE_BYTES", 1000):
        torch.manual_seed(1), on.shard(model).to_empty(device="cpu")
        torch.manual_seed(1), plain[0].reset_parameters()
        assert torch.equal(rows_of(model[0]), rows_of(plain[0]))
        assert len(model[0].table.local) <= 1001 // RANKS + 1
        for change in [
            lambda weight: nn.init.uniform_(weight, 1, 2),
            lambda weight: nn.init.trunc_normal_(weight, std=0.1),
            nn.init.xavier_normal_,
            nn.init.kaiming_uniform_,
            nn.init.orthogonal_,
            lambda weight: nn.init.sparse_(weight, 0.5),
            nn.init.eye_,
            lambda weight: nn.init.constant_(weight, 3),
            lambda weight: weight.data.mul_(torch.arange(1001.0)[:, None]).add_(weight.data),
            lambda weight: weight.data[700].add_(1),
            lambda weight: weight.data[5:900:7, 1:].fill_(-1),
            lambda weight: weight.data.__setitem__([1000, -1000], torch.arange(3.0)),
            lambda weight: nn.init.zeros_(weight.data[3]),
        ]:
            after = []
            for each in (model, plain):
                torch.manual_seed(2), change(each[0].weight)
                after.append((rows_of(each[0]), torch.rand(1)))
            assert_close(*after)
    with torch.no_grad():
        some = model[0].weight[330:340]
    if RANK == 0:
        assert torch.equal(some, plain[0].weight[330:340])
    torch.manual_seed(RANK), nn.init.normal_(model[0].weight)
    assert len(rows_of(model[0]).unique(dim=0)) == 1001


def mistakes_raise_on_every_rank(on):
    with pytest.raises(ValueError, match=r"same trainable tables.*\(3, 2\)"):
        on.shard(hgt.Embedding(3 if LAST else 4, 2))
    in_file = hg.zeros((4, 2), path=FOLDER / f"{on.kind}-{RANK}.npy")
    with pytest.raises(ValueError, match="weight is in a file"):
        on.shard(hgt.Embedding.from_pretrained(in_file, freeze=False))
    model = on.model()
    optimizers = [hgt.optim.SGD(table.parameters()) for table in (model.users, model.items)]
    with pytest.raises(RuntimeError, match="but of other tables"):
        optimizers[LAST].step()
    with pytest.raises(RuntimeError, match="other ranks"):
        model.users.weight.data = X.clone()


def replicas_are_refused_unless_frozen(on):
    model = Model()
    with pytest.raises(RuntimeError, match=r"shard\(model\)"):
        on.ddp(model)
    with pytest.raises(ValueError, match="drift apart"):
        hgt.exclude_from_ddp(model)
    model.users.requires_grad_(False), model.items.requires_grad_(False)
    wrapped = on.ddp(on.shard(model))
    wrapped(batch(RANK)).backward()
    model.users.requires_grad_()
    wrapped(batch(RANK)).backward()
    with pytest.raises(ValueError, match="drift apart"):
        hgt.optim.SGD(model.users.parameters()).step()


def half_a_step_is_never_read(on):
    module = on.embedding()
    optimizer = hgt.optim.SGD(module.parameters(), lr=1)
    module(ALL).sum().backward()
    fails = mock.patch("hostgather.torch._steps._apply_delivered", side_effect=MemoryError("short"))
    if LAST:
        with fails, pytest.raises(MemoryError):
            optimizer.step()
    else:
        with pytest.raises(RuntimeError, match=f"rank {RANKS - 1} failed in an optimiser's step"):
            optimizer.step()
    for use in (lambda: module(ALL), optimizer.step):
        with pytest.raises(RuntimeError, match="half a step"):
            use()
    module.load_state_dict({"weight": X})
    assert torch.equal(module(ALL), X)


def one_host_reads_one_copy_in_place(on):
    if on.kind != "one host":
        return
    module = on.embedding(torch.zeros(300, 4))
    ids, held, stop, seen = torch.arange(300), module.table._held, threading.Event(), set()
    inodes = [None] * RANKS
    dist.all_gather_object(inodes, os.fstat(held._source.table().descriptor()[0]).st_ino)
    assert len(set(inodes)) == 1 and held.info()["backing"] == "allocated"
    device = f"cuda:{RANK % 2}"
    assert held.cache(1 << 20, device=device) == 300

    def read():
        with torch.no_grad():
            while not stop.wait(0.0005):
                seen.add(len(module(ids).unique()))

    optimizer, reader = hgt.optim.SGD(module.parameters(), lr=1), threading.Thread(target=read)
    reader.start()
    for step in range(10):
        time.sleep(0.002 * ((RANK + step) % RANKS))
        rows = module(ids)
        queued = held.gather(ids.numpy(), device=device)
        assert (rows == -step).all()
        optimizer.zero_grad(), rows.sum().backward(), optimizer.step()
        assert (torch.from_dlpack(queued.copy_to("cpu")) == -step).all()
    stop.set(), reader.join()
    assert seen == {1} and held.stats()["hit_rate"] == 1


def slow_work_outlasts_the_groups_timeout(on):
    if on.kind == "one host":
        ranks = _ranks.Ranks.of(on.group)
        with mock.patch.object(_ranks, "_HEARTBEAT_SECONDS", 0.02), counting_collectives() as count:
            assert ranks.from_each(_ranks.Call.SAVE, lambda: time.sleep(0.3 * LAST) or RANK) == [
                *range(RANKS)
            ]
            assert count() > 3


def the_others_raise_when_a_rank_dies_in_a_step():
    module = Placement("one host").embedding()
    optimizer = hgt.optim.SGD(module.parameters(), lr=1)
    module(ALL).sum().backward()
    if LAST:
        mock.patch("hostgather.torch._steps._apply_delivered", lambda *_: os._exit(0)).start()
    with pytest.raises(RuntimeError):
        optimizer.step()
    for use in (lambda: module(ALL), lambda: torch.save(module.state_dict(), FOLDER / "torn")):
        with pytest.raises(RuntimeError, match="half a step"):
            use()
    os._exit(0)


if __name__ == "__main__":
    run(
        [
            every_kind_of_bag_matches_torch,
            a_compiled_model_trains_alike,
            the_first_ranks_values_win_and_an_earlier_optimiser_goes_on,
            a_step_makes_three_collectives_for_any_number_of_tables,
            a_collection_makes_at_most_six_collectives,
            a_collection_names_a_bad_id_and_holds_up_nobody,
            a_rank_with_no_gradient_or_a_bad_id_holds_up_nobody,
            an_overflow_on_one_rank_skips_the_step_on_all,
            a_model_on_meta_gets_the_numbers_of_one_process,
            mistakes_raise_on_every_rank,
            replicas_are_refused_unless_frozen,
            half_a_step_is_never_read,
            one_host_reads_one_copy_in_place,
            slow_work_outlasts_the_groups_timeout,
        ],
        [ranks_match_one_process, a_shard_in_a_file_is_trained_through_two_weights],
        at_last=the_others_raise_when_a_rank_dies_in_a_step,
        once=sharded_growing.CASES,
    )
