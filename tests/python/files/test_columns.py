"""Categories, times, missing values and damage in Arrow and Parquet columns."""

import datetime
import decimal
from base64 import b64encode
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_arrow import WRITERS, every_writer, ipc

NAN = np.nan


@every_writer
def test_categories_of_numbers_are_their_values(hg, write):
    kinds = np.array([3, 7, 3, 9] * 5)
    write(pa.table({"kind": pa.array(kinds).dictionary_encode(), "size": kinds / 2}), "a.any")
    hg.check(kinds, "a.any", "--key", "kind")
    hg.check(np.stack([kinds, kinds / 2], 1), "a.any")


@every_writer
def test_categories_of_text_are_codes(hg, write):
    write(pa.table({"c": pa.array(["b", "a", "b", None, "c"] * 4).dictionary_encode()}), "a.any")
    hg.refuses('"c", row 3: a value is null; set fill=', "a.any")
    hg.check(np.int32([0, 1, 0, -1, 2] * 4), "a.any", "--fill", "-1")
    assert hg.json("info", "a.any")["tables"][0]["categories"] == 3


@pytest.mark.parametrize("deltas", [True, False])
def test_codes_agree_across_batches_and_shards(hg, deltas):
    def batch(codes, labels):
        return pa.record_batch({"c": pa.DictionaryArray.from_arrays(codes, labels)})

    parts = [batch([1, 0], ["a", "b"]), batch([2, 0], ["a", "b", "c"]), batch([0, 1], ["c", "d"])]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream("a.arrows", parts[0].schema, options=options) as writer:
        for part in parts:
            writer.write(part)
    pq.write_table(pa.Table.from_batches(parts), "a.parquet", 2)
    Path("set").mkdir()
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), f"set/{number}.parquet")
    for path in ["a.arrows", "a.parquet", "set"]:
        hg.check(np.int32([1, 0, 2, 0, 2, 3]), path)


@pytest.mark.parametrize("write", [WRITERS["file"], WRITERS["lz4"], WRITERS["parquet"]])
def test_times_are_integers_with_a_unit(hg, write):
    kinds = {"us": pa.timestamp("us", "UTC"), "ns": pa.duration("ns"), "days": pa.date32()}
    write(pa.table({unit: pa.array([-5, 9], kind) for unit, kind in kinds.items()}), "a.any")
    assert [table["unit"] for table in hg.json("info", "a.any")["tables"]] == list(kinds)
    hg.check(np.int64([-5, 9]), "a.any", "--key", "us")
    hg.check(np.int32([-5, 9]), "a.any", "--key", "days")


def test_shards_in_different_units_are_not_joined(hg):
    Path("set").mkdir()
    for unit in ["ms", "us"]:
        pq.write_table(pa.table({"t": pa.array([1], pa.timestamp(unit))}), f"set/{unit}.parquet")
    hg.refuses("its rows are int64 [] in us", "set")


@every_writer
def test_fill(hg, write):
    lists = [None] * 17 + [[1.0, None], None, [3.0, 4.0]]
    write(pa.table({"emb": lists, "n": [None, 2] * 10, "b": [True, None] * 10}), "a.any")
    hg.refuses("row 0: a value is null; set fill=", "a.any", "--key", "emb")
    rows = np.array([[9, 9]] * 17 + [[1, 9], [9, 9], [3, 4]], float)
    hg.check(rows, "a.any", "--key", "emb", "--fill", 9)
    hg.check(np.array([2**63 - 1, 2] * 10), "a.any", "--key", "n", "--fill", 2**63 - 1)
    hg.check(np.array([[0, 1], [2, 0]] * 10), "a.any", "--columns", "n,b", "--fill", 0)
    hg.refuses("fill=NaN does not fit int64", "a.any", "--key", "n", "--fill", "nan")
    hg.check(np.float32([0.5, 2] * 10), "a.any", "--key", "n", "--fill", 0.5, "--dtype", "f32")


@pytest.mark.parametrize("save", ["to_parquet", "to_feather"])
def test_nulls_in_the_floats_of_pandas_are_nan(hg, save):
    counts = pd.array([1, None], "Int64")
    frame = pd.DataFrame({"y": [NAN, 2], "emb": [[1, NAN], [3.0, 4]], "n": counts})
    getattr(frame, save)("a.any")
    hg.check(np.array([NAN, 2]), "a.any", "--key", "y")
    hg.check(np.array([0.0, 2]), "a.any", "--key", "y", "--fill", 0)
    hg.check(np.array([[1, NAN], [3, 4]]), "a.any", "--key", "emb")
    hg.refuses('"n", row 1: a value is null; set fill=', "a.any", "--columns", "y,n")


