"""The command's raw ids: `gather --raw-ids` and `import --edges`."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def rows(hg, *arguments):
    return hg.json("gather", *arguments)["rows"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_text_ids_come_as_a_list_or_a_file(hg, device):
    pd.DataFrame({"id": ["007", "7", "a,b", "ids.txt"], "x": [1, 2, 3, 4]}).to_parquet("t.parquet")
    hg.json("import", "t.parquet", "--id-column", "id", "-o", "store")
    table = "store", "--device", device, "--raw-ids"
    for name in ("ids.txt", "other.txt"):
        Path(name).write_bytes("\ufeffa,b\r\n\r\n007\r\n".encode())
    for ids, expected in [("7,007", [2, 1]), ("a,b", [3]), ("other.txt", [3, 1]), ("ids.txt", [4])]:
        assert np.ravel(rows(hg, *table, ids)).tolist() == expected
    assert np.ravel(rows(hg, *table, "07,7", "--bounds", "zero")).tolist() == [0, 2]
    assert 'unknown id "07" at position 1' in hg.run("gather", *table, "7,07").stderr


def test_an_index_that_pandas_saved_as_a_range_is_explained(hg):
    frame = pd.DataFrame({"x": [1, 2]}, pd.RangeIndex(5, 7, name="id"))
    frame.to_parquet("t.parquet")
    hg.refuses("reset_index", "t.parquet", "--id-column", "id")
    frame.reset_index().to_parquet("t.parquet")
    assert rows(hg, "t.parquet", "--id-column", "id", "--raw-ids", "6") == [2]


def test_integer_ids_are_not_rows(hg):
    ids = np.array([1, 0, 2**64 - 1], np.uint64)
    pd.DataFrame({"id": ids, "x": [1, 2, 3]}).to_parquet("t.parquet")
    np.save("ids.npy", ids[::-1])
    table = "t.parquet", "--id-column", "id", "--raw-ids"
    assert np.ravel(rows(hg, *table, f"0,{2**64 - 1}")).tolist() == [2, 3]
    assert np.ravel(rows(hg, *table, "ids.npy")).tolist() == [3, 2, 1]
    assert "unknown id -1" in hg.run("gather", *table, "-1").stderr
    assert "no raw ids" in hg.run("gather", "ids.npy", "--raw-ids", "0").stderr


def test_edges_import_with_one_command(hg):
    Path("train.txt.gz").write_bytes(gzip.compress(b"a\tr\tb\nb\ts\tc\n"))
    Path("test.csv").write_text("c,r,a\n")
    report = hg.json("import", "--edges", "train.txt.gz", "test.csv", "-o", "store")
    assert report["tables"] == [{"name": "train", "edges": 2}, {"name": "test", "edges": 1}]
    assert report["id_maps"] == [{"name": "nodes", "ids": 3}, {"name": "relations", "ids": 2}]
    assert rows(hg, "store", "--key", "test", "--ids", "0") == [[2, 0, 0]]
    hg.json("import", "--edges", ".", "--name", "all", "-o", "store")
    assert rows(hg, "store", "--key", "all", "--ids", "1,2") == [[1, 1, 2], [2, 0, 0]]
    assert hg.run("verify", "store").returncode == hg.run("info", "store").returncode == 0
