"""Scenarios for test_openmp.py. It runs in a new process, whose threads it can account for.

python beside_torch.py SCENARIO...
"""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import torch

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((5000, 128), np.float32)
IDS = RANDOM.integers(len(TABLE), size=20_000)


def threads():
    return len(os.listdir("/proc/self/task"))


def pool_threads():
    """The library's own. A thread takes its name only once it runs."""
    time.sleep(0.2)
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return sum(name.startswith("hostgather-") for name in names)


def gather():
    import hostgather as hg

    assert np.array_equal(hg.UnifiedTensor(TABLE)[IDS], TABLE[IDS])


def torch_works():
    assert torch.ones(1 << 20).mul(2).sum() == 2 << 20


def in_child(*steps):
    child = os.fork()
    if not child:
        signal.alarm(60)
        try:
            for step in steps:
                step()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"


def gather_on_pool():
    gather()
    assert pool_threads() == 2


def fork_after_we_start_the_team():
    # On a busy host, the pool may serve from the third call on.
    for _ in range(2):
        before = threads()
        gather()
        assert pool_threads() == 0 and threads() == before + 2
        in_child(torch_works, gather_on_pool)


def fork_before_our_import():
    torch_works()
    assert "hostgather" not in sys.modules
    in_child(gather_on_pool)


def another_thread_starts_no_team():
    before = threads()
    other = threading.Thread(target=gather)
    other.start()
    other.join()
    assert (pool_threads(), threads()) == (2, before + 2)


def results():
    """Of subnormal numbers too, which only the caller has been told to flush."""
    import hostgather as hg

    table = hg.UnifiedTensor(TINY.copy())
    pooled = table.gather_pooled(IDS, np.arange(0, len(IDS), 5))
    hg.Optimizer(table, "adagrad", lr=0.1).step(IDS, TABLE[IDS])
    table.index_add_(IDS, TINY[IDS])
    return pooled.tobytes(), table[:].tobytes()


TINY = TABLE * np.where(np.arange(128) % 2, 1e-40, 1).astype(np.float32)


def results_are_the_same_on_the_team_and_the_pool():
    torch_works()
    found = []
    for team in (3, 2, 1):
        torch.set_num_threads(team)
        found.append(results())
        torch.set_flush_denormal(True)
        found.append(results())
        torch.set_flush_denormal(False)
    assert pool_threads() == 2
    assert found[0] != found[1] and found == found[:2] * 3


if __name__ == "__main__":
    torch.set_num_threads(3)
    for scenario in sys.argv[1:]:
        globals()[scenario]()
