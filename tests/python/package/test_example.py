"""examples/train_graphsage.py, on every kind of input that it takes."""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import hostgather as hg

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the script in this process, which has already paid for importing torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["train_graphsage.py", "--device=cpu", *map(str, arguments)]
        )
        runpy.run_path(str(EXAMPLES / "train_graphsage.py"), run_name="__main__")
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def cora():
    if "HOSTGATHER_TEST_DATA" not in os.environ:
        pytest.skip("HOSTGATHER_TEST_DATA is not set")
    return Path(os.environ["HOSTGATHER_TEST_DATA"]).resolve() / "cora"


def accuracy(output):
    return float(re.search(r"test accuracy ([\d.]+)%", output)[1])


def tiny():
    """Each even node points to the next, and only the odd one's features give their class."""
    labels = np.arange(60) // 2 % 3
    return {
        "features": np.eye(3, dtype=np.float32)[labels] * (np.arange(60) % 2)[:, None].astype("f4"),
        "labels": labels,
        "edge_index": np.arange(60).reshape(30, 2).T,
        "train_idx": np.arange(30),
        "valid_idx": np.arange(30, 42),
        "test_idx": np.arange(42, 60),
    }


def write_marius(folder, arrays):
    (folder / "nodes").mkdir(parents=True)
    (folder / "edges").mkdir()
    arrays["features"].tofile(folder / "nodes/features.bin")
    arrays["labels"].astype(np.int32).tofile(folder / "nodes/labels.bin")
    arrays["edge_index"].T.astype(np.int32).tofile(folder / "edges/train_edges.bin")
    nodes, width = arrays["features"].shape
    facts = {
        "num_nodes": nodes,
        "node_feature_dim": width,
        "num_edges": arrays["edge_index"].shape[1],
    }
    for short, name in [("train", "train"), ("valid", "validation"), ("test", "test")]:
        arrays[f"{short}_idx"].astype(np.int32).tofile(folder / f"nodes/{name}_nodes.bin")
        facts[f"num_{short}"] = len(arrays[f"{short}_idx"])
    (folder / "dataset.yaml").write_text(yaml.safe_dump(facts))


def test_it_trains_saves_evaluates_and_predicts_with_no_data(run):
    trained = run("--epochs=4", "--check-rows")
    assert accuracy(trained) > 80 and "bit for bit" in trained
    assert re.search(r"epoch +4 .* nodes/s .* waiting for features +\d+% +validation", trained)
    assert accuracy(run("--evaluate")) == accuracy(trained)
    assert "epoch" not in run("--predict", "classes.npy")
    assert np.mean(np.load("classes.npy") == np.arange(5000) % 5) > 0.8


def test_a_second_run_keeps_the_first_ones_model(run):
    run("--epochs=1")
    first = Path("graphsage.pt").read_bytes()
    assert "as graphsage.1.pt" in run("--epochs=2", "--seed=1")
    assert Path("graphsage.1.pt").read_bytes() == first != Path("graphsage.pt").read_bytes()


@pytest.mark.parametrize(("source", "method"), [("cora.npz", "uniform"), ("ogb", "labor")])
def test_it_learns_cora(run, cora, source, method):
    output = run(cora / source, "--check-rows", "--method", method)
    assert accuracy(output) >= 78 and "10,556 edges," in output and "bit for bit" in output


def test_it_follows_a_marius_configuration_on_cora(run, cora):
    write_marius(Path("cora_marius"), dict(np.load(cora / "cora.npz")))
    output = run("--config", cora / "marius.yaml", "--check-rows")
    assert "not honoured" not in output and output.count("nodes/s") == 10
    assert accuracy(output) >= 75


def test_it_reads_a_store_with_a_saved_graph(run):
    arrays, store = tiny(), hg.FeatureStore.create("store")
    sources, targets = arrays.pop("edge_index")
    hg.Graph.from_edges(targets, sources).save(store, "graph")
    for name, array in arrays.items():
        store[name] = array
    assert accuracy(run("store", "--fanouts", -1, "--learning-rate=0.1")) == 100


def test_one_way_edges_are_reversed_unless_the_graph_is_directed(run):
    np.savez("tiny.npz", **tiny())
    assert accuracy(run("tiny.npz")) == 100
    assert accuracy(run("tiny.npz", "--directed")) < 70


@pytest.mark.parametrize("place", ["device_memory", "HOST_MEMORY", "PARTITION_BUFFER"])
def test_settings_that_are_not_honoured_are_named(run, place):
    write_marius(Path("tiny"), tiny())
    layer = {"type": "GNN", "input_dim": 3, "output_dim": 3, "options": {"type": "GAT"}}
    encoder = {"layers": [[layer]], "train_neighbor_sampling": [{"type": "ALL"}]}
    configuration = {
        "model": {"learning_task": "NODE_CLASSIFICATION", "encoder": encoder},
        "storage": {"dataset": {"dataset_dir": "tiny", "num_nodes": 61, "num_edges": 30}},
        "training": {"num_epochs": 2, "checkpoint": {"interval": 5}},
    }
    configuration["storage"] |= {"features": {"type": place}, "model_dir": "saved"}
    Path("run.yaml").write_text(yaml.safe_dump(configuration))
    output = run("run.yaml", "--check-rows")
    assert ("features: disk" in output) == (place == "PARTITION_BUFFER")
    assert set(re.findall("not honoured: (.*)", output)) == {
        "model.encoder.layers.0.0.options.type: GAT",
        "storage.dataset.num_nodes: 61 (it is 60)",
        "training.checkpoint.interval: 5",
    }
    assert Path("saved/graphsage.pt").exists()


def test_bad_input_gets_one_clear_line(run):
    np.savez("bare.npz", features=np.zeros((3, 2), np.float32))
    Path("links.yaml").write_text("model: {learning_task: LINK_PREDICTION}")
    for arguments, words in [
        (["missing.npz"], "missing.npz"),
        (["bare.npz"], "has no labels"),
        (["links.yaml"], "must be NODE_CLASSIFICATION"),
        (["--evaluate"], "graphsage.pt"),
        (["--evaluate", "--model=bare.npz"], "not a model"),
        (["bare.npz", "--sharded"], "torchrun"),
        (["--epochs=0"], "at least 1"),
        (["--batch-size=0"], "at least 1"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{words}"):
            run(*arguments)
