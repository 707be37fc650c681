"""Drives the `hostgather` command; tests/suites/files builds it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest


class Command:
    program = os.environ.get("HOSTGATHER_COMMAND", "hostgather")

    def __init__(self, scratch):
        self.out = scratch / "gathered.out"

    def run(self, *arguments, **options):
        line = [self.program, *map(str, arguments)]
        return subprocess.run(
            line, capture_output=True, text=True, timeout=300, check=False, **options
        )

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def check(self, expected, path, *options, ids=None):
        """The rows of `path` are `expected`'s, bit for bit."""
        if ids is None:
            ids = range(len(expected))
            reading = options[:-2] if "--residency" in options else options
            assert self.json("info", path, *reading)["tables"][0]["shape"] == list(expected.shape)
        ids = np.array(ids, np.int64)
        np.save(self.out.with_suffix(".npy"), ids)
        ran = self.json(
            "gather", path, "--ids", self.out.with_suffix(".npy"), "-o", self.out, *options
        )
        rows, wanted = np.load(self.out), expected[ids]
        wanted = wanted.astype(wanted.dtype.newbyteorder("="))
        assert (ran["dtype"], rows.shape) == (wanted.dtype.name, wanted.shape)
        assert rows.tobytes() == wanted.tobytes()
        return ran

    def refuses(self, cause, path, *options):
        done = self.run("gather", path, "--ids", "0", *options)
        assert done.returncode == 1, done
        assert cause in done.stderr and Path(path).name in done.stderr, done.stderr


@pytest.fixture
def hg(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("command"))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((50, 6)).astype(np.float32)


@pytest.fixture
def cora():
    if "HOSTGATHER_TEST_DATA" not in os.environ:
        pytest.skip("HOSTGATHER_TEST_DATA is not set")
    return Path(os.environ["HOSTGATHER_TEST_DATA"]) / "cora"
