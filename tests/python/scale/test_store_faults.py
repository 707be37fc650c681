"""Stores and files among kills, forks, signals, full disks and few descriptors."""

import _thread
import contextlib
import errno
import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

X = np.arange(3000, dtype=np.float32).reshape(1000, 3)


def in_child(work):
    """The exit code of a forked process that does `work`."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("it needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


@pytest.mark.parametrize("fault", ["FAULT_KILL_AT", "FAULT_FULL_AT"])
def test_a_change_that_is_stopped_at_any_step_is_all_or_none(tmp_path, fault):
    source, library = Path(__file__).parents[2] / "support/faults.c", tmp_path / "faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    steps = [sys.executable, Path(__file__).with_name("every_step.py"), tmp_path / "store", fault]
    subprocess.run(steps, env={**os.environ, "LD_PRELOAD": library}, check=True, timeout=120)


def test_the_lock_ends_with_a_killed_writer_whose_child_lives_on(tmp_path):
    hg.FeatureStore.create(tmp_path)
    wait, release = os.pipe()

    def write_fork_and_die():
        store = hg.FeatureStore.open(tmp_path)
        threading.Thread(target=store.update, args=({"x": np.zeros(1 << 30, "u1")},)).start()
        while not list(tmp_path.glob("array-*")):
            pass
        if os.fork() == 0:
            os.read(wait, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    if (writer := os.fork()) == 0:
        try:
            write_fork_and_die()
        finally:
            os._exit(1)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]) == -signal.SIGKILL
        with open(tmp_path / "hostgather.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.write(release, b"!")


def test_a_signal_handler_may_use_the_table_and_stop_its_save(tmp_path):
    store, table, seen = hg.FeatureStore.create(tmp_path), hg.UnifiedTensor(X.copy()), []

    def handler(*_):
        table[[0]] = 7
        seen.append(table[[0]].max())
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, handler)
    # Another writer's turn keeps the save waiting for as long as the test needs.
    with open(tmp_path / "hostgather.lock") as lock, pytest.raises(KeyboardInterrupt):
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(0.2, _thread.interrupt_main).start()
        try:
            store["x"] = table
        finally:
            signal.signal(signal.SIGINT, before)
    assert seen == [7] and list(hg.FeatureStore.open(tmp_path)) == []


def leave_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + count,) * 2)


def test_a_handle_never_reads_a_store_that_was_made_again(tmp_path):
    def make(value):
        shutil.rmtree(tmp_path)
        hg.FeatureStore.create(tmp_path).update({f"t{n}": [value] for n in range(50)})

    def read():
        leave_descriptors(40)
        make(1)
        old, values = hg.FeatureStore.open(tmp_path), []
        make(2)
        for name in old:
            with contextlib.suppress(hg.FormatError):
                values.append(old[name][0])
        assert set(values) <= {1} and len(values) < 50

    assert in_child(read) == 0


def test_more_entries_and_handles_than_descriptors(tmp_path):
    hg.FeatureStore.create(tmp_path).update({f"t{n}": [n] for n in range(120)})

    def walk():
        leave_descriptors(60)
        handles = [hg.FeatureStore.open(tmp_path) for _ in range(60)]
        assert [table[0] for table in handles[-1].values()] == list(range(120))
        for residency in ("load", "disk"):
            for n, table in enumerate(hg.FeatureStore.open(tmp_path, residency=residency).values()):
                with table:
                    assert table[[0]] == n

    assert in_child(walk) == 0


def test_a_full_disk_refuses_a_save_and_allows_deletions(small_disk):
    store = hg.FeatureStore.create(small_disk / "store")
    store.update({f"t{n}": X for n in range(60)})
    for name in ("t0", "t1"):
        fill(small_disk)
        with pytest.raises(OSError, match="No space"):
            store["more"] = X
        del store[name]
        assert shutil.disk_usage(small_disk).free >= X.nbytes
    store.verify()
    assert len(hg.FeatureStore.open(store.path)) == 58


def test_a_sparse_file_on_a_full_disk_is_an_error_and_no_signal(small_disk):
    np.lib.format.open_memmap(small_disk / "x.npy", "w+", "f4", (10_000, 1000))

    def use():
        table, ids = hg.open(small_disk / "x.npy", writable=True), np.arange(10_000)
        table[[9000]] = 1
        table[20:22] = 1
        for fail in (
            lambda: table.__setitem__(ids, 2),
            lambda: table.__setitem__(slice(5000, None), 2),
            lambda: table.index_add_(ids[5000:5010], np.ones((10, 1000), "f4")),
            lambda: hg.Optimizer(table, "sgd", lr=1).step([6000], np.ones((1, 1000), "f4")),
            # Here even a read takes space.
            lambda: table[ids],
            lambda: table[ids[7000:7001]],
        ):
            with pytest.raises(OSError) as failure:
                fail()
            assert failure.value.errno == errno.ENOSPC
        assert_array_equal(table[[9000, 21, 0]][:, 0], [1, 1, 0])

    assert in_child(use) == 0


def test_a_new_file_has_its_space_or_is_not_made(small_disk):
    with pytest.raises(OSError, match="No space"):
        hg.zeros((1000, 1000), "float32", path=small_disk / "large.npy")
    assert os.listdir(small_disk) == []
    table = hg.zeros(X.shape, "float32", path=small_disk / "x.npy")
    fill(small_disk)
    table[np.arange(1000)] = X
    with pytest.raises(FileExistsError):
        hg.zeros(X.shape, "float32", path=small_disk / "x.npy")
    assert_array_equal(np.load(small_disk / "x.npy"), X)
