"""Files that are saved over, trainers that are killed, and writers that no lock keeps apart."""

import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

ONES = np.ones((9999, 64), np.float32)
TESTS = Path(__file__).parents[2]


def started(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def in_child(work):
    """The exit code of a forked process that does `work`."""
    child = started(work)
    child.join(60)
    child.kill()
    return child.exitcode


CHANGES = {
    "shorter": lambda path: np.save(path, ONES[:3]),
    "wider": lambda path: np.save(path, ONES.astype("f8")),
    "emptied": lambda path: os.truncate(path, 0),
    "cut in a page": lambda path: os.truncate(path, 200),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["default", "writable", "shards", "disk"])
def test_a_file_that_is_saved_over_gives_an_error(tmp_path, how, change):
    np.save(path := tmp_path / "x.npy", ONES)
    np.save(other := tmp_path / "other.npy", ONES)
    store = hg.FeatureStore.create(tmp_path / "store")

    def use():
        options = {"writable": {"writable": True}, "disk": {"residency": "disk"}}.get(how, {})
        table = hg.open([path, other] if how == "shards" else path, **options)
        CHANGES[change](path)
        uses = [
            lambda: table[[9000]],
            lambda: table[9000],
            lambda: table[8990:9000],
            lambda: table.gather_pooled([9000], offsets=[0]),
            lambda: store.update(x=table),
        ]
        if how == "writable":
            uses += [lambda: table.__setitem__([0], 2), table.flush]
        for call in uses:
            with pytest.raises(hg.FormatError, match="x.npy"):
                call()

    assert in_child(use) == 0


def test_a_file_that_is_renamed_over_or_edited_in_place_still_serves(tmp_path):
    np.save(path := tmp_path / "x.npy", ONES)
    table = hg.open(path)
    np.load(path, mmap_mode="r+")[[0, -1]] = 2
    np.save(tmp_path / "new.npy", ONES[:3])
    os.replace(tmp_path / "new.npy", path)
    assert table[[0, 1, -1]][:, 0].tolist() == [2, 1, 2]


def test_a_file_that_is_saved_over_during_gathers_gives_its_rows_or_an_error(tmp_path):
    path, ids = tmp_path / "x.npy", np.arange(9999).repeat(4)

    def race():
        for turn in range(20):
            np.save(path, ONES)
            table = hg.open(path)
            saver = threading.Timer(turn / 2000, np.save, (path, np.zeros((turn * 400, 64))))
            saver.start()
            with pytest.raises(hg.FormatError, match="saved over"):
                while True:
                    assert table[ids].min() == 1
            saver.join()

    assert in_child(race) == 0


def test_a_bus_error_of_the_programs_own_still_ends_it(tmp_path):
    np.save(path := tmp_path / "x.npy", ONES)

    def fault():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        table, own = hg.open(path), np.load(path, mmap_mode="r")
        os.truncate(path, 0)
        return table, own.sum()

    assert in_child(fault) == -signal.SIGBUS


def trainer(path, algorithm="adagrad"):
    return hg.Optimizer(hg.open(path, writable=True), algorithm, lr=1)


@pytest.mark.parametrize("algorithm", ["sgd", "adagrad"])
def test_training_never_resumes_from_half_a_step(tmp_path, algorithm):
    def train():
        optimizer = trainer(path, algorithm)
        while True:
            optimizer.step(np.arange(len(ONES)), ONES)

    for trial in range(20):
        np.save(path := tmp_path / f"{trial}.npy", 0 * ONES)
        child, rows = started(train), np.load(path, mmap_mode="r")
        while not rows[-1, 0]:
            time.sleep(0.001)
        # A step of a live process is no reason to refuse.
        trainer(path, algorithm)
        child.kill()
        child.join()
        try:
            trainer(path, algorithm)
        except ValueError as error:
            assert "half a step" in str(error)
            break
        assert len(np.unique(rows)) == 1
    else:
        pytest.fail("no kill came during a step")
    for state in tmp_path.glob(f"{trial}.npy.*.npy"):
        state.unlink()
    assert trainer(path, algorithm).steps == 0


@pytest.fixture
def with_faults(tmp_path):
    library = tmp_path / "faults.so"
    source = TESTS / "support/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)

    def run(program, **faults):
        line = [sys.executable, "-c", "import os, hostgather as hg, numpy as np\n" + program]
        environment = {**os.environ, "LD_PRELOAD": library, **faults}
        subprocess.run(line, env=environment, cwd=tmp_path, check=True, timeout=120)

    return run


def test_a_kill_while_the_state_is_made_does_not_block_the_restart(with_faults):
    with_faults("""
for step in range(1, 40):
    np.save(path := f"{step}.npy", np.zeros((5, 2)))
    make = lambda: hg.Optimizer(hg.open(path, writable=True), "adam", lr=1)
    if os.fork() == 0:
        os.environ["FAULT_KILL_AT"] = str(step)
        make()
        os._exit(0)
    was_killed = os.wait()[1] != 0
    assert make().steps == 0
    if not was_killed:
        break
assert 5 < step < 39, step
""")


def test_the_state_of_a_table_that_was_saved_over_is_refused(tmp_path):
    np.save(path := tmp_path / "w.npy", ONES)
    for algorithm in ("adagrad", "sgd"):
        trainer(path, algorithm).step([0], ONES[:1])
    np.load(path, mmap_mode="r+")[:] = 3
    assert trainer(path).steps == trainer(path, "sgd").steps == 1
    np.save(path, ONES)
    with pytest.raises(ValueError, match="w.npy.*an earlier file"):
        trainer(path)
    assert trainer(path, "sgd").steps == 0
    assert_array_equal(np.load(path), ONES)


def test_state_files_are_as_private_as_their_table(tmp_path):
    np.save(path := tmp_path / "w.npy", ONES)
    for mode in (0o640, 0o600):
        path.chmod(mode)
        trainer(path, "adam")
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [mode] * 4


def test_training_goes_on_from_the_files_of_release_0_1(tmp_path):
    path = shutil.copytree(TESTS / "fixtures/optimizer-0.1", tmp_path / "copy") / "w.npy"
    trainer(path).step([1], np.full((1, 2), 4, "f4"))
    optimizer = trainer(path)
    assert optimizer.steps == np.load(f"{path}.adagrad.steps.npy")[0] == 2
    assert optimizer.state["sum"][:, 0].tolist() == [0, 25, 0]
    assert np.load(path)[:, 0] == pytest.approx([0, -1.8, 0])


def test_writers_take_turns_where_locks_do_not_reach(with_faults):
    with_faults(
        """
hg.FeatureStore.create("store")
for writer in range(3):
    if os.fork() == 0:
        store = hg.FeatureStore.open("store")
        for turn in range(15):
            store[f"{writer}/{turn}"] = np.full(50_000, turn)
        os._exit(0)
assert [os.wait()[1] for _ in range(3)] == [0] * 3
store = hg.FeatureStore.open("store")
store.verify()
assert len(store) == 45
""",
        FAULT_NO_LOCKS="1",
    )


def test_the_overflow_user_of_a_namespace_shares_no_table(tmp_path):
    if not shutil.which("unshare") or subprocess.call(["unshare", "--user", "true"]):
        pytest.skip("it needs the right to make a user namespace")
    np.save(path := tmp_path / "x.npy", ONES)
    program = f"import hostgather as hg; print(hg.open({str(path)!r}, residency='shared').info())"
    line = ["unshare", "--user", sys.executable, "-c", program]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "overflow user" in done.stderr and "'allocated'" in done.stdout


def test_text_ids_that_do_not_fit_in_memory_are_an_error():
    def exhaust():
        ids, rows = hg.IdMap(["ab"]), np.zeros(3_000_000, "i1")
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (120 << 20),) * 2)
        with pytest.raises(MemoryError):
            ids.to_ids(rows)

    assert in_child(exhaust) == 0
