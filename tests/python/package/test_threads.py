"""The GIL, signals and threads."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import hostgather as hg
import hostgather.torch as hgt

# Enough rows of a file for a call to count as long.
MANY = 1 << 20


@pytest.fixture
def feats(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((8, 1), "f4"))
    return hg.open(tmp_path / "x.npy", writable=True)


@contextlib.contextmanager
def soon(handler):
    """Has a signal arrive during the block's first long call."""
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt():
    raise KeyboardInterrupt


def test_a_small_gather_that_must_wait_lets_other_threads_run():
    feats, ids, few = hg.zeros((8, 1)), np.zeros(MANY, np.int64), np.array([0])
    writer = threading.Thread(target=feats.index_add_, args=(ids, np.ones(1, "f4")))
    ticks, ticks_during_gathers = [], 0

    def tick():
        while writer.is_alive():
            ticks.append(time.sleep(0.0005))

    ticker, interval = threading.Thread(target=tick), sys.getswitchinterval()
    # A thread now gets the GIL only when another lets go of it.
    sys.setswitchinterval(1000)
    try:
        writer.start()
        ticker.start()
        while writer.is_alive():
            before = len(ticks)
            assert feats[few][0, 0] in (0, MANY)
            ticks_during_gathers += len(ticks) - before
            time.sleep(0.0005)
    finally:
        sys.setswitchinterval(interval)
    ticker.join()
    assert ticks_during_gathers > 0


@pytest.mark.parametrize("options", [{}, {"bounds": "zero"}])
def test_ctrl_c_stops_a_long_gather(options):
    # The output's pages are never all touched, unless the gather runs to its end.
    feats, out = hg.UnifiedTensor(np.ones((8, 1 << 14), "f4")), np.zeros((1 << 14, 1 << 14), "f4")
    ids = np.zeros(len(out), np.int64)
    with pytest.raises(KeyboardInterrupt), soon(interrupt):
        feats.gather(ids, out=out, **options)
    assert not out[:, 0].all()
    feats[0] = 2
    assert feats[ids[:1]][0, 0] == 2


def test_ctrl_c_leaves_a_write_whole_or_undone(feats):
    ids = np.arange(MANY) % 8
    with pytest.raises(KeyboardInterrupt), soon(interrupt):
        feats.index_add_(ids, np.ones(1, "f4"))
    assert np.unique(feats[:]).tolist() in ([0], [MANY // 8])


def test_a_handler_that_calls_back_gets_an_answer(feats):
    ids, seen = np.arange(MANY) % 8, []

    def call_back():
        feats.index_add_([0], np.ones(1, "f4"))
        seen.append(np.unique(feats[np.arange(1, 8)]).tolist())

    with soon(call_back):
        feats.index_add_(ids, np.ones(1, "f4"))
    assert seen in ([[0]], [[MANY // 8]])
    assert feats[0, 0] == MANY // 8 + 1


def column(feats):
    return feats, np.s_[:, 0]


def pairs(feats):
    return feats, (np.arange(len(feats)), np.zeros(len(feats), np.int64))


def through_as_tensor(feats):
    return hgt.as_tensor(feats), np.s_[:, 0]


def through_a_weight(feats):
    return hgt.Embedding.from_pretrained(feats).weight.data, np.s_[:, :1]


@pytest.mark.parametrize("way", [column, pairs, through_as_tensor, through_a_weight])
def test_a_write_to_parts_of_rows_is_seen_whole_and_is_not_lost(way):
    feats = hg.zeros((1 << 18, 16), "float32")
    (target, key), ends, turns = way(feats), np.array([0, len(feats) - 1]), range(1, 13)
    writer = threading.Thread(target=lambda: [target.__setitem__(key, turn) for turn in turns])
    seen, additions = [], 0
    writer.start()
    while writer.is_alive():
        seen.append(feats[ends][:, 0].tolist())
        feats.index_add_(ends, np.eye(16, dtype="f4")[1])
        additions += 1
    assert all(first == last for first, last in seen)
    assert np.unique(feats[:, 0]).tolist() == [12] and feats[0, 1] == additions


def test_soak(tmp_path):
    # In a process of its own, which a deadlock with the GIL held could not end from within.
    seconds = float(os.environ.get("HOSTGATHER_SOAK_SECONDS", "3"))
    script = os.path.join(os.path.dirname(__file__), "soak.py")
    subprocess.run([sys.executable, script, tmp_path, str(seconds)], check=True)
