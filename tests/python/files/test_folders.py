"""Folders mean what their own manifests say."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from test_arrow import WRITERS


def place(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def shard(path, *values):
    write = pq.write_table if path.endswith(".parquet") else WRITERS["file"]
    write(pa.table({"x": values}), place(path))


def names(hg, path):
    tables = hg.json("info", path)["tables"]
    assert not [table for table in tables if "error" in table]
    return [table["name"] for table in tables]


def test_a_model_follows_its_index(hg, x):
    files = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    save_file({"a": x, "b": x * 0}, place(f"m/{files['a']}"))
    hg.refuses("shards are missing", "m")
    save_file({"b": x + 1}, f"m/{files['b']}")
    hg.refuses("has no model.safetensors.index.json", "m")
    save_file({"a": x + 5}, "m/model.safetensors")
    index = Path("m/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": files}))
    hg.check(x + 5, "m")
    Path("m/model.safetensors").unlink()
    hg.check(x, "m", "--key", "a", "--residency", "map")
    hg.check(x + 1, "m", "--key", "b")
    for file, cause in [("gone.safetensors", "is missing"), ("../a", "leaves the data set")]:
        index.write_text(json.dumps({"weight_map": {"a": file}}))
        hg.refuses(cause, "m")


def test_a_scalar_or_an_unknown_type_spoils_only_itself(hg):
    kinds = {"new": ("F3_NOVEL", [2]), "scalar": ("I16", []), "w": ("U8", [2])}
    header = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [2 * at, 2 * at + 2]}
        for at, (name, (dtype, shape)) in enumerate(kinds.items())
    }
    text = json.dumps(header).encode()
    place("m/model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(range(6)))
    hg.check(np.uint8([4, 5]), "m", "--key", "w")
    hg.refuses('"F3_NOVEL" is not supported', "m", "--key", "new")
    said = hg.run("import", "m", "-o", "store").stderr
    assert '"new", "scalar"' in said and "--skip-unreadable" in said
    assert not Path("store").exists()
    done = hg.json("import", "m", "-o", "store", "--skip-unreadable")
    assert [table["name"] for table in done["skipped"]] == ["new", "scalar"]
    hg.check(np.uint8([4, 5]), "store")


def commit(version, *actions):
    place(f"t/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_is_its_live_files(hg):
    for value, name in enumerate(["k=a b/old", "k=a b/new", "k=c/kept", "k=c/uncommitted"]):
        shard(f"t/{name}.parquet", value)
    old, new, kept = (
        {"path": f"k={name}.parquet"} for name in ["a%20b/old", "a%20b/new", "c/kept"]
    )
    commit(0, {"protocol": {}}, {"add": old})
    commit(1, {"add": kept}, {"add": new}, {"remove": old})
    hg.check(np.array([1, 2]), "t")
    hg.check(np.array([1]), "t/k=a b")
    shutil.copytree("t", "all/version=1")
    hg.check(np.array([1, 2]), "all/version=1")
    hg.refuses("open it alone", "all")
    commit(2, {"add": {**kept, "deletionVector": {}}}, {"remove": kept})
    hg.refuses("a Delta table with deletion vectors", "t")
    commit(2, {"add": {"path": "s3://bucket/t/k=c/cloned.parquet"}})
    hg.refuses("absolute URIs", "t/k=c")
    commit(2, {"add": {"path": ""}})
    hg.refuses("is not a file", "t")
    commit(2, {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}})
    hg.refuses("a Delta table with mapped columns", "t")
    Path(f"t/_delta_log/{0:020}.json").unlink()
    hg.refuses("a Delta table with commits missing", "t")


def test_a_delta_table_keeps_its_numbers_or_needs_ids(hg):
    for version, name in enumerate("cab"):
        pq.write_table(pa.table({"id": [name], "x": [version]}), place(f"t/{name}.parquet"))
        commit(
            version, {"add": {"path": f"{name}.parquet", "partitionValues": {"k": f"{version}0"}}}
        )
    hg.check(np.array([0, 1, 2]), "t", "--key", "x")
    hg.check(np.array([0, 10, 20]), "t", "--key", "k")
    commit(3, {"remove": {"path": "c.parquet"}})
    hg.refuses("give id_column", "t", "--key", "x")
    hg.check(np.array([1, 2]), "t", "--key", "x", "--id-column", "id")
    replace = (
        *({"remove": {"path": f"{name}.parquet"}} for name in "ab"),
        {"add": {"path": "c.parquet"}},
    )
    commit(4, *replace, {"commitInfo": {"operation": "OPTIMIZE"}})
    hg.refuses("give id_column", "t")
    commit(4, *replace, {"commitInfo": {"operation": "WRITE"}})
    hg.check(np.array([0]), "t")
    commit(5, {"protocol": {"minReaderVersion": 3, "readerFeatures": ["timestampNtz"]}})
    hg.check(np.array([0]), "t")
    commit(5, {"protocol": {"minReaderVersion": 3, "readerFeatures": ["catalogManaged"]}})
    hg.refuses('reader feature "catalogManaged"', "t")
    commit(5, {"protocol": {"minReaderVersion": 4}})
    hg.refuses("reader version 4", "t")


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_partitions_are_columns(hg, ending):
    shard(f"t/Year=2/town=a%2Fb/p.{ending}", 0.5, 1.5)
    shard(f"t/Year=10/town=c/p.{ending}", 2.5)
    hg.refuses('from "x", "Year", "town"', "t")
    hg.check(np.array([[2, 0.5], [2, 1.5], [10, 2.5]]), "t", "--columns", "Year,x")
    hg.check(np.int32([0, 0, 1]), "t", "--key", "town")
    hg.check(np.array([0.5, 1.5]), "t/Year=2")
    hg.json("import", *Path("t").glob("*/*/*"), "--key", "Year", "-o", "store")
    hg.check(np.array([2, 2, 10]), "store")
    shard(f"t/Year=__HIVE_DEFAULT_PARTITION__/town=c/p.{ending}", 3.5)
    hg.check(np.array([2, 2, 10, -1]), "t", "--key", "Year", "--fill", -1)


def test_a_partition_named_split_is_a_split(hg):
    for value, folder in enumerate(["split=train/k=1", "split=train/k=2", "split=holdout/k=1"]):
        shard(f"t/{folder}/p.parquet", value)
    assert names(hg, "t") == ["holdout/x", "holdout/k", "train/x", "train/k"]
    hg.check(np.array([0, 1]), "t", "--key", "train/x")


def test_cached_results_of_datasets_are_no_shards(hg):
    shard("t/set-train.arrow", 1)
    shard("t/cache-1f.arrow", 9)
    Path("t/dataset_info.json").write_text("{}")
    hg.check(np.array([1]), "t")
    assert "import its folder" in hg.run("import", *Path("t").glob("*.arrow"), "-o", "s").stderr


@pytest.mark.parametrize("numbers", [[0, 2], [1]])
def test_the_command_refuses_a_set_with_a_shard_missing(hg, numbers):
    files = [f"t/a-{number}-of-3.parquet" for number in numbers]
    for value, file in enumerate(files):
        shard(file, value)
    done = hg.run("import", *files, "-o", "store")
    assert done.returncode == 1 and "missing" in done.stderr and "--partial" in done.stderr
    hg.json("import", *files, "-o", "store", "--partial")
    hg.check(np.arange(len(files)), "store")


@pytest.mark.parametrize(
    "record, name",
    [("metadata/v1.metadata.json", "Iceberg"), ("data/.hoodie/a", "Hudi")],
)
def test_records_that_are_not_followed_are_refused_by_name(hg, record, name):
    shard("t/data/k=1/a.parquet", 1)
    place(f"t/{record}").write_text("{}")
    for folder in ["t/data", "t/data/k=1", *["t"] * (name == "Iceberg")]:
        hg.refuses(name, folder)


def test_a_saved_data_set_is_the_files_of_its_state(hg):
    for split, value in [("train", 1), ("test", 3)]:
        for name, own in [("b", value), ("a", value + 1), ("cache-1f", 9)]:
            shard(f"set/{split}/{name}.arrow", own)
        state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}
        Path(f"set/{split}/state.json").write_text(json.dumps(state))
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    hg.check(np.array([1, 2]), "set/train")
    hg.check(np.array([3, 4]), "set", "--key", "test/x")
    Path("set/test/state.json").write_text('{"_data_files": [{"filename": ""}]}')
    hg.refuses("is not a file", "set/test")


@pytest.mark.parametrize(
    "files, cause",
    [
        (["a-00000-of-00003", "a-00002-of-00003"], "is one of 3, but there are 2"),
        (["a-00001-of-00002"], "is one of 2, but there are 1"),
        (["a-00000-of-00001", "a-00000-of-00002", "a-00001-of-00002"], "not of one set"),
        (["a-00000-of-00001-3f", "a-00000-of-00001-9c"], "not of one set"),
        (["train-00000-of-00001", "test-00000-of-00001"], '"test/x", "train/x"'),
        (["imdb-train", "imdb-Validation"], '"train/x", "validation/x"'),
    ],
)
def test_shards_that_are_not_one_whole_set(hg, files, cause):
    for file in files:
        shard(f"set/{file}.parquet", 1)
    hg.refuses(cause, "set")


def test_splits_are_joined_only_when_asked(hg):
    files = [f"set/{name}.parquet" for name in ["test-1-of-1", "train-1-of-2", "train-2-of-2"]]
    for value, file in enumerate(files):
        shard(file, value)
    hg.check(np.array([1, 2]), "set", "--key", "train/x")
    hg.json("import", *files, "-o", "store")
    assert names(hg, "store") == ["test/x", "train/x"]
    assert "are joined" in hg.run("import", *files, "-o", "store", "--name", "all").stderr
    hg.check(np.arange(3), "store", "--key", "all")


@pytest.mark.parametrize(
    "files, tables",
    [
        (["Test/data-0-of-1", "train/data-0-of-1"], {"test/x": [0], "train/x": [1]}),
        (["dev/test", "dev/train", "prod/train"], {"test/x": [0], "train/x": [1, 2]}),
        (
            ["test/a-0-of-1", "train/a-0-of-1", "train/b-0-of-1"],
            {"test/a/x": [0], "train/a/x": [1], "train/b/x": [2]},
        ),
    ],
)
def test_folders_named_for_splits_stay_apart(hg, files, tables):
    files = [f"set/{file}.parquet" for file in files]
    for value, file in enumerate(files):
        shard(file, value)
    hg.json("import", *files, "-o", "store")
    for name, rows in tables.items():
        hg.check(np.array(rows), "store", "--key", name)


def test_no_table_of_a_folder_is_left_out_in_silence(hg, x):
    np.save(place("set/w.npy"), x)
    Path("set/w.csv").write_text("1.5\n2.5\n")
    assert names(hg, "set") == ["w.csv", "w.npy"]
    hg.check(x, "set", "--key", "w.npy")
    shard("set/a.parquet", 1)
    shard("set/items.parquet/part-0.parquet", 2)
    assert 'leaves out "items.parquet", "w.csv", "w.npy"' in hg.run("info", "set").stderr
    shard("set/a2.parquet/part-0.parquet", 3)
    hg.refuses('"a2.parquet" is named like the shards', "set")


def write_ogb(files):
    for name, text in files.items():
        place(f"set/{name}.csv.gz").write_bytes(gzip.compress(text.encode()))


def test_ogb_with_several_types(hg):
    write_ogb(
        {
            "raw/num-node-dict": "author,paper\n3,2\n",
            "raw/nodetype-has-label": "author,paper\nFalse,True\n",
            "raw/triplet-type-list": "author,writes,paper\n",
            "raw/relations/author___writes___paper/edge": "0,1\n2,0\n",
            "raw/node-feat/paper/node-feat": "0.5,1\n2.5,3\n",
            "split/time/nodetype-has-split": "author,paper\nFalse,True\n",
            "split/time/paper/train": "1\n",
        }
    )
    hg.json("import", "set", "-o", "store")
    expected = {
        "node_feat/paper/node_feat": np.float32([[0.5, 1], [2.5, 3]]),
        "num_nodes_dict/author": np.array([3]),
        "num_nodes_dict/paper": np.array([2]),
        "relations/author___writes___paper/edge": np.array([[0, 1], [2, 0]]),
        "split/time/paper/train": np.array([1]),
    }
    assert names(hg, "store") == list(expected)
    for name, rows in expected.items():
        hg.check(rows, "store", "--key", name)


def test_empty_cells_of_ogb_are_nan_except_among_ids(hg):
    labels = ",,\n" * 1500 + "1,,0\n,,\n"
    write_ogb({"raw/num-node-list": "2\n", "raw/graph-label": labels, "raw/edge": "0,1\n2,\n"})
    write_ogb({"raw/node-label": '""\n4\n'})
    rows = np.full((1502, 3), np.nan, "f4")
    rows[1500, [0, 2]] = 1, 0
    hg.check(rows, "set", "--key", "graph_label")
    hg.check(np.float32([[np.nan], [4]]), "set", "--key", "node_label")
    hg.refuses("missing value", "set", "--key", "edge")
    said = hg.run("import", "set", "-o", "store").stderr
    assert 'cannot import "edge"' in said and "--skip-unreadable" in said
    assert len(hg.json("import", "set", "-o", "store", "--skip-unreadable")["tables"]) == 3


def test_ogb_in_binary_and_at_large_scale(hg, x):
    np.savez(place("binary/raw/num_nodes_dict.npz"), user=[50])
    np.savez_compressed("binary/raw/node_feat_dict.npz", user=x)
    assert names(hg, "binary") == ["node_feat_dict/user", "num_nodes_dict/user"]
    hg.check(x, "binary", "--key", "node_feat_dict/user")
    np.save(place("large/processed/paper/node_feat.npy"), x)
    Path("large/RELEASE_v1.txt").touch()
    hg.check(x, "large", "--key", "paper/node_feat", "--residency", "map")


def test_marius_with_no_feature_width(hg, x):
    x.tofile(place("set/nodes/features.bin"))
    Path("set/dataset.yaml").write_text("num_nodes: 50\nnode_feature_dim: -1\n")
    hg.check(x, "set")
    np.arange(50, dtype="i4").tofile("set/nodes/labels.bin")
    hg.refuses("it holds int32, not float32", "set", "--key", "labels", "--dtype", "float32")
    Path("set/dataset.yaml").write_text("num_nodes: 49\n")
    hg.refuses("dataset.yaml", "set", "--key", "features")
    Path("set/dataset.yaml").write_text("a: " + "&copied [" * 5 + "]" * 5)
    hg.refuses("limit of 4 aliases or anchors", "set")


def test_graphbolt_features_that_were_converted_from_torch(hg, x):
    entry = "feature_data: [{{name: feat, format: {}, path: {}}}]"
    np.save(place("set/preprocessed/feat.npy"), x)
    Path("set/metadata.yaml").write_text(entry.format("torch", "feat.pt"))
    Path("set/preprocessed/metadata.yaml").write_text(
        entry.format("numpy", "preprocessed/feat.npy")
    )
    hg.check(x, "set", "--key", "feat")
