"""What each rank does in the tests of ShardedTensor, against one unsharded table.

sharded_cases.py BACKEND RANK RANKS FOLDER [die | hang]
"""

import os
import pickle
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import hostgather as hg
import hostgather.torch as hgt
from hostgather.distributed import ShardedTensor

BACKEND, RANK, RANKS, FOLDER = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
DEVICE = "cuda:0" if BACKEND == "nccl" else "cpu"
PARTITIONS = ("range", "remainder")
LAST = RANK == RANKS - 1


@contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words!r}")


def table_of(shape, dtype=torch.float32):
    return torch.randint(100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def shard(whole, partition):
    """By range, the shards are uneven, and the middle one of three is empty."""
    cuts = [0, *[len(whole) // 3] * (RANKS - 1), len(whole)]
    rows = whole[cuts[RANK] : cuts[RANK + 1]] if partition == "range" else whole[RANK::RANKS]
    return ShardedTensor(rows.clone(), partition=partition)


def ids_of(rank, rows, turn):
    """On each turn another rank has none."""
    generator = torch.Generator().manual_seed(100 * turn + rank)
    return torch.randint(-rows, rows, ((rank + turn) % 3 * 20, 2), generator=generator)


def assert_same(rows, expected):
    assert (rows.dtype, rows.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(part.cpu().to(torch.complex128) for part in (rows, expected)))


def gathers():
    kinds = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]
    for partition in PARTITIONS:
        for shape, dtype in zip([(101, 47), (50, 2, 3), (9, 1), (31,), (1, 4)], kinds, strict=True):
            whole = table_of(shape, dtype)
            table = shard(whole, partition)
            assert (table.shape, table.dtype, len(table)) == (shape, dtype, shape[0])
            for turn in range(3):
                ids = ids_of(RANK, len(whole), turn).to(DEVICE)
                rows = table[ids]
                assert rows.device == ids.device
                assert_same(rows, whole[ids.cpu()])
            assert_same(table[[]], whole[:0])
            assert_same(table[-1], whole[-1])
        assert shard(table_of((5, 0)), partition)[[1, 4]].shape == (2, 0)
        assert_same(
            shard(table_of((0, 2)), partition).gather([0], bounds="zero"), torch.zeros(1, 2)
        )


def bounds():
    whole = table_of((101, 3))
    for partition in PARTITIONS:
        table, unsharded = shard(whole, partition), hg.UnifiedTensor(whole)
        for dtype in (np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64):
            limits = np.iinfo(dtype)
            ids = np.array([limits.min, limits.max, limits.max - 7, 100, 101, RANK], dtype)
            for rule in ("zero", "remainder"):
                assert_same(table.gather(ids, bounds=rule), unsharded.gather(ids, bounds=rule))


def mistakes_raise_on_their_own_rank():
    whole = table_of((30, 3))
    table = shard(whole, "remainder")
    for wrong, kind, words in [
        (torch.tensor([0, 30], device=DEVICE), IndexError, "id 30 at position 1"),
        ([-31], IndexError, "30 rows"),
        (np.array([2**64 - 1], np.uint64), IndexError, str(2**64 - 1)),
        (torch.ones(30, dtype=torch.bool), TypeError, "integers"),
        (slice(2), TypeError, "slice"),
        ((1, 2), TypeError, "tuple"),
    ]:
        with raises(kind, words) if LAST else nullcontext():
            assert_same(table[wrong if LAST else [29, 0]], whole[[29, 0]])
    for ids, rows, kind, words in [
        ([5, 30], 1.0, IndexError, "id 30"),
        ([5], torch.ones(1, 4), ValueError, "shape"),
        ([5], torch.ones(1, 3, dtype=torch.int8), TypeError, "int8"),
    ]:
        with raises(kind, words) if LAST else nullcontext():
            table[ids if LAST else [RANK]] = rows if LAST else -1.0
    with raises(IndexError, "id -1"):
        table.index_add_([-1], 1.0)
    whole[: RANKS - 1] = -1
    assert_same(table[torch.arange(30)], whole)
    # An integer names a CUDA device, and 0 is one like any other.
    if torch.cuda.is_available():
        assert table.gather([29], device=0).device == torch.device("cuda:0")
    else:
        with raises((RuntimeError, AssertionError), ""):
            table.gather([29], device=0)
    with raises(TypeError, "process group"):
        pickle.dumps(table)


def writes():
    for partition in PARTITIONS:
        for dtype in (torch.float32, torch.int64, torch.float16):
            whole = table_of((40, 5), dtype)
            table, unsharded = shard(whole, partition), hg.UnifiedTensor(whole)
            for turn in range(6):
                ids = [ids_of(rank, 40, turn) for rank in range(RANKS)]
                ids = [own % 40 for own in ids] if turn % 2 else ids
                rows = [table_of((*own.shape, 5), dtype) + rank for rank, own in enumerate(ids)]
                calls = [(table, ids[RANK].to(DEVICE), rows[RANK].to(DEVICE))]
                for target, *arguments in [
                    *calls,
                    *zip([unsharded] * RANKS, ids, rows, strict=True),
                ]:
                    (target.index_add_ if turn % 2 else target.__setitem__)(*arguments)
                assert_same(table[torch.arange(40)], whole)


def repeats_cross_once():
    table = shard(table_of((30, 100)), "remainder")
    table[[(RANK + 1) % RANKS] * 1000]
    # One id out, and one row back.
    crossed = 8 + 400 if RANKS > 1 else 0
    assert table.stats() == {"bytes_sent": crossed, "bytes_received": crossed}


def modules_train_and_save():
    """Every rank gives the same ids, so the mean of the gradients is each one's."""
    wholes, ids = [table_of((30, 4)), table_of((9, 4)), table_of((9, 2))], torch.tensor([[8, 1, 8]])
    trained = []
    for home, tables in [(hgt, [shard(whole, "range") for whole in wholes]), (torch.nn, wholes)]:
        bags = [home.EmbeddingBag.from_pretrained(table, freeze=False) for table in tables]
        model = torch.nn.ModuleList(bags).to(DEVICE)
        sum(bag(ids.to(DEVICE)).square().sum() for bag in model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        (hgt.optim if home is hgt else torch.optim).Adagrad(model.parameters(), lr=1).step()
        trained.append(model.state_dict())
    if RANK == 0:
        hg.FeatureStore.create(FOLDER / "checkpoint")
    dist.barrier()
    hgt.save(trained[0], store := hg.FeatureStore.open(FOLDER / "checkpoint"))
    for name, expected in trained[1].items():
        torch.testing.assert_close(torch.tensor(store[name][:]), expected.cpu())


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def files():
    whole = table_of((1001, 300)).numpy()
    if RANK == 0:
        np.save(FOLDER / "x.npy", whole)
        np.savez_compressed(FOLDER / "x.npz", x=whole, y=whole[:1])
    dist.barrier()
    # The code that this runs may have to be read from disk too.
    ShardedTensor.open(FOLDER / "x.npy")
    for partition in PARTITIONS:
        before = bytes_read()
        table = ShardedTensor.open(FOLDER / "x.npy", partition=partition)
        if partition == "range":
            assert bytes_read() - before < whole.nbytes / RANKS + 200_000
        assert abs(len(table.local) - 1001 / RANKS) < 1
        assert isinstance(rows := table[np.arange(1001)], np.ndarray)
        assert np.array_equal(rows, whole)
        table[[RANK]] = whole[7]
        assert np.array_equal(table[range(RANKS)], whole[[7] * RANKS])
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            table = ShardedTensor.open(FOLDER / "x.npz", partition=partition, key="x")
        assert any("cannot be read in parts" in str(warning.message) for warning in seen)
        assert np.array_equal(table[np.arange(1001)], whole)
    assert np.array_equal(np.load(FOLDER / "x.npy"), whole)


def disagreements_raise_on_every_rank():
    with raises(FileNotFoundError, "gone") if LAST else raises(RuntimeError, "gone"):
        ShardedTensor.open(FOLDER / ("gone.npy" if LAST else "x.npy"))
    with raises(ValueError, "partition must be"):
        ShardedTensor(torch.zeros(3), partition="hash")
    table = shard(table_of((30, 3)), "range")
    if RANKS > 1:
        with raises(ValueError, "the same partition, dtype and row shape"):
            ShardedTensor(torch.zeros(3, 1 + RANK))
        with raises(ValueError, "by remainder"):
            ShardedTensor(torch.zeros(1 + RANK), partition="remainder")
        with raises(RuntimeError, "index_add_"):
            table.index_add_([0], 1.0) if LAST else table[[0]]
    if LAST:
        table.close()
    with raises(ValueError, "closed") if LAST else raises(RuntimeError, f"rank {RANKS - 1} failed"):
        table[[0, 29]]


def a_group_of_some_ranks():
    members = list(range(RANKS))[-2:]
    group, whole = dist.new_group(members), table_of((10, 2))
    with nullcontext() if RANK in members else raises(ValueError, "not in the group"):
        table = ShardedTensor(whole.tensor_split(len(members))[RANK - members[0]], group)
        assert_same(table[[9, 0]], whole[[9, 0]])


def the_last_rank_is_lost(how):
    group = dist.new_group(timeout=timedelta(seconds=5))
    table = ShardedTensor(torch.zeros(5, 2), group)
    dist.barrier()
    if not LAST:
        with raises(RuntimeError, ""):
            table[[0, len(table) - 1]]
        (FOLDER / f"raised-{RANK}").touch()
    while LAST and how == "hang" and len(list(FOLDER.glob("raised-*"))) < RANKS - 1:
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    store = dist.FileStore(str(FOLDER / "store"), RANKS)
    timeout = timedelta(seconds=60)
    dist.init_process_group(BACKEND, store=store, rank=RANK, world_size=RANKS, timeout=timeout)
    if sys.argv[5:]:
        the_last_rank_is_lost(sys.argv[5])
    gathers()
    bounds()
    mistakes_raise_on_their_own_rank()
    writes()
    repeats_cross_once()
    modules_train_and_save()
    files()
    disagreements_raise_on_every_rank()
    a_group_of_some_ranks()
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {RANK} of {RANKS} passed on {BACKEND}")
