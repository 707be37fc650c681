"""A bad id that a device met is never lost."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import hostgather as hg

READS = {
    "gather": lambda feats, store: feats[[0]],
    "small gather": lambda feats, store: feats[np.array([0])],
    "pool": lambda feats, store: feats.gather_pooled([[0]]),
    "row": lambda feats, store: feats[0],
    "view": lambda feats, store: np.asarray(feats),
    "pickle": lambda feats, store: pickle.dumps(feats),
    "quantize": lambda feats, store: feats.quantize(),
    "save": lambda feats, store: store.update({"y": feats}),
    "append": lambda feats, store: store.append("x", feats),
}


@pytest.mark.parametrize("read", READS)
def test_the_host_does_not_read_past_a_write_that_was_called_off(cuda, tmp_path, read):
    feats, store = hg.zeros((8, 4)), hg.FeatureStore.create(tmp_path / "store")
    store["x"] = feats
    feats.index_add_(cuda.array([1, 99]), cuda.array(np.ones((2, 4), "f4")))
    with pytest.raises(IndexError, match="id 99 at position 1"):
        READS[read](feats, store)
    assert list(store) == ["x"] and len(store["x"]) == 8
    READS[read](feats, store)


PROGRAM = """
import atexit, ctypes
import hostgather as hg
from producer import Driver

cuda, feats = Driver(ctypes.CDLL("libcuda.so")), hg.zeros((8, 4))
atexit.register(print, "handlers ran")
"""


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("feats[cuda.array([99])]", "id 99"),
        ("feats[cuda.array([99]), 1:]; raise SystemExit(0)", "id 99"),
        ("feats[cuda.array([99])]; del feats", "id 99"),
        ("feats.gather_pooled(cuda.array([0]), cuda.array([7]))", "offset 0"),
        ("feats[cuda.array([99])]\ntry: feats.synchronize()\nexcept IndexError: pass", None),
    ],
)
def test_a_program_ends_with_the_error_that_nobody_saw(cuda, ending, error):
    command = [sys.executable, "-c", PROGRAM + ending]
    ended = subprocess.run(
        command, check=False, cwd=os.path.dirname(__file__), capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (int(error is not None), "handlers ran\n")
    assert f"IndexError: {error}" in ended.stderr if error else not ended.stderr
