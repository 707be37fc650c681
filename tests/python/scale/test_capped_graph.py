"""A graph whose edges are four times the private memory that the process may take."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("capped_graph.py")


@pytest.mark.parametrize(("cap_mib", "source"), [(16, "table"), (128, "text")])
def test_it_is_built_and_trained_on(tmp_path, cap_mib, source):
    if source == "text" and "HOSTGATHER_LARGE_GRAPH" not in os.environ:
        pytest.skip("it needs a release build; set HOSTGATHER_LARGE_GRAPH to run it")
    # Each thread's stack and buffers count against the cap.
    env = {**os.environ, "HOSTGATHER_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, str(cap_mib), source]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=600)
