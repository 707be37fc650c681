"""npy, npz, safetensors, raw binary, and data sets made of them."""

import gzip
import os
import pickle
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_npy_of_every_order_and_byte_order(hg, dtype):
    values = np.random.default_rng(1).integers(0, 100, (5, 3, 2, 4))
    for order, endian, version in [("C", "<", 1), ("F", "<", 2), ("C", ">", 3), ("F", ">", 1)]:
        array = values.astype(np.dtype(dtype).newbyteorder(endian), order=order)
        with open("a.any", "wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
        hg.check(array, "a.any")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_of_many_batches(hg, save):
    big = np.arange(9000 * 131, dtype=np.float32).reshape(9000, 131)
    arrays = {"c": big, "f": np.asfortranarray(big), "none": big[:0], "thin": big[:, :0]}
    save("a.npz", **arrays)
    for key, array in arrays.items():
        hg.check(array, "a.npz", "--key", key, "--residency", "load")
    hg.refuses('"c", "f", "none"', "a.npz")
    hg.refuses('no table is named "z"', "a.npz", "--key", "z")
    if save is np.savez:
        hg.check(big, "a.npz", "--key", "c", "--residency", "map")
    else:
        hg.refuses("deflated", "a.npz", "--key", "c", "--residency", "map")


def test_damage_is_named(hg, x):
    np.savez("a.npz", x=x)
    Path("a.npz").write_bytes(Path("a.npz").read_bytes().replace(x[7].tobytes(), x[8].tobytes()))
    hg.refuses("checksum", "a.npz", "--residency", "load")
    np.save("a.npy", x)
    os.truncate("a.npy", 500)
    hg.refuses("truncated", "a.npy")
    for cause, array in [
        ("pickled", np.array([{}])),
        ("records", np.zeros(2, "i4,f4")),
        ("<U1", np.array(["a"])),
        ("one axis", np.float32(1)),
    ]:
        np.save("a.npy", array)
        hg.refuses(cause, "a.npy")
    for cause, content in [
        ("pickle", pickle.dumps(x)),
        ("empty", b""),
        ("over the limit", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f"),
        ("Git LFS", b"version https://git-lfs"),
    ]:
        Path("a.npy").write_bytes(content)
        hg.refuses(cause, "a.npy")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_types_that_numpy_cannot_name(hg, x, name):
    array = x.astype(getattr(ml_dtypes, name))
    np.save("a.npy", array)
    hg.refuses("give their dtype", "a.npy")
    hg.refuses("not float32", "a.npy", "--dtype", "float32")
    hg.check(array, "a.npy", "--dtype", name)


def test_safetensors(hg, x):
    arrays = {dtype: abs(x * 9).astype(dtype) for dtype in DTYPES[:-1]}
    arrays["bf16"] = x.astype(ml_dtypes.bfloat16)
    save_file(arrays, "model.bin", {"note": "text"})
    for key, array in arrays.items():
        hg.check(array, "model.bin", "--key", key, "--residency", "map")
    os.truncate("model.bin", os.path.getsize("model.bin") - 1)
    hg.refuses("truncated", "model.bin", "--key", "f4")


def test_raw_binary_under_any_name(hg, x):
    x.tofile("a.npy")
    hg.refuses("dtype and shape", "a.npy")
    hg.check(x, "a.npy", "--dtype", "f32", "--shape", "-1,6")
    hg.check(x[2:5], "a.npy", "--dtype", "f32", "--shape", "3,6", "--offset", 48)
    hg.refuses("multiple of 28", "a.npy", "--dtype", "f32", "--shape", "-1,7")
    hg.refuses("there are 1200", "a.npy", "--dtype", "f32", "--shape", "49,6")


def test_a_shape_does_not_make_text_binary_nor_a_name_binary_text(hg):
    text, options = "1.5 2.5\n3.5 4.5\n", ["--dtype", "f32", "--shape", "-1,2"]
    for content in [text.encode("utf-16"), gzip.compress(text.encode()), text.encode()]:
        Path("a.dat").write_bytes(content)
        hg.refuses("offset=0", "a.dat", *options)
        hg.check(np.float32([[1.5, 2.5], [3.5, 4.5]]), "a.dat", *options[:2])
    hg.check(np.fromfile("a.dat", "f4").reshape(2, 2), "a.dat", *options, "--offset", 0)
    for name, value in [("a.dat", 0.7), ("a.txt", 1.0)]:
        np.full(8, value, "f4").tofile(name)
        hg.check(np.full((4, 2), value, "f4"), name, *options)


def test_ids_in_every_form(hg, x):
    np.save("a.npy", x)
    np.savetxt("ids.txt", [-1, 3])
    for ids in ["-1,3", "ids.txt"]:
        assert hg.json("gather", "a.npy", "--ids", ids)["rows"] == x[[-1, 3]].tolist()
    assert "id 50 at position 1" in hg.run("gather", "a.npy", "--ids", "0,50").stderr
    assert "is an input" in hg.run("gather", "a.npy", "--ids", "0", "-o", "a.npy").stderr


def test_a_file_system_that_cannot_map(hg, x, monkeypatch):
    np.save("a.npy", x)
    source = Path(__file__).parents[2] / "support/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "faults.so", source, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", os.path.abspath("faults.so"))
    monkeypatch.setenv("FAULT_NO_MMAP", "1")
    hg.check(x, "a.npy")
    assert "cannot map it" in hg.run("gather", "a.npy", "--ids", 0, "--residency", "map").stderr


def test_marius(hg, x):
    os.makedirs("set/nodes"), os.makedirs("set/edges")
    edges = np.arange(40).reshape(20, 2)
    Path("set/dataset.yaml").write_text(
        "num_nodes: 50\nnum_edges: 20\nnum_train: 10\nnum_relations: 1\nnode_feature_dim: 6\n"
    )
    tables = {
        "nodes/features": x,
        "nodes/labels": np.arange(50, dtype=np.int32),
        "nodes/train_nodes": np.arange(10, dtype=np.int32),
        "edges/train_edges": edges,
    }
    for file, array in tables.items():
        array.tofile(f"set/{file}.bin")
    for file, array in tables.items():
        hg.check(array, "set", "--key", Path(file).name, "--residency", "map")
    os.truncate("set/nodes/features.bin", 100)
    hg.refuses("dataset.yaml", "set", "--key", "features")


def test_graphbolt(hg, x):
    os.makedirs("set/data")
    np.save("set/data/a.npy", x), np.save("set/data/b.npy", x + 1)
    metadata = Path("set/metadata.yaml")
    metadata.write_text(
        "feature_data:\n"
        "- {domain: node, type: null, name: feat, format: numpy, path: data/a.npy}\n"
        "- {domain: edge, type: 'a:to:b', name: feat, format: numpy, path: data/b.npy}\n"
    )
    hg.check(x, "set", "--key", "feat")
    hg.check(x + 1, "set", "--key", "edge/a:to:b/feat")
    metadata.write_text("feature_data: [{name: x, path: ../a.npy}]")
    hg.refuses("leaves the data set", "set")
    metadata.write_text("- " * 10_000)
    hg.refuses("nesting", "set")


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:1"])
def test_cora_on_every_device(hg, cora, device):
    features, options = np.load(cora / "cora.npz")["features"], ["--device", device]
    ran = hg.check(features, cora / "cora.npz", "--key", "features", *options, ids=[0, 2707, 5])
    assert ran["route"] == ("cpu" if device == "cpu" else "direct")


def test_cora_as_ogb_ships_it(hg, cora):
    arrays = np.load(cora / "cora.npz")
    hg.check(arrays["features"], cora / "ogb", "--key", "node_feat", ids=range(2708))
    hg.check(arrays["labels"][:, None], cora / "ogb", "--key", "node_label")
    hg.check(arrays["train_idx"], cora / "ogb", "--key", "split/public/train")
