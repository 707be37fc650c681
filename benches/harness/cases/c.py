"""The C API, beside loops written by hand with OpenMP. Both are in `harness/c`, and take one ctypes call."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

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


def race(bench: Bench, job: str, width: int, count: int, length: int = 1, tables: int = 1) -> Race:
    """`count` ids, of which none repeats, in bags or batches of `length`."""
    code, (_, tensor) = compiled(), bench.table(width)
    rows_out = {"pool": count // length, "collection": count // length, "epoch": length}
    values = fill(from_dlpack(hg.zeros((rows_out.get(job, count), width), torch.float32)))
    state = from_dlpack(hg.zeros((len(tensor),), torch.float32))
    addresses = tensor.data_ptr(), len(tensor), width, values.data_ptr(), state.data_ptr()
    work = ctypes.byref(Work(*addresses, count, length, tables))
    code.library_open(work)
    # The addresses in `work` keep nothing alive, so this holds their tensors until the end.
    bench.cleanup.callback(lambda *_: code.library_close(), values, state)

    def call(side: str) -> Call:
        def prepare(ids: torch.Tensor) -> ctypes.Array[ctypes.c_int64]:
            return (ctypes.c_int64 * count).from_buffer(ids.numpy().data)

        def read(_: int) -> torch.Tensor:
            answer = values.clone()
            # So that a side that writes nothing does not pass with the other's answer.
            values.zero_()
            return answer

        return Call(functools.partial(getattr(code, f"{side}_{job}"), work), prepare, read)

    return Race(
        ours=call("library"),
        peers={"a loop by hand": call("by_hand")},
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
