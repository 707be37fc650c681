"""Whose threads run the CPU's loops: torch's OpenMP team, or the library's pool."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SETTINGS = ("HOSTGATHER_NUM_THREADS", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")


def python(*arguments, **settings):
    inherited = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    command, environment = [sys.executable, *arguments], inherited | settings
    return subprocess.check_output(command, env=environment, timeout=300, text=True)


@pytest.mark.parametrize(
    "scenarios",
    [
        ["fork_after_we_start_the_team", "another_thread_starts_no_team"],
        ["fork_before_our_import", "results_are_the_same_on_the_team_and_the_pool"],
    ],
    ids=" and ".join,
)
def test_beside_torch(scenarios):
    python(Path(__file__).with_name("beside_torch.py"), *scenarios, HOSTGATHER_NUM_THREADS="3")


COUNT_THREADS = """
import os, numpy as np, hostgather as hg
before = len(os.listdir("/proc/self/task"))
hg.UnifiedTensor(np.ones((1, 128)))[np.zeros(20_000, int)]
print(len(os.listdir("/proc/self/task")) - before + 1)
"""


def test_a_rank_takes_its_share_of_the_cores_unless_told_otherwise():
    whole = int(python("-c", COUNT_THREADS))
    if not 2 <= whole < 64:
        pytest.skip("needs 2 to 63 cores")
    assert int(python("-c", COUNT_THREADS, LOCAL_WORLD_SIZE="2")) == whole // 2
    assert int(python("-c", COUNT_THREADS, LOCAL_WORLD_SIZE="2", HOSTGATHER_NUM_THREADS="3")) == 3
