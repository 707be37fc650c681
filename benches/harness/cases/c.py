"""The C API, beside loops written by hand with OpenMP. Both are in `harness/c`, and take one ctypes call."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import hostgather as hg

from ..bench import Bench
from ..built import built
from ..case import Call, Race, case
from ..inputs import fill

SOURCES = Path(__file__).parents[1] / "c"
HEADERS = Path(__file__).parents[3] / "ffi/c/include"
WIDTH, IDS = [100], [32, 1000, 100_000]
BY_HAND = "a loop by hand"
WRITERS = ["write", "index_add", "step"]


class Work(ctypes.Structure):
    """As in work.h."""

    _fields_ = (
        ("table", ctypes.c_void_p),
        ("rows", ctypes.c_size_t),
        ("width", ctypes.c_size_t),
        ("values", ctypes.c_void_p),
        ("state", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("length", ctypes.c_size_t),
        ("tables", ctypes.c_size_t),
    )


@functools.cache
def compiled() -> ctypes.CDLL:
    library = built("libhostgather_c.so")
    # Loaded first, since the file's name is not the one that the linker records.
    ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC"]
        output, sources = f"{folder}/work.so", SOURCES.glob("*.c")
        subprocess.run(
            ["cc", *flags, "-I", HEADERS, *sources, library, "-lm", "-o", output], check=True
        )
        return ctypes.CDLL(output)


def address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def opened(bench: Bench, tensor: torch.Tensor, values: torch.Tensor, *sizes: int) -> Any:
    """A `work` over the tensors, for which the library's handles stay open until the case ends."""
    state = from_dlpack(hg.zeros((len(tensor),), torch.float32))
    work = Work(tensor.data_ptr(), *tensor.shape, values.data_ptr(), state.data_ptr(), *sizes)
    compiled().library_open(ctypes.byref(work))
    # The addresses in `work` keep nothing alive, so this holds their tensors until the end.
    bench.cleanup.callback(lambda *_: compiled().library_close(), values, state)
    return ctypes.byref(work)


def call(function: Any, work: Any, values: torch.Tensor) -> Call:
    def read(_: int) -> torch.Tensor:
        answer = values.clone()
        # So that a side that writes nothing does not pass with the other's answer.
        values.zero_()
        return answer

    return Call(functools.partial(function, work), as_c_array, read)


def as_c_array(ids: torch.Tensor) -> Any:
    return (ctypes.c_int64 * len(ids)).from_buffer(ids.numpy().data)


def new_values(rows: int, width: int) -> torch.Tensor:
    return fill(from_dlpack(hg.zeros((rows, width), torch.float32)))


