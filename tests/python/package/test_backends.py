import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hostgather as hg

ROOT = Path(__file__).parents[3]


def load(folder, source, *flags):
    library = folder / "libbackend.so"
    compiler = ["cc", "-std=c99", "-shared", "-fPIC", "-I", ROOT / "ffi/c/include", *flags]
    subprocess.run([*compiler, ROOT / source, "-o", library], check=True)
    return library, hg.load_backend(library)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    library, name = load(tmp_path_factory.mktemp("backend"), "examples/backend/example.c")
    assert name == "example"
    return library


def on_host(rows):
    return np.from_dlpack(rows.copy_to("cpu"))


def test_its_gather_is_the_one_called(example):
    gathers = ctypes.CDLL(example).example_gathers
    x = np.arange(12, dtype="float32").reshape(4, 3)
    feats, before = hg.UnifiedTensor(x, "example:1"), gathers()
    rows = feats.gather([3, -4], device="example:1", route="direct")
    assert (rows.device, gathers() - before) == ("example:1", 1)
    assert (on_host(rows) == x[[3, 0]]).all()
    assert "example:1" in [entry["device"] for entry in hg.devices()]


def test_what_it_lacks_falls_back(example):
    feats = hg.UnifiedTensor(np.arange(4, dtype="float16"), "example")
    with pytest.raises(hg.DeviceError, match=r"example:0.*convert"):
        feats.gather([2], device="example", dtype="float32", route="direct")
    with pytest.warns(hg.FallbackWarning, match="convert"):
        rows = on_host(feats.gather([2], device="example", dtype="float32"))
    assert (rows.dtype, rows.tolist()) == (np.float32, [2.0])


def test_one_with_only_memory_is_staged_to(tmp_path):
    load(tmp_path, "tests/rust/backends/variant.c", '-DNAME="bare"', "-DCHANGE=table.gather = NULL")
    with pytest.warns(hg.FallbackWarning, match="no gather"):
        feats = hg.UnifiedTensor(np.arange(4), "bare")
    assert on_host(feats.gather([2], device="bare")).tolist() == [2]
    with pytest.raises(hg.DeviceError, match=r"bare:0.*gather"):
        feats.gather([2], device="bare", route="direct")


def test_mistakes_are_refused(example):
    with pytest.raises(ValueError, match="is taken"):
        hg.load_backend(example)
    with pytest.raises(OSError, match=r"missing\.so"):
        hg.load_backend("./missing.so")
    with pytest.raises(ValueError, match=r"example\[:N\]"):
        hg.zeros((1,), "int8").to("unknown:0")
