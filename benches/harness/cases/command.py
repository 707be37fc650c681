"""The command, beside a few lines of Python. Each is timed as a whole process, on warm files."""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import hostgather as hg

from ..bench import Bench
from ..built import built
from ..case import Call, Function, Race, case
from .files import WIDTH, as_columns, floats

# What the script that pip installs does.
FROM_PIP = "import sys, _hostgather_command as command; sys.exit(command.main())"
# An import is on the disk when it returns, so its peers' files must be too.
SAVE = """
import os, numpy as np
def save(name, array):
    with open(name, 'wb') as file: np.save(file, array); file.flush(); os.fsync(file.fileno())
"""


def process(folder: Path, arguments: list[Any], read: Function) -> Call:
    """Runs in `folder`, without the store and the array that the last run left there."""

    def clear(_: None) -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out.npy").unlink(missing_ok=True)

    return Call(lambda _: subprocess.check_output(arguments, cwd=folder), clear, read)


def ours(folder: Path, words: str, read: Function, installer: str = "cargo") -> Call:
    program = [built("hostgather")] if installer == "cargo" else [sys.executable, "-c", FROM_PIP]
    return process(folder, [*program, *words.split()], read)


def python(folder: Path, code: str, read: Function) -> Call:
    return process(folder, [sys.executable, "-c", code], read)


def importing(folder: Path, words: str, code: str) -> Race:
    """Our table `a` must equal the peer's out.npy."""
    return Race(
        ours(folder, f"import {words} -o out", lambda _: hg.open(folder / "out", key="a")[:]),
        {"pyarrow": python(folder, SAVE + code, lambda _: np.load(folder / "out.npy"))},
    )


def saved_table(bench: Bench, gib: float) -> tuple[Path, int]:
    """A folder with a.npy, and its number of rows."""
    folder, table = bench.folder(), bench.table(WIDTH, gib=gib)[1]
    np.save(folder / "a.npy", table.numpy())
    return folder, len(table)


@case(gib=[0.5], ids=[100, 300_000], installer=["cargo", "pip"])
def gather(bench: Bench, gib: float, ids: int, installer: str) -> Race:
    """`gather`, {ids:,} rows of a .npy of {gib} GiB into another, installed by {installer}"""
    folder, rows = saved_table(bench, gib)
    np.save(folder / "ids.npy", bench.ids(rows, ids)().numpy())
    code = "import numpy as np; np.save('out.npy', np.load('a.npy', 'r')[np.load('ids.npy')])"

    def read(_: bytes) -> Any:
        return np.load(folder / "out.npy")

    words = "gather a.npy --ids ids.npy -o out.npy"
    return Race(ours(folder, words, read, installer), {"NumPy": python(folder, code, read)})


@case(rows=[100, 100_000])
def import_csv(bench: Bench, rows: int) -> Race:
    """`import`, a .csv of {rows:,} by 128 floats"""
    folder = bench.folder()
    pa.csv.write_csv(as_columns(floats(bench, rows)), folder / "a.csv")
    code = f"""import pyarrow as pa, pyarrow.csv as csv
types = csv.ConvertOptions(column_types={{f'c{{at}}': pa.float32() for at in range({WIDTH})}})
table = csv.read_csv('a.csv', convert_options=types).combine_chunks()
save('out.npy', np.asarray(table.to_batches()[0].to_tensor()))"""
    return importing(folder, "a.csv --dtype float32", code)


@case(rows=[100, 500_000])
def import_parquet(bench: Bench, rows: int) -> Race:
    """`import`, Parquet of {rows:,} lists of 128 floats"""
    folder, values = bench.folder(), floats(bench, rows)
    table = pa.table({"a": pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)})
    pa.parquet.write_table(table, folder / "a.parquet", 100_000)
    code = f"""import pyarrow.parquet as parquet
lists = parquet.ParquetFile('a.parquet').read()['a'].combine_chunks()
save('out.npy', np.from_dlpack(lists.flatten()).reshape(-1, {WIDTH}))"""
    return importing(folder, "a.parquet", code)


@case(edges=[1000, 5_000_000])
def import_edges(bench: Bench, edges: int) -> Race:
    """`import --edges`, {edges:,} pairs of raw integer ids"""
    folder, edges = bench.folder(), bench.size(edges)
    ends = bench.random.integers(edges // 10, size=(2, edges)) * 7919
    pa.csv.write_csv(pa.table({"src": ends[0], "dst": ends[1]}), folder / "a.csv")
    code = """import pyarrow as pa, pyarrow.csv as csv
pairs = np.asarray(csv.read_csv('a.csv').combine_chunks().to_batches()[0].to_tensor()).ravel()
coded = pa.Array.from_buffers(pa.int64(), len(pairs), [None, pa.py_buffer(pairs)]).dictionary_encode()
save('out.npy', np.from_dlpack(coded.indices).astype(np.int64).reshape(-1, 2))
save('nodes.npy', np.from_dlpack(coded.dictionary))"""
    return importing(folder, "--edges a.csv", code)


@case(gib=[0.5])
def info(bench: Bench, gib: float) -> Race:
    """`info`, a .npy of {gib} GiB"""
    folder, _ = saved_table(bench, gib)
    code = "import numpy as np; print(list(np.load('a.npy', 'r').shape))"
    return Race(
        ours(folder, "info a.npy --json", lambda text: json.loads(text)["tables"][0]["shape"]),
        {"NumPy": python(folder, code, json.loads)},
    )


@case(gib=[0.001, 0.5])
def verify(bench: Bench, gib: float) -> Race:
    """`verify`, a store of {gib} GiB"""
    folder, table = bench.folder(), bench.table(WIDTH, gib=gib)[1].numpy()
    hg.FeatureStore.create(folder / "store")["a"] = table
    table.tofile(folder / "a.bin")
    code = f"""import mmap, zlib
with open('a.bin', 'rb') as file: data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(int(zlib.crc32(data) == {zlib.crc32(table.data)}))"""
    return Race(
        ours(folder, "verify store --json", lambda text: int(json.loads(text)["ok"])),
        {"`zlib.crc32`": python(folder, code, int)},
        expected=lambda _: 1,
    )
