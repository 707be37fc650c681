"""Stops each kind of change to a store at each of its steps, and checks what is left.

Run with tests/support/faults.c preloaded. That counts a process's changes to the disk, so all the
work is done in forked children, whose counts start alike.
"""

import itertools
import os
import shutil
import sys
import traceback

import numpy as np

import hostgather as hg

PATH, FAULT = sys.argv[1:]
X = np.arange(600_000, dtype=np.int32).reshape(-1, 3)
OLD = {"w": X[:9], "w.sum": X[:9] + 1}
CHANGES = [
    (lambda store: store.update({"w": X, "w.sum": -X[:5]}), {"w": X, "w.sum": -X[:5]}),
    (lambda store: store.append("w", X[9:20]), {**OLD, "w": X[:20]}),
    (lambda store: store.clear(), {}),
]


def in_child(work, *arguments):
    """What `work` returns, as the exit code of a child."""
    if (child := os.fork()) == 0:
        code = 99
        try:
            code = work(*arguments) or 0
        except Exception:  # noqa: BLE001
            traceback.print_exc()
        os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def start_again():
    shutil.rmtree(PATH, ignore_errors=True)
    hg.FeatureStore.create(PATH).update(OLD)


def stop_at(step, change):
    store = hg.FeatureStore.open(PATH)
    os.environ[FAULT] = str(step)
    try:
        change(store)
    except OSError:
        return 1
    return 0


def which_state(states):
    store = hg.FeatureStore.open(PATH)
    store.verify()
    found = {name: np.array(table) for name, table in store.items()}
    store.clear()
    assert sorted(os.listdir(PATH)) == ["hostgather.json", "hostgather.lock"], "leftovers go"
    return [
        state.keys() == found.keys() and all(np.array_equal(state[n], found[n]) for n in found)
        for state in states
    ].index(True)


for change, new in CHANGES:
    outcomes = []
    for step in itertools.count(1):
        assert in_child(start_again) == 0
        code = in_child(stop_at, step, change)
        outcomes.append(in_child(which_state, [OLD, new]))
        assert code in (0, 1, -9)
        if code == 0:
            break
    assert len(outcomes) > 4 and outcomes == sorted(outcomes) and set(outcomes) == {0, 1}, outcomes
