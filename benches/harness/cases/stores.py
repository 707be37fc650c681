"""Stores, and tables that are shared or stay on disk. TMPDIR must be on the disk to measure."""

import itertools
import multiprocessing
import os
import resource
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hostgather as hg

from ..bench import Bench
from ..case import Call, Race, case
from ..inputs import MIB, Rows
from ..machine import memory_bytes

WIDTH = 128


def save_durably(path: Path, array: Rows) -> Path:
    with path.open("wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())
    return path


def save_atomically(path: Path, array: Rows) -> Path:
    """What a store promises: after a crash the file is whole or absent, and once saved it stays."""
    save_durably(path.with_suffix(".new"), array).rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
    return path


@case(gib=[0.45])
def save(bench: Bench, gib: float) -> Race:
    """Saving {gib} GiB to a store"""
    folder, array = bench.folder(), bench.table(WIDTH, gib=gib)[1].numpy()
    store = hg.FeatureStore.create(folder / "store")
    numpys = Call(lambda _: save_durably(folder / "a.npy", array), read=np.load)
    return Race(
        ours=Call(lambda _: store.update(x=array), read=lambda _: np.asarray(store["x"])),
        peers={"`np.save` and `fsync`": numpys},
        nbytes=array.nbytes,
    )


def saved_both_ways(bench: Bench, gib: float) -> tuple[Path, Path]:
    """One table, as "x" in a store and as a .npy file."""
    folder, array = bench.folder(), bench.table(WIDTH, gib=gib)[1].numpy()
    hg.FeatureStore.create(folder / "store")["x"] = array
    return folder / "store", save_durably(folder / "a.npy", array)


@case(gib=[0.45])
def load(bench: Bench, gib: float) -> Race:
    """Loading {gib} GiB from a store, with its checksum checked"""
    store, file = saved_both_ways(bench, gib)
    ours = Call(lambda _: hg.FeatureStore.open(store, residency="load")["x"], read=np.asarray)
    np.savez(archive := file.with_suffix(".npz"), x=np.load(file, mmap_mode="r"))
    peers = {
        "`np.load` of a .npz, which has a checksum too": lambda _: np.load(archive)["x"],
        "`np.load` of a .npy": lambda _: np.load(file),
    }
    return Race(ours, peers, nbytes=file.stat().st_size)


@case(gib=[0.45])
def verify(bench: Bench, gib: float) -> Race:
    """Checking {gib} GiB against its checksum"""
    store, file = saved_both_ways(bench, gib)
    recorded = zlib.crc32(np.load(file, mmap_mode="r"))

    def check(_: None) -> bool:
        hg.FeatureStore.open(store).verify()
        return True

    peers = {"`zlib.crc32`": lambda _: zlib.crc32(np.load(file, mmap_mode="r")) == recorded}
    return Race(check, peers, nbytes=file.stat().st_size)


@case(rows=[100, 200_000])
def append(bench: Bench, rows: int) -> Race:
    """Appending {rows:,} rows of 512 bytes to a stored table"""
    folder, array = bench.folder(), np.ones((bench.size(rows, 10), WIDTH), np.float32)
    store, shards = hg.FeatureStore.create(folder / "store"), itertools.count()
    store["x"] = array
    last_rows = np.arange(-len(array), 0)

    def free_pages(_: None) -> None:
        """In a virtual machine, a page that was never used costs more than the write that fills it.
        Freeing some first keeps that cost from falling on whichever call happens to meet them."""
        np.empty(2 * array.nbytes, np.uint8).fill(1)

    def one_more_shard(save: Callable[[Path, Rows], Path]) -> Call:
        return Call(lambda _: save(folder / f"{next(shards)}.npy", array), free_pages, np.load)

    return Race(
        ours=Call(lambda _: store.append("x", array), free_pages, lambda _: store["x"][last_rows]),
        peers={
            "`np.save` of one more shard, synced and renamed": one_more_shard(save_atomically),
            "`np.save` and `fsync` alone, which a crash can tear": one_more_shard(save_durably),
        },
        nbytes=array.nbytes,
    )


@case(tables=[10, 5000])
def save_one_more(bench: Bench, tables: int) -> Race:
    """Saving a small table in a store of {tables:,}"""
    folder, array = bench.folder(), np.ones((10, WIDTH), np.float32)
    store, numbers = hg.FeatureStore.create(folder / "store"), itertools.count()
    store.update({f"t{number}": array for number in range(bench.size(tables, 10))})

    def save(_: None) -> str:
        store[name := f"new{next(numbers)}"] = array
        return name

    numpys = Call(lambda _: save_atomically(folder / f"{next(numbers)}.npy", array), read=np.load)
    ours = Call(save, read=lambda name: store[name][:])
    return Race(ours, {"`np.save`, synced and renamed": numpys})


@case(tables=[500, 5000])
def open_many(bench: Bench, tables: int) -> Race:
    """Opening a store of {tables:,} tables, and reading a row of each"""
    folder, numbers = bench.folder(), range(bench.size(tables, 10))
    arrays: Any = {f"t{number}": np.full(4, number) for number in numbers}
    hg.FeatureStore.create(folder / "store").update(arrays)
    np.savez(folder / "a.npz", **arrays)
    for name, array in arrays.items():
        np.save(folder / name, array)
    # NumPy holds a descriptor for each file that it maps.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    bench.cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

    def first_rows(tables: Any) -> list[Any]:
        return [tables[name][[0]] for name in arrays]

    def map_each(_: None) -> list[Any]:
        return first_rows({name: np.load(folder / f"{name}.npy", "r") for name in arrays})

    return Race(
        ours=lambda _: first_rows(hg.FeatureStore.open(folder / "store")),
        peers={
            "`np.load(mmap_mode=)` of a .npy each": map_each,
            "`np.load` of a .npz, which keeps none open": lambda _: first_rows(
                np.load(folder / "a.npz")
            ),
        },
    )


@case(files=[64], ids=[200_000])
def several_files(bench: Bench, files: int, ids: int) -> Race:
    """Gathering {ids:,} rows of 512 bytes from {files} mapped files"""
    folder, array = bench.folder(), bench.table(WIDTH, gib=0.45)[1].numpy()
    paths = [folder / f"part-{number}.npy" for number in range(files)]
    for path, part in zip(paths, np.array_split(array, files), strict=True):
        np.save(path, part)
    np.save(folder / "whole.npy", array)
    table, whole = hg.open(paths), np.load(folder / "whole.npy", mmap_mode="r")
    draw = bench.ids(len(array), ids)
    peers = {"`take` from one mapped file": lambda ids: whole.take(ids, 0)}
    return Race(table.gather, peers, lambda: draw().numpy())


@case(gib=[2], ids=[2000])
def on_disk(bench: Bench, gib: float, ids: int) -> Race:
    """Gathering {ids:,} rows of 512 bytes from a file of {gib} GiB that is not in the page cache"""
    path = save_durably(bench.folder() / "a.npy", bench.table(WIDTH, gib=gib)[1].numpy())
    bench.forget()
    table = hg.open(path, residency="disk", disk_cache_bytes=16 * MIB)
    draw = bench.ids(len(table), ids)

    def evict(ids: Any) -> Any:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return ids.numpy()

    numpys = Call(lambda ids: np.load(path, mmap_mode="r")[ids], evict)
    return Race(Call(table.gather, evict), {"`np.load(mmap_mode=)`": numpys}, draw)


def hold_table(path: Path, residency: str, line: Any) -> None:
    line.send(line.recv())
    line.recv()
    table = hg.open(path, residency=residency)
    for ids in np.array_split(np.arange(0, len(table), 8), 1000):
        table.gather(ids)
    line.send(None)
    line.recv()


@case(gib=[0.5], residency=["load", "shared"], processes=[4])
def memory_of_processes(bench: Bench, gib: float, residency: str, processes: int) -> str:
    """The memory of {processes} processes that open one table with `residency="{residency}"`"""
    array, forking = bench.table(WIDTH, gib=gib)[1].numpy(), multiprocessing.get_context("fork")
    path = save_durably(bench.folder() / "a.npy", array)
    lines, theirs = zip(*(forking.Pipe() for _ in range(processes)), strict=True)
    users = [forking.Process(target=hold_table, args=(path, residency, line)) for line in theirs]
    for user, line in zip(users, theirs, strict=True):
        user.start()
        line.close()
        bench.cleanup.callback(user.join)
        bench.cleanup.callback(user.kill)

    def size_after_next_stage() -> int:
        for line in lines:
            line.send(None)
        for line in lines:
            line.recv()
        return sum(memory_bytes("Pss", f"/proc/{user.pid}/smaps_rollup") for user in users)

    idle = size_after_next_stage()
    return f"{(size_after_next_stage() - idle) / array.nbytes:.2f} times the table"
