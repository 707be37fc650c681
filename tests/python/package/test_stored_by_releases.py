"""What users stored with a release opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hostgather as hg

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("residency", ["auto", "load", "disk"])
def test_a_version_1_store_keeps_its_tables_and_graph_through_a_change(tmp_path, residency):
    path = shutil.copytree(FIXTURES / "store-v1-graph", tmp_path / "store")
    changed = hg.FeatureStore.open(path)
    changed["new"] = np.arange(3)
    del changed["new"]

    store = hg.FeatureStore.open(path, device="cpu", residency=residency)
    store.verify()
    x = torch.from_numpy((np.arange(360, dtype=np.float32).reshape(60, 6) - 100) / 7)
    rows = torch.arange(60)
    assert list(store) == ["x", "ein Name/ü", "brain", "small"]
    assert torch.equal(store["x"][rows], x)
    assert torch.equal(store["ein Name/ü"][rows], rows % 3 == 0)
    assert torch.equal(store["brain"][rows], x.to(torch.bfloat16))
    step = x.abs().amax(1, keepdim=True) / 127
    assert ((store["small"][rows] - x).abs() <= 0.51 * step).all()
    edges = zip(*hg.Graph.load(store, "links").to_edges(), strict=True)
    assert sorted(edges) == sorted((edge * edge % 59, edge * 7 % 53) for edge in range(700))
