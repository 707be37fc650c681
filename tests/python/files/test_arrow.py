"""Arrow IPC, Feather and Parquet."""

import os
import re
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def ipc(new, compression=None, rows=None):
    def write(table, path):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with new(path, table.schema, options=options) as writer:
            writer.write_table(table, rows)

    return write


WRITERS = {
    "file": ipc(pa.ipc.new_file),
    "lz4": ipc(pa.ipc.new_file, "lz4", 16),
    "zstd stream": ipc(pa.ipc.new_stream, "zstd", 7),
    "parquet": pq.write_table,
    "groups": lambda table, path: pq.write_table(table, path, 7, compression="zstd"),
    "polars ipc": lambda table, path: pl.from_arrow(table).write_ipc(path),
    "polars parquet": lambda table, path: pl.from_arrow(table).write_parquet(path),
}
every_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_writer
def test_list_columns(hg, x, write):
    f32 = pa.float32()
    for kind in [pa.list_(f32, 6), pa.list_(f32), pa.large_list(f32)]:
        text = [str(row) for row in x]
        others = {"text": text, "tags": [[t] for t in text], "info": [{"a": 1}] * 50}
        write(pa.table({**others, "emb": pa.array(x.tolist(), kind)}), "a.any")
        hg.check(x, "a.any")
    cube = x.reshape(50, 2, 3) > 0
    write(pa.table({"emb": cube.tolist(), "id": range(50)}), "a.any")
    hg.check(cube, "a.any", "--key", "emb")
    hg.check(np.arange(50), "a.any", "--key", "id")
    hg.refuses('"emb", "id"', "a.any")


@every_writer
def test_number_columns(hg, x, write):
    frame = pd.DataFrame(x, columns=list("abcdef"))
    write(pa.table(frame), "a.any")
    hg.check(x, "a.any")
    hg.check(x[:, [4, 1]], "a.any", "--columns", "e,b")
    frame["n"] = range(50)
    write(pa.table(frame), "a.any")
    hg.check(frame.to_numpy(), "a.any")
    frame["n"] += 2**53
    write(pa.table(frame), "a.any")
    hg.refuses('"n", row 1: 9007199254740993 is not exact', "a.any")


@every_writer
def test_nulls_ragged_rows_and_truncation(hg, x, write):
    for row, cause in [(None, "a value is null"), ([None] * 6, "a value is null"), ([1], "ragged")]:
        write(pa.table({"emb": [*x[:33].tolist(), row, *x[34:].tolist()]}), "a.any")
        hg.refuses(f'column "emb", row 33: {cause}', "a.any")
    os.truncate("a.any", os.path.getsize("a.any") - 30)
    hg.refuses("truncated", "a.any")


def test_one_plain_batch_maps_in_place(hg, x):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(x.reshape(50, 2, 3))
    table = pa.table({"id": range(50), "emb": x.tolist(), "tensor": tensors}).slice(3)
    WRITERS["file"](table, "a.arrow")
    hg.check(x[3:].astype(float), "a.arrow", "--key", "emb", "--residency", "map")
    hg.check(x[3:].reshape(-1, 2, 3), "a.arrow", "--key", "tensor", "--residency", "map")
    WRITERS["lz4"](table, "a.arrow")
    hg.refuses("compressed", "a.arrow", "--key", "emb", "--residency", "map")


@pytest.mark.parametrize("kind", [pa.ListViewArray, pa.LargeListViewArray])
def test_list_views_in_any_order(hg, x, kind):
    views = kind.from_arrays(np.arange(50)[::-1] * 6, [6] * 50, x.ravel())
    WRITERS["lz4"](pa.table({"emb": views}), "a.arrow")
    hg.check(x[::-1], "a.arrow")


def test_overlapping_list_views(hg):
    def write(innermost, length, levels):
        for count in [length] * (levels - 1) + [1]:
            innermost = pa.ListViewArray.from_arrays([0] * count, [length] * count, innermost)
        WRITERS["file"](pa.table({"emb": innermost}), "a.arrow")

    for values in [np.arange(3), np.arange(3) == 1]:
        write(values, 3, 3)
        hg.check(np.tile(values, (1, 3, 3, 1)), "a.arrow")
    for innermost in [np.zeros(3000), pa.array([[]] * 3000, pa.list_(pa.int8()))]:
        write(innermost, 3000, 4)
        hg.refuses("list views of shape [3000, 3000, 3000, 3000", "a.arrow")


