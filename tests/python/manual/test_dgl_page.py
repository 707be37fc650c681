"""The examples on the manual's page for DGL, which tests/peers/run installs."""

import dgl
import torch
from dgl import graphbolt as gb
from pages import EDGES, IDS, NODES, X, run


def test_dgl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = dgl.graph(tuple(torch.from_numpy(EDGES)), num_nodes=NODES)
    seeds = gb.ItemSampler(gb.ItemSet(torch.from_numpy(IDS), names="seeds"), batch_size=64)
    datapipe = seeds.sample_neighbor(gb.from_dglgraph(g, is_homogeneous=True), [2])
    names = run("docs/dgl.md", needs_torch_cuda=True, dgl=dgl, gb=gb, g=g, datapipe=datapipe)
    (batch,) = names["datapipe"]
    assert (batch.node_features["feat"].numpy() == X[batch.node_ids()]).all()
    assert (names["x"].numpy() == X[names["blocks"][0].srcdata[dgl.NID]]).all()
