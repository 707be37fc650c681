"""Raw ids, categories and missing values, from a file or from Arrow data to a table."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

EMBEDDINGS = np.arange(12, dtype=np.float32).reshape(3, 4)
FRAME = pd.DataFrame(
    {
        "item": ["007", "7", "sku-\U0001f600"],
        "emb": list(EMBEDDINGS),
        "colour": pd.Categorical(["red", "blue", "red"], ["green", "red", "blue"]),
        "added": np.array([5, 6, 7], "datetime64[ms]"),
        "price": [1.5, np.nan, 3.5],
    }
)


def test_listed_shards_are_imported_in_the_order_given(tmp_path):
    files = [tmp_path / f"{name}.npy" for name in ["users", "items"]]
    for value, file in enumerate(files):
        np.save(file, [value])
    store = hg.FeatureStore.create(tmp_path / "store")
    store.import_all(files, name="nodes")
    assert store["nodes"][:].tolist() == [0, 1]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_file_from_pandas_is_imported_and_looked_up_by_id(tmp_path, device):
    FRAME.to_parquet(tmp_path / "items.parquet")
    store = hg.FeatureStore.create(tmp_path / "store")
    names = store.import_all(tmp_path / "items.parquet", id_column="item")
    assert names == ["emb", "colour", "added", "price"]
    store = hg.FeatureStore.open(store.path, device=device)

    def look_up(name):
        rows = store[name].lookup(["7", "007"], device=device)
        return rows if device == "cpu" else np.from_dlpack(rows.copy_to("cpu"))

    assert_array_equal(look_up("emb"), EMBEDDINGS[[1, 0]])
    assert_array_equal(look_up("added"), [6, 5])
    assert_array_equal(look_up("price"), [np.nan, 1.5])
    assert_array_equal(look_up("colour"), FRAME["colour"].cat.codes[[1, 0]])
    assert list(store["colour"].categories.to_ids([0, 2])) == ["green", "blue"]
    with pytest.raises(KeyError, match="07"):
        store["emb"].lookup(["07"])


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table, pl.from_pandas])
def test_data_in_memory(convert):
    data = convert(FRAME)
    assert_array_equal(hg.open(data, key="emb", id_column="item").lookup(["7"]), EMBEDDINGS[[1]])
    assert_array_equal(hg.open(data, key="price", fill=0)[:], [1.5, 0, 3.5])
    colours = hg.open(data, key="colour")
    assert list(colours.categories.to_ids(colours[:])) == ["red", "blue", "red"]


def test_a_series_keeps_its_nan():
    assert_array_equal(hg.open(FRAME["price"])[:], FRAME["price"])


def test_a_column_that_cannot_be_imported_spoils_no_other():
    huge = pl.Series([1, 2, 3], dtype=pl.Int128)
    frame = pl.DataFrame({"none": [None] * 3, "huge": huge, "x": [1, 2, 3]})
    assert_array_equal(hg.open(frame[1:], key="x")[:], [2, 3])
    for key in (None, "huge"):
        with pytest.raises(hg.FormatError, match="unknown type"):
            hg.open(frame, key=key)
    rows = pa.array([{"x": 1}, None, {"x": 3}])
    assert_array_equal(hg.open(rows[2:])[:], [3])
    with pytest.raises(hg.FormatError, match="a whole row is null"):
        hg.open(rows)


@pytest.mark.parametrize(
    "ids", [[-(2**63), 5], np.uint64([2**64 - 1, 5]), ["007", "7"], ['a,"b"', "\U0001f600"]]
)
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_ids_come_back_exactly_from_shards(tmp_path, ids, ending):
    frame, paths = pd.DataFrame({"x": [0.5, 1.5], "id": ids}), []
    for row in range(2):
        paths.append(tmp_path / f"{row}.{ending}")
        getattr(frame[row : row + 1], f"to_{ending}")(paths[row], index=False)
    table = hg.open(paths, id_column="id")
    assert list(table.id_map.to_ids([0, 1])) == list(ids)
    assert_array_equal(table.lookup(ids[::-1]), [1.5, 0.5])


def test_characters_of_utf_16_are_never_split(tmp_path):
    ids = [f"{row}" + "\U0001f600" * 9 for row in range(20_000)]
    pd.DataFrame({"id": ids, "x": 0.5}).to_csv(tmp_path / "a.csv", index=False, encoding="utf-16")
    assert list(hg.open(tmp_path / "a.csv", id_column="id").id_map.to_ids(range(20_000))) == ids


@pytest.mark.parametrize(
    "ids, cause",
    [([1, None], "row 1: the id is null"), ([1.5, 2.5], "integers or text"), ([4, 4], "repeated")],
)
def test_bad_ids(ids, cause):
    with pytest.raises(hg.FormatError, match=cause):
        hg.open(pa.table({"id": ids, "x": [1, 2]}), id_column="id")


def test_a_damaged_file_prints_no_panic(tmp_path, capfd):
    table, faults = pa.table({"x": [[1.5, 2.5]] * 20}), set()
    pq.write_table(table, tmp_path / "a.parquet", compression=None, store_schema=False)
    whole = (tmp_path / "a.parquet").read_bytes()
    for at in range(len(whole)):
        path = tmp_path / f"{at}.parquet"
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            hg.open(path)
        except hg.FormatError as error:
            faults.add(str(error).rpartition(": ")[2])
    assert "the data is damaged" in faults, "no change made the Parquet crate panic"
    assert capfd.readouterr().err == ""


def test_zeros_in_a_new_file(tmp_path):
    table = hg.zeros((3, 4), path=tmp_path / "a.npy")
    table[[2]] = EMBEDDINGS[[2]]
    table.flush()
    with pytest.raises(FileExistsError):
        hg.zeros(1, path=tmp_path / "a.npy")
    assert_array_equal(np.load(tmp_path / "a.npy"), EMBEDDINGS * [[0], [0], [1]])
