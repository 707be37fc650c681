"""examples/train_links.py, on every kind of input that it takes."""

import gzip
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import hostgather as hg
import hostgather.torch as hgt

EXAMPLES = Path(__file__).parents[3] / "examples"
SMALL = ["--dimensions=16", "--negatives=20", "--batch-size=64", "--chunks=3"]


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    # Threads only slow down batches as small as these.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the script in this process, which has already paid for importing torch."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["train_links.py", "--device=cpu", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / "train_links.py"), run_name="__main__")
        output, errors = capsys.readouterr()
        return errors + output

    return run


def mrr(output):
    return float(re.fullmatch(r"test MRR (\S+) .* Hits@10 \S+", output.splitlines()[-1])[1])


def splits():
    """Twelve groups of five. Relation 0 leads six groups further, and 1 stays within the group."""
    heads, relations, members = np.indices((60, 2, 5)).reshape(3, -1)
    tails = (heads // 5 + 6 * (1 - relations)) * 5 + members
    triples = np.random.default_rng(0).permutation(np.c_[heads, relations, tails][tails < 60])
    return dict(zip(["train", "valid", "test"], np.split(triples, [370, 410]), strict=True))


def write_text():
    Path("text").mkdir()
    for name, triples in splits().items():
        text = "".join(f"é{h}\t{['next', 'same'][r]}\té{t}\n" for h, r, t in triples).encode()
        Path(f"text/{name}.txt.gz").write_bytes(gzip.compress(text))


def write_marius(columns=(0, 1, 2)):
    Path("marius/edges").mkdir(parents=True), Path("marius/nodes").mkdir()
    facts = {"num_nodes": 60, "num_edges": 370, "num_relations": len(columns) - 1}
    for name, triples in splits().items():
        file = f"marius/edges/{name.replace('valid', 'validation')}_edges.bin"
        triples[:, columns].astype(np.int32).tofile(file)
        facts[f"num_{name}"] = len(triples)
    Path("marius/dataset.yaml").write_text(yaml.safe_dump(facts))
    Path("marius/nodes/node_mapping.txt").write_text("".join(f"é{n},{n}\n" for n in range(60)))


def saved_tables():
    store = hg.FeatureStore.open("links_model/checkpoint")
    return {name: store[name][:].tolist() for name in store if name != "checkpoint.pt"}


def test_it_learns_a_made_up_graph_and_evaluates_the_saved_model(run):
    trained = run("--validate-every=10")
    assert mrr(trained) > 0.25 and re.search(r"epoch +10 .* triples/s +valid MRR", trained)
    evaluated = run("--evaluate")
    assert mrr(evaluated) == mrr(trained) and "epoch" not in evaluated


@pytest.mark.parametrize(
    "source, decoder, relation",
    [("text", "complex", "next"), ("store", "transe", "next"), ("marius", "distmult", "0")],
)
def test_each_source_trains_and_predicts_by_raw_names(run, source, decoder, relation):
    write_text(), write_marius()
    hg.FeatureStore.create("store").import_edges("text")
    output = run(source, f"--decoder={decoder}", *SMALL)
    assert "60 entities, 2 relations" in output and mrr(output) > 0.3
    lines = run("--predict", "é7", relation, "--predict", "é0", relation).splitlines()[1:]
    assert [line.split("\t")[:2] for line in lines[::10]] == [["é7", relation], ["é0", relation]]
    assert len({line.split("\t")[2] for line in lines[:10]} & {f"é{n}" for n in range(35, 40)}) >= 4


def test_pairs_have_one_relation(run):
    write_marius(columns=(0, 2))
    output = run("marius", *SMALL)
    assert "1 relations" in output and float(output.split()[-1]) > 0.8


@pytest.mark.parametrize("table", ["memory", "file"])
def test_a_stopped_run_resumes_to_the_same_result(run, monkeypatch, table):
    write_text()
    command = ["text", "--epochs=4", f"--table={table}", *SMALL]
    whole, expected = run(*command), saved_tables()
    step, steps = hgt.optim.Adagrad.step, iter(range(100))

    def step_until_stopped(optimizer):
        if next(steps) == 14:
            raise KeyboardInterrupt
        step(optimizer)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(hgt.optim.Adagrad, "step", step_until_stopped)
        run(*command, "--restart")
    assert saved_tables() != expected
    resumed = run(*command)
    assert "resuming after epoch 2" in resumed and mrr(resumed) == mrr(whole)
    assert saved_tables() == expected and os.listdir("links_model") == ["checkpoint"]
    assert "starting afresh" in run(*command, "--seed=1") and saved_tables() != expected
    assert mrr(run("--evaluate", "--model=links_model/earlier-1")) == mrr(whole)


@pytest.mark.parametrize("decoder", ["distmult", "complex", "transe"])
def test_ranks_are_those_of_a_plain_count_with_ties_losing(monkeypatch, decoder):
    from links import data, model, ranking, settings

    monkeypatch.setattr(ranking, "PIECE_ROWS", 7)
    parts = splits()
    tables = {name: hg.UnifiedTensor(triples) for name, triples in parts.items()}
    task = data.Task(tables, data.Names(60), data.Names(2))
    # Small whole numbers give exact scores, and many ties.
    torch.manual_seed(0)
    rows = torch.randint(-1, 2, (60, 4)).float()
    links = model.LinkModel(hgt.Embedding.from_pretrained(rows), 2, settings.Recipe(decoder, 4))
    links.relations.data = torch.randint(-1, 2, (4, 4)).float()

    def both_ways(triples):
        return [way for h, r, t in triples.tolist() for way in [(h, r, t), (t, r + 2, h)]]

    def score(head, relation, tail):
        h, r, t = rows[head], links.relations.data[relation], rows[tail]
        if decoder == "complex":
            h, r, t = (torch.complex(*row.chunk(2)) for row in (h, r, t))
        return -(h + r - t).square().sum() if decoder == "transe" else (h * r * t.conj()).sum().real

    known = set(both_ways(np.concatenate(list(parts.values()))))
    expected = [
        1 + sum(score(h, r, e) >= score(h, r, t) for e in range(60) if (h, r, e) not in known)
        for h, r, t in both_ways(parts["test"])
    ]
    assert sorted(ranking.filtered_ranks(links, task, "test", 9).tolist()) == sorted(expected)


def test_it_follows_a_marius_configuration_and_names_the_rest(run):
    write_marius()
    negatives = {"num_chunks": 2, "negatives_per_positive": 10, "degree_fraction": 0.5}
    configuration = {
        "model": {
            "learning_task": "LINK_PREDICTION",
            "encoder": {"layers": [[{"type": "EMBEDDING", "output_dim": 6, "bias": True}]]},
            "decoder": {"type": "COMPLEX", "options": {"input_dim": 6, "inverse_edges": False}},
            "loss": {"type": "RANKING", "options": {"reduction": "MEAN"}},
            "sparse_optimizer": {"type": "ADAM", "options": {"learning_rate": "1e-2"}},
        },
        "storage": {
            "dataset": {"dataset_dir": "marius", "num_nodes": 61},
            "embeddings": {"type": "PARTITION_BUFFER", "options": {"num_partitions": 4}},
            "model_dir": "saved",
        },
        "training": {"num_epochs": 2, "negative_sampling": negatives | {"filtered": False}},
    }
    Path("run.yaml").write_text(yaml.safe_dump(configuration))
    output = run("--config", "run.yaml")
    assert "entities: in file" in output and output.count("triples/s") == 2
    assert set(re.findall("not honoured: (.*)", output)) == {
        "model.encoder.layers.0.0.bias: True",
        "model.decoder.options.inverse_edges: False (it is True)",
        "model.loss.type: RANKING",
        "storage.dataset.num_nodes: 61 (it is 60)",
        "storage.embeddings.options.num_partitions: 4",
    }
    assert hg.FeatureStore.open("saved/checkpoint")["optimizers/0/state/0/exp_avg"].shape == (60, 6)


def test_bad_input_gets_one_clear_line(run):
    write_text()
    run("text", "--epochs=1", *SMALL)
    Path("nodes.yaml").write_text("model: {learning_task: NODE_CLASSIFICATION}")
    write_marius()
    Path("text/valid.txt.gz").rename("valid.txt.gz")
    for arguments, words in [
        (["missing"], "missing"),
        (["text"], "has no valid"),
        (["nodes.yaml"], "must be LINK_PREDICTION"),
        (["--evaluate", "--model=elsewhere"], "has no model"),
        (["marius", "--evaluate"], "other data"),
        (["--decoder=complex", "--dimensions=5"], "even"),
        (["--chunks=0"], "at least 1"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{words}"):
            run(*arguments)
    Path("valid.txt.gz").rename("text/valid.txt.gz")
    with pytest.raises(SystemExit, match="^error: .*nobody"):
        run("--predict", "nobody", "next")


def test_one_short_epoch_on_fb15k_237(run):
    folder = Path(os.environ.get("HOSTGATHER_TEST_DATA", "")) / "fb15k-237"
    if not folder.is_dir():
        pytest.skip("HOSTGATHER_TEST_DATA has no fb15k-237")
    output = run(folder, "--epochs=1", "--negatives=100", "--validate-every=0")
    assert "14,541 entities, 237 relations, triples: 272,115 train" in output and mrr(output) > 0.18
