"""Reading files from a warm cache into one array, beside NumPy and pyarrow."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import hostgather as hg

from ..bench import Bench
from ..case import Call, Function, Race, case
from ..inputs import Rows

WIDTH = 128


def floats(bench: Bench, rows: int) -> Rows:
    return bench.random.standard_normal((bench.size(rows), WIDTH), np.float32)


def as_columns(rows: Rows) -> Any:
    return pa.table({f"c{at}": rows[:, at] for at in range(WIDTH)})


def side_by_side(table: Any) -> Rows:
    return np.asarray(table.combine_chunks().to_batches()[0].to_tensor())


def loading(path: Path, peer: str, read: Function, **options: Any) -> Race:
    ours = Call(lambda path: hg.open(path, residency="load", **options), read=np.asarray)
    return Race(ours, {peer: read}, lambda: path)


@case(gib=[0.5])
def npy(bench: Bench, gib: float) -> Race:
    """Loading a .npy of {gib} GiB"""
    path = bench.folder() / "a.npy"
    np.save(path, bench.table(WIDTH, gib=gib)[1].numpy())
    return loading(path, "`np.load`", np.load)


@case(name=[".csv", ".csv.gz"], rows=[32_768])
def csv(bench: Bench, name: str, rows: int) -> Race:
    """A {name} of {rows:,} by 128 floats"""
    path = bench.folder() / f"a{name}"
    pa.csv.write_csv(as_columns(floats(bench, rows)), path)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=1))
    types = pa.csv.ConvertOptions(column_types={f"c{at}": pa.float32() for at in range(WIDTH)})
    return loading(
        path,
        "pyarrow",
        lambda path: side_by_side(pa.csv.read_csv(path, convert_options=types)),
        dtype="float32",
    )


@case(groups=[1, 8], rows=[262_144])
def parquet_lists(bench: Bench, groups: int, rows: int) -> Race:
    """Parquet, {rows:,} lists of 128 floats, row groups: {groups}"""
    path, values = bench.folder() / "a.parquet", floats(bench, rows)
    table = pa.table({"emb": pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)})
    pa.parquet.write_table(table, path, len(values) // groups)

    def read(path: Path) -> Any:
        lists = pa.parquet.read_table(path)["emb"].combine_chunks()
        return lists.flatten().to_numpy().reshape(-1, WIDTH)

    return loading(path, "pyarrow", read)


@case(rows=[262_144])
def parquet_columns(bench: Bench, rows: int) -> Race:
    """Parquet, {rows:,} rows of 128 columns"""
    path = bench.folder() / "a.parquet"
    pa.parquet.write_table(as_columns(floats(bench, rows)), path)
    return loading(path, "pyarrow", lambda path: side_by_side(pa.parquet.read_table(path)))
