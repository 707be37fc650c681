"""Which tables `import` takes, and under what names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def frame(x):
    items = [f"item {row:03}" for row in range(50)]
    return pd.DataFrame({"item": items, "note": "text", "a": x[:, 0].astype(float), "n": range(50)})


def imported(hg, *arguments):
    return [table["name"] for table in hg.json("import", *arguments, "-o", "store")["tables"]]


@pytest.mark.parametrize("path", ["a.parquet", "a.csv"])
def test_columns_that_make_no_one_table_each_make_their_own(hg, frame, path):
    getattr(frame, f"to_{path[2:]}")(path, index=False)
    said = hg.run("import", path, "-o", "store", "--id-column", "item").stderr
    assert '"note" is left out' in said and '"item"' not in said
    for name in ["a", "n"]:
        hg.check(frame[name].to_numpy(), "store", "--key", name)
        found = hg.json("gather", "store", "--key", name, "--raw-ids", "item 007")
        assert found["rows"] == [frame[name][7]]
    assert 'already has "n"' in hg.run("import", path, "-o", "store", "--key", "n").stderr
    assert imported(hg, path, "--key", "n", "--key", "a", "--replace") == ["n", "a"]
    assert imported(hg, path, "--columns", "n,a", "--replace") == ["a"]
    assert imported(hg, path, "--key", "n", "--name", "count") == ["count"]
    for options, cause in [
        (["--name", "x"], "a key"),
        (["--name", "x", "--key", "a", "--key", "n"], "several keys"),
        (["--key", "a", "--key", "a"], 'two tables would be named "a"'),
        (["--id-column", "note"], "is repeated, in rows 0 and 1"),
        (["--id-column", "gone"], '"gone"'),
    ]:
        assert cause in hg.run("import", path, "-o", "store", *options).stderr


def test_a_file_of_one_table_keeps_its_own_name(hg, frame):
    frame[["item", "a", "n"]].to_parquet("items.parquet")
    assert imported(hg, "items.parquet", "--id-column", "item") == ["items"]
    hg.check(frame[["a", "n"]].to_numpy(), "store")


def test_only_columns_can_hold_raw_ids(hg, x):
    np.save("a.npy", x)
    assert "id_column applies to" in hg.run("import", "a.npy", "-o", "s", "--id-column", "a").stderr
    assert not Path("s").exists()
