"""The manual's Python examples, in order on each page, on simulated GPUs or a real one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pages import EDGES, IDS, NODES, ROOT, X, Y, examples, run

import hostgather as hg

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_host(rows):
    return np.from_dlpack(rows.copy_to("cpu"))


def test_every_page_with_examples_has_a_test():
    with_examples = {page.stem for page in ROOT.glob("docs/*.md") if examples(page, "python")}
    # DGL's page is among the tests of the peers.
    assert with_examples == {"dgl"} | {
        page for page in with_examples if f"test_{page}" in globals()
    }


def test_tutorial():
    names = {}  # A reader starts with nothing.
    for code in examples("docs/tutorial.md", "python"):
        exec(compile(code, "docs/tutorial.md", "exec"), names)  # noqa: S102
    planted = names["tastes"][1]
    assert_allclose(names["taste"], planted, atol=0.1)
    assert names["best"][0] == names["names"][(names["vectors"] @ planted).argmax()]


def test_files():
    assert_array_equal(run("docs/files.md")["rows"], [[0, 0, 1], [0, 0, 0]])


def test_readme():
    names = run("README.md")
    assert_array_equal(names["rows"], names["x"][[0, 5, 7]])


def test_python():
    buffer = hg.UnifiedTensor(X).gather(IDS[::-1], device="cuda:0")
    names = run("docs/python.md", host_ids=IDS, buffer=buffer, side=0)
    assert_array_equal(on_host(buffer), X[IDS])
    assert_allclose(names["small"][IDS], 2 * X[IDS], atol=2 / 253)


def test_tuning():
    names = run("docs/tuning.md", feats=hg.UnifiedTensor(X, "cuda:0"))
    assert_array_equal(names["rows"], X[IDS])
    assert names["feats"].info()["mappings"][0]["cached_rows"] == NODES


def test_store():
    hg.FeatureStore.create("papers")["y"] = Y
    assert_array_equal(run("docs/store.md", json=json)["y"], Y)


def import_ogb_products():
    splits = {"split/sales_ranking/train": IDS, "raw/num-node-list": [NODES]}
    tables = {"raw/edge": EDGES.T, "raw/node-feat": X, "raw/node-label": Y, **splits}
    for name, rows in tables.items():
        path = Path(f"ogbn_products/{name}.csv.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, rows, "%s", ",")
    (command,) = [code for code in examples("docs/loaders.md", "sh") if "--graph" in code]
    subprocess.run(
        command.replace("hostgather", f"{sys.executable} -m hostgather"), shell=True, check=True
    )


def test_loaders():
    import_ogb_products()
    hg.FeatureStore.create("products").update(x=X, y=Y)
    graph = {"sources": EDGES[0], "targets": EDGES[1], "num_nodes": NODES}

    def add_neighbours(x, edge_index):
        return x.index_add(0, edge_index[1], x[edge_index[0]])

    graph |= {"layers": [add_neighbours] * 2, "widths": [8, 8]}
    names = run("docs/loaders.md", needs_torch_cuda=True, model=lambda x, _: x, **graph)
    x, edge_index = torch.from_numpy(X), torch.from_numpy(EDGES)
    expected = add_neighbours(add_neighbours(x, edge_index), edge_index)
    assert_allclose(np.load("layer1.npy"), expected, rtol=1e-5)
    assert sorted(names["scores"].tolist()) == sorted(X[IDS].tolist())
    assert_array_equal(names["first"]["node_feat"][: len(IDS)], X[IDS])


@pytest.mark.filterwarnings("ignore:.*pyg-lib")
def test_pyg():
    import torch_geometric

    graph, store = hg.Graph.from_edges(*EDGES, NODES), hg.FeatureStore.create("papers")
    graph.save(store, "cites")
    names = run(
        "docs/pyg.md",
        needs_torch_cuda=True,
        torch_geometric=torch_geometric,
        Data=torch_geometric.data.Data,
        y=torch.from_numpy(Y),
        train_mask=torch.arange(NODES) < 9,
        graph=graph,
        store=store,
        model=lambda x, _: x,
        criterion=lambda x, y: len(y),
    )
    assert names["loss"] == 9 and len(names["loader"]) == 1
    for loader in (names["in_place"], names["module"].train_dataloader()):
        assert next(iter(loader)).batch_size == 9


@pytest.fixture
def one_rank(monkeypatch):
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "RANK": 0, "WORLD_SIZE": 1}
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, str(value))
    yield
    torch.distributed.destroy_process_group()


def test_scaling(one_rank):
    gradients = torch.ones(len(IDS), 8, device=TORCH_DEVICE)
    given = {"local_rank": 0, "next_ids": IDS, "gradients": gradients}
    names = run("docs/scaling.md", needs_torch_cuda=True, **given)
    assert_array_equal(names["feats"][IDS], X[IDS] + 1)


def test_training(one_rank):
    torch.manual_seed(0)
    users, history = torch.arange(20), torch.randint(NODES, (20, 3))
    clicked = (users % 2).float()
    given = {"num_users": 20, "num_items": NODES, "batches": [(users, history, clicked)] * 50}
    (server,) = (code for code in examples("docs/training.md", "py") if "sys.stdin" in code)
    Path("serve.py").write_text(server)
    names = run("docs/training.md", needs_torch_cuda=True, **given)
    count, stars = map(float, names["answer"].split())
    assert count == 500 and round(stars) == 3
    assert stars == pytest.approx(names["products"].eval()(["sku-702"]).mean().item())
    assert names["loss"] < 0.1 and names["served"].weight.shape == (20, 64)
    assert_allclose(names["pooled"][0], X[[0, 5, 7]].sum(0), atol=0.01)
    assert_allclose(names["table"][[3, 7, 9, 0], 0], [0.1, 0.1, 0.1, 0], rtol=1e-6)
    names["wrapped"](users.to(TORCH_DEVICE), history.to(TORCH_DEVICE)).sum().backward()
    names["for_tables"].step()
    assert names["for_tables"].state[names["model"].users.weight]["sum"].all()
