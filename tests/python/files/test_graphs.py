"""`import --graph`, and graphs in `info`."""

from pathlib import Path

import numpy as np
from test_folders import place, write_ogb


def counts(hg, *arguments):
    """Of the graph that an import makes, which `info` must list in the same way."""
    (graph,) = hg.json("import", *arguments, "--graph", "-o", "store")["graphs"]
    listed = hg.json("info", "store")
    assert listed["graphs"] == [graph] and not any("error" in own for own in listed["tables"])
    assert hg.run("verify", "store").returncode == 0
    return graph


def test_cora(hg, cora):
    graph = counts(hg, cora / "ogb", "--undirected", "--memory-bytes", 100_000)
    edges = np.loadtxt(cora / "ogb/raw/edge.csv.gz", int, delimiter=",")
    assert (graph["nodes"], graph["edges"]) == (2708, 2 * len(edges))
    hg.check(edges, "store", "--key", "edge")
    assert "a graph of 2708 nodes" in hg.run("info", "store").stdout


def test_ogb_with_several_types(hg):
    edges = {"raw/relations/author___writes___paper/edge": "0,1\n2,0\n"}
    write_ogb({"raw/num-node-dict": "author,paper\n7,2\n", **edges})
    graph = counts(hg, "set", "--undirected")
    assert graph["node_types"] == [{"type": "author", "nodes": 7}, {"type": "paper", "nodes": 2}]
    assert [own["type"][1] for own in graph["edge_types"]] == ["writes", "rev_writes"]


def test_marius_states_its_nodes(hg):
    np.int32([[0, 5, 1], [2, 5, 1]]).tofile(place("set/edges/train_edges.bin"))
    Path("set/dataset.yaml").write_text("num_nodes: 9\nnum_relations: 6\nnum_train: 2\n")
    graph = counts(hg, "set")
    assert (graph["nodes"], graph["edges"]) == (9, 2)


def test_text_gives_the_training_edges_and_every_node(hg):
    Path("train.txt").write_text("a b\nb c\n")
    Path("test.txt").write_text("c d\n")
    graph = counts(hg, "--edges", ".")
    assert (graph["nodes"], graph["edges"]) == (4, 2)
    assert hg.json("info", "store")["id_maps"] == [{"name": "nodes", "ids": 4}]
    graph = counts(hg, "--edges", "test.txt", "--nodes", "users", "--targets", "items", "--replace")
    assert graph["edge_types"] == [{"type": ["users", "to", "items"], "edges": 1}]


def test_a_graph_that_fails_imports_nothing(hg):
    write_ogb({"raw/num-node-list": "2\n", "raw/edge": "0,1\n2,0\n"})
    assert "source 2" in hg.run("import", "set", "--graph", "-o", "store").stderr
    write_ogb({"raw/num-node-list": "2\n3\n"})
    assert "one graph" in hg.run("import", "set", "--graph", "-o", "store").stderr
    assert not Path("store").exists()