def race(bench: Bench, job: str, width: int, count: int, length: int = 1, tables: int = 1) -> Race:
    """`count` ids, of which none repeats, in bags or batches of `length`."""
    code, (_, tensor) = compiled(), bench.table(width)
    rows_out = {"pool": count // length, "collection": count // length, "epoch": length}
    values = new_values(rows_out.get(job, count), width)
    work = opened(bench, tensor, values, count, length, tables)
    return Race(
        ours=call(getattr(code, f"library_{job}"), work, values),
        peers={BY_HAND: call(getattr(code, f"by_hand_{job}"), work, values)},
        inputs=lambda: torch.from_numpy(
            bench.random.choice(len(tensor) // tables, count, replace=tables > 1)
        ),
        writes=tensor if job in WRITERS else None,
        tolerance=1e-5,
        nbytes=count * tensor[0].nbytes,
    )


@case(width=WIDTH, ids=IDS)
def gather(bench: Bench, width: int, ids: int) -> Race:
    """`hg_table_gather`, {ids:,} rows of {width} float32"""
    return race(bench, "gather", width, bench.size(ids))


@case(width=WIDTH, bags=[4, 5000], length=[10])
def pool(bench: Bench, width: int, bags: int, length: int) -> Race:
    """`hg_table_gather_pooled`, {bags:,} bags of {length}"""
    return race(bench, "pool", width, bench.size(bags, 5) * length, length)


@case(width=WIDTH, tables=[26], bags=[4, 1000], length=[2])
def collection(bench: Bench, width: int, tables: int, bags: int, length: int) -> Race:
    """`hg_collection_gather_pooled`, {tables} tables, {bags:,} bags of {length}"""
    return race(bench, "collection", width, tables * bench.size(bags, 5) * length, length, tables)


@case(width=WIDTH, batches=[100], batch=[64, 5000])
def epoch(bench: Bench, width: int, batches: int, batch: int) -> Race:
    """Making a loader and taking its {batches} batches of {batch:,} rows"""
    batch = bench.size(batch, 3)
    return race(bench, "epoch", width, batches * batch, batch)


@case(width=WIDTH, job=["write", "index_add"], ids=IDS)
def write(bench: Bench, width: int, job: str, ids: int) -> Race:
    """`hg_table_{job}`, {ids:,} rows"""
    return race(bench, job, width, bench.size(ids))


@case(width=WIDTH, ids=IDS)
def step(bench: Bench, width: int, ids: int) -> Race:
    """`hg_optimizer_step` of row-wise Adagrad, {ids:,} rows"""
    return race(bench, "step", width, bench.size(ids))


@case(width=WIDTH, table=["fixed", "growing"], ids=[32, 100_000])
def raw_ids(bench: Bench, width: int, table: str, ids: int) -> Race:
    """{ids:,} rows by raw id, from a {table} table"""
    code, (_, tensor), count = compiled(), bench.table(width), bench.size(ids)
    values = new_values(count, width)
    work = opened(bench, tensor, values, count, 1, 1)
    of_rows = torch.from_numpy(1 + bench.random.choice(1 << 62, len(tensor), replace=False))
    code.raw_ids_open(work, address(of_rows))
    bench.cleanup.callback(code.raw_ids_close)
    rows = bench.ids(len(tensor), count)
    return Race(
        ours=call(getattr(code, f"library_{table}"), work, values),
        peers={BY_HAND: call(code.by_hand_lookup, work, values)},
        inputs=lambda: of_rows[rows()],
    )


@case(seeds=[32, 2000])
def sample(bench: Bench, seeds: int) -> Race:
    """`hg_sampler_sample`, from {seeds:,} of 2,000,000 nodes with fan-outs of 10 and 5"""
    code, nodes, degree, count = compiled(), bench.size(2_000_000, 1000), 12, bench.size(seeds)
    ends = torch.randint(nodes, (nodes * degree,)), torch.arange(nodes).repeat_interleave(degree)
    code.sampling_open(ctypes.c_size_t(nodes), ctypes.c_size_t(degree), *map(address, ends))
    bench.cleanup.callback(lambda _: code.sampling_close(), ends)
    ours, by_hand = (
        Call(functools.partial(function, ctypes.c_size_t(count)), as_c_array)
        for function in (code.library_sample, code.by_hand_sample)
    )
    return Race(
        ours,
        {BY_HAND: by_hand},
        lambda: torch.from_numpy(bench.random.choice(nodes, count, replace=False)),
    )


@case(width=WIDTH, gib=[0.01, 0.45])
def save(bench: Bench, width: int, gib: float) -> Race:
    """`hg_store_insert` of {gib} GiB"""
    code, (_, tensor), folder = compiled(), bench.table(width, gib=gib), bench.folder()
    work, store, file = opened(bench, tensor, tensor, 0, 1, 1), folder / "store", folder / "rows"
    hg.FeatureStore.create(store)
    return Race(
        Call(
            lambda _: code.library_save(bytes(store)),
            read=lambda _: hg.FeatureStore.open(store)["x"][:],
        ),
        {
            "`fwrite` and `fsync`": Call(
                lambda _: code.by_hand_save(work, bytes(file)),
                read=lambda _: np.fromfile(file, np.float32).reshape(-1, width),
            )
        },
        nbytes=tensor.nbytes,
    )