def test_no_column_is_dropped_in_silence_or_blocks_another(hg):
    union = pa.UnionArray.from_dense(pa.array([0], "int8"), pa.array([0], "int32"), [pa.array([1])])
    others = {"text": ["a"], "none": [None], "price": [decimal.Decimal(1)], "union": union}
    others["runs"] = pa.RunEndEncodedArray.from_arrays([1], [5])
    table = pa.table({**others, "day": [datetime.date(1970, 1, 2)], "x": [True]})
    WRITERS["lz4"](table, "a.arrow")
    hg.refuses('column "price" holds Decimal', "a.arrow")
    hg.check(np.array([True]), "a.arrow", "--key", "x")
    WRITERS["lz4"](table.select(["text", "none", "day", "x"]), "labelled.arrow")
    hg.check(np.array([True]), "labelled.arrow")
    listed = {table["name"]: table for table in hg.json("info", "a.arrow")["tables"]}
    assert "holds text" in listed["text"]["error"] and "Decimal" in listed["price"]["error"]
    assert listed["day"]["unit"] == "days"


def test_a_stream_in_the_framing_before_arrow_0_15(hg, x):
    table, options = pa.table({"x": x[:, 0]}), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with pa.ipc.new_stream("a.any", table.schema, options=options) as writer:
        writer.write(table)
    hg.check(x[:, 0], "a.any")


def edit(path, old, new):
    content = Path(path).read_bytes()
    assert old in content and len(old) == len(new)
    Path(path).write_bytes(content.replace(old, new))


def test_a_page_checksum_finds_a_flipped_bit(hg, x):
    values, plainly = x[:, 0].copy(), {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": values}), "a.parquet", write_page_checksum=True, **plainly)
    hg.check(values, "a.parquet")
    edit("a.parquet", values[20:22].tobytes(), (values[20:22].view("u4") ^ 1).tobytes())
    hg.refuses("checksum", "a.parquet")


def test_pages_that_an_old_writer_mislabels(hg):
    noise = np.random.default_rng(0).integers(2**31, size=50, dtype="i4")
    for version in ["1.0", "2.0"]:
        options = {"data_page_version": version, "use_dictionary": False}
        pq.write_table(pa.table({"x": noise}), "a.parquet", **options)
        hg.check(noise, "a.parquet")
        writer = pq.read_metadata("a.parquet").created_by.encode()
        edit("a.parquet", writer, b"parquet-cpp version 1.5.1".ljust(len(writer)))
        if version == "1.0":
            hg.check(noise, "a.parquet")
    hg.refuses("flags its compressed pages as not compressed", "a.parquet")


def test_lists_must_have_the_size_that_their_type_declares(hg):
    declared = pa.schema({"emb": pa.list_(pa.float64(), 3)})
    table = pa.table({"emb": [[1.0, 2.0]] * 4})
    with pq.ParquetWriter("a.parquet", table.schema, store_schema=False) as writer:
        writer.write(table)
        writer.add_key_value_metadata({"ARROW:schema": b64encode(declared.serialize())})
    hg.refuses("a list of 2 values, where its type has 3", "a.parquet")


@pytest.mark.parametrize("write", [WRITERS["parquet"], ipc(pa.ipc.new_file, "zstd")])
def test_a_long_first_list_is_ragged_and_not_too_large(hg, write):
    offsets = np.r_[0, np.full(1_000_000, 1_000_000)].astype("i4")
    write(pa.table({"emb": pa.ListArray.from_arrays(offsets, np.zeros(1_000_000))}), "a.any")
    hg.refuses("row 1: ragged", "a.any")


@pytest.mark.parametrize("other", [[decimal.Decimal("1.5")] * 2, ["[0.5, 1]"] * 2, [b"ab"] * 2])
def test_ids_beside_unread_numbers_are_not_the_table(hg, other):
    pq.write_table(pa.table({"id": [10, 20], "other": other}), "a.parquet")
    hg.refuses('to read "id" alone, give a key', "a.parquet")
    hg.check(np.array([10, 20]), "a.parquet", "--key", "id")


def test_int96_times_do_not_wrap(hg):
    def save(year):
        times = pa.array(
            [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC), None], pa.timestamp("us")
        )
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        pq.write_table(pa.table({"t": times}), "a.parquet", **options)

    save(1971)
    hg.check(np.array([365 * 86400 * 10**9, 0]), "a.parquet", "--fill", 0)
    save(9999)
    hg.refuses("INT96", "a.parquet", "--fill", 0)
