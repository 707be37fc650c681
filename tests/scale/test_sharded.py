"""ShardedTensor over gloo on the loopback interface. The cases are in sharded_cases.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks, fault", [(1, []), (2, []), (3, []), (3, ["die"]), (2, ["hang"])])
def test_every_rank_agrees_with_one_table(ranks, fault, tmp_path):
    program = [sys.executable, Path(__file__).with_name("sharded_cases.py"), "gloo"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen([*program, str(rank), str(ranks), tmp_path, *fault], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [child.wait(180) for child in children] == [0] * ranks
    finally:
        for child in children:
            child.kill()
