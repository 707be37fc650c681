"""ShardedTensor over gloo on the loopback interface. Each rank runs a script beside this file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_ranks(script, arguments_of_each):
    program = [sys.executable, Path(__file__).with_name(script)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen([*program, *map(str, arguments)], env=environment)
        for arguments in arguments_of_each
    ]
    try:
        assert [child.wait(400) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize("ranks, fault", [(1, []), (2, []), (3, []), (3, ["die"]), (2, ["hang"])])
def test_every_rank_agrees_with_one_table(ranks, fault, tmp_path):
    run_ranks(
        "sharded_cases.py", [["gloo", rank, ranks, tmp_path, *fault] for rank in range(ranks)]
    )


@pytest.mark.parametrize("cases, ranks", [("training", 3), ("checkpoints", 3), ("lightning", 2)])
def test_ranks_do_as_one_process_would(cases, ranks, tmp_path):
    run_ranks(f"sharded_{cases}.py", [[rank, ranks, tmp_path] for rank in range(ranks)])
