"""What users stored with a release opens, whole."""

import pickle
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hostgather as hg
import hostgather.torch as hgt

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


@pytest.mark.parametrize("way", ["torch.save", "store", "pickle"])
def test_training_goes_on_from_what_the_torch_modules_stored(way):
    folder = FIXTURES / "torch-v0.1"
    recipe = SimpleNamespace(**runpy.run_path(str(folder / "make.py")))
    unbroken, model = recipe.new_model(), recipe.new_model()
    of_unbroken, optimizers = recipe.new_optimizers(unbroken), recipe.new_optimizers(model)
    if way == "pickle":
        model, optimizers, features = pickle.loads((folder / "objects.pickle").read_bytes())
        assert torch.equal(features[:], recipe.ROWS)
    else:
        is_store = way == "store"
        saved = hgt.load(hg.FeatureStore.open(folder / "store")) if is_store else None
        saved = saved or torch.load(folder / "state.pt")
        # It has no key for the quantised table.
        model.load_state_dict(saved["model"])
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
    recipe.train(model, optimizers)
    recipe.train(unbroken, of_unbroken), recipe.train(unbroken, of_unbroken)
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict())