def test_the_index_of_pandas_is_no_feature(hg, x):
    pd.DataFrame(x, columns=list("abcdef"), index=np.arange(50) ** 2).to_parquet("a.parquet")
    hg.check(x, "a.parquet")


def test_shards_in_natural_order(hg, x):
    os.mkdir("set")
    for number, part in enumerate([x[:0], *np.array_split(x, 12)]):
        emb = pa.array(part.tolist(), pa.list_(pa.float32()))
        pq.write_table(pa.table({"emb": emb}), f"set/part-{number}.parquet")
    hg.check(x, "set")
    hg.json("import", *sorted(f"set/{name}" for name in os.listdir("set")), "-o", "store")
    hg.check(x, "store", "--key", "set")
    pq.write_table(pa.table({"emb": [[1.0]]}), "set/part-13.parquet")
    hg.refuses("part-13.parquet: its rows are float64 [1]", "set")


@pytest.mark.parametrize("write", [WRITERS["parquet"], WRITERS["lz4"]])
def test_deep_nesting_is_refused(hg, write):
    kind = pa.int8()
    for _ in range(40):
        kind = pa.list_(kind)
    write(pa.table({"deep": pa.array([[]], kind)}), "a.any")
    hg.refuses("no column holds numbers", "a.any")


def test_a_list_column_past_two_billion_elements(hg):
    block = np.arange(4096 * 1024).astype(np.int8)
    table = pa.table({"emb": pa.FixedSizeListArray.from_arrays(block, 1024)})
    pq.write_table(pa.concat_tables([table] * 513), "a.parquet", 513 * 4096)
    hg.check(block.reshape(-1, 1024), "a.parquet", ids=[0, -1])


def test_threads_share_a_large_row_group(hg, monkeypatch):
    monkeypatch.setenv("HOSTGATHER_NUM_THREADS", "7")
    values = np.arange(13_001 * 160 * 2.0)
    for gap in (None, 20_000 * 160):
        items = pa.array(values, mask=values == gap)
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(items, 160)})
        pq.write_table(table, "a.parquet", 13_001)
        if gap:
            hg.refuses("row 20000", "a.parquet")
        else:
            hg.check(values.reshape(-1, 160), "a.parquet")


def test_a_large_group_of_deltas_that_wrap(hg, monkeypatch):
    monkeypatch.setenv("HOSTGATHER_NUM_THREADS", "2")
    values = np.arange(2_200_001, dtype=np.uint32) * np.uint32(2654435761)
    options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    pq.write_table(pa.table({"x": values}), "a.parquet", len(values), **options)
    hg.check(values, "a.parquet", ids=[0, 1_100_000, -1])


def stream_of(*lengths):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pa.schema({"x": pa.int64()})) as writer:
        for length in lengths:
            writer.write_batch(pa.record_batch({"x": np.arange(length)}))
    return sink.getvalue().to_pybytes()


def test_no_batch_of_a_stream_is_dropped_in_silence(hg):
    end_mark, length = 8, struct.pack("<q", 77)
    for cause, damaged in [
        ("several streams", stream_of(2) + stream_of(3)),
        ("is no batch, but Schema", stream_of(2)[:-end_mark] + stream_of(3)),
        ("is damaged", stream_of(2, 77).replace(length, bytes(8), 1)),
    ]:
        Path("x.arrows").write_bytes(damaged)
        hg.refuses(cause, "x.arrows")


def test_a_footer_that_names_a_batch_twice(hg):
    ipc(pa.ipc.new_file, rows=2)(pa.table({"x": [1, 2, 3, 4]}), "x.arrow")
    whole = Path("x.arrow").read_bytes()
    starts = [found.start() for found in re.finditer(b"\xff{4}", whole)]
    first, second = (struct.pack("<q", start) for start in starts[1:3])
    before, _, after = whole.rpartition(second)
    Path("x.arrow").write_bytes(before + first + after)
    hg.refuses("names a batch twice", "x.arrow")


@pytest.mark.parametrize("rows", [1000, 50_000])
def test_the_checksum_of_a_compressed_buffer_is_checked(hg, rows):
    values = np.random.default_rng(0).integers(2**62, size=rows)
    # Polars writes checksums, and pyarrow does not.
    pl.DataFrame({"x": values}).write_ipc("x.arrow", compression="lz4")
    hg.check(values, "x.arrow", ids=[0, rows - 1])
    whole = bytearray(Path("x.arrow").read_bytes())
    whole[whole.index(values[rows // 2].tobytes())] ^= 1
    Path("x.arrow").write_bytes(whole)
    hg.refuses("Checksum", "x.arrow")
