"""Checkpoints are whole: `state_dict` for every kind of table, and `save` and `load`."""

import io

import numpy as np
import pytest
import torch
from safetensors import torch as safetensors
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
ALL = torch.arange(10)


@pytest.fixture
def store(tmp_path):
    return hg.FeatureStore.create(tmp_path / "store")


@pytest.fixture(params=["map", "disk", "shared", "quantised"])
def frozen(request, tmp_path):
    """Makes a module over a table that takes no writes."""

    def make(rows, name):
        np.save(path := tmp_path / f"{name}.npy", rows.numpy())
        if request.param == "quantised":
            return hgt.Embedding.from_pretrained(hg.open(path).quantize())
        return hgt.Embedding.from_pretrained(hg.open(path, residency=request.param))

    return make


def by_torch(state, store):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def by_safetensors(state, store):
    return safetensors.load(safetensors.save(state))


def by_store(state, store):
    hgt.save(state, store)
    return hgt.load(store)


@pytest.mark.parametrize("way", [by_torch, by_safetensors, by_store])
def test_a_table_that_takes_no_writes_is_saved_and_loads_anywhere(frozen, store, way):
    module, other = frozen(X, "x"), frozen(-X, "other")
    saved, table = way(module.state_dict(), store), module.table
    with pytest.raises(RuntimeError, match="weight has other rows.*assign=True"):
        other.load_state_dict(saved)
    for loading in (module, hgt.Embedding(10, 4), nn.Embedding(10, 4), other):
        loading.load_state_dict(saved, assign=loading is other)
        assert torch.equal(loading(ALL), table[ALL])
    assert module.table is table


def test_a_table_that_takes_no_writes_is_missed_when_it_is_left_out(frozen):
    module = frozen(X, "x")
    state = module.state_dict()
    with pytest.raises(RuntimeError, match="read-only"):
        state["weight"][0].zero_()
    del state["weight"]
    assert module.load_state_dict(state, strict=False).missing_keys == ["weight"]


def test_each_table_is_an_entry_and_the_last_checkpoints_go(store):
    module = hgt.Embedding.from_pretrained(X.clone(), freeze=False)
    with pytest.raises(KeyError, match="no checkpoint"):
        hgt.load(store)
    store["labels"] = np.arange(3)
    optimizer = hgt.optim.Adagrad(module.parameters())
    state = {"model": module.state_dict(), "opt": optimizer.state_dict(), "epoch": 3}
    hgt.save(state, hg.FeatureStore.open(store.path))
    seen = hg.FeatureStore.open(store.path)
    assert set(seen) == {"labels", "checkpoint.pt", "model/weight", "opt/state/0/sum"}
    assert hgt.load(seen)["epoch"] == 3
    hgt.save({"net": module.state_dict()}, store)
    assert set(store) == {"labels", "checkpoint.pt", "net/weight"}
    assert torch.equal(hgt.Embedding.from_pretrained(store["net/weight"])(ALL), X)


class Tally(dict):
    """Unlike `defaultdict`, no library that another test imports tells torch that it is safe."""


@pytest.mark.parametrize(
    "value, words",
    [
        ([1, np.float32(0.5)], r"state\['extra'\]\[1\] is of the type float32"),
        (hg.IdMap([5, 6]), "IdMap"),
        (nn.Linear(2, 2), "Linear"),
        (Tally(), "kind of dict"),
        ({np.int64(1): 2}, "a key"),
    ],
)
def test_what_load_would_refuse_is_not_saved(store, value, words):
    hgt.save({"epoch": 1}, store)
    with pytest.raises(TypeError, match=words):
        hgt.save({"epoch": 2, "extra": value}, store)
    assert hgt.load(store) == {"epoch": 1}


def test_load_gives_what_was_saved_and_not_the_table_that_is_in_use(tmp_path):
    store = hg.FeatureStore.create(tmp_path, residency="load")
    store["weight"] = X
    module = hgt.Embedding.from_pretrained(store["weight"], freeze=False)
    hgt.save(module.state_dict(), store)
    nn.init.zeros_(module.weight)
    module.load_state_dict(hgt.load(store))
    assert_close(module(ALL), X)


def test_a_damaged_checkpoint_is_refused_and_can_be_saved_over(store, tmp_path):
    state = hgt.Embedding.from_pretrained(X.clone()).state_dict()
    hgt.save(state, store)
    for path in (tmp_path / "store").glob("*.npy"):
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(hg.FormatError, match="checksum"):
        hgt.load(hg.FeatureStore.open(store.path))
    assert_close(by_store(state, store)["weight"][ALL], X)
