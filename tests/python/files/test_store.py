"""import, info and verify, and what a store survives."""

import itertools
import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest


def manifest(store="store"):
    return json.loads(Path(store, "hostgather.json").read_text())


def read_with_numpy(store="store"):
    return {
        name: np.load(Path(store, entry["arrays"]["rows"]["file"]), mmap_mode="r")
        for name, entry in manifest(store)["entries"].items()
    }


def test_names_are_text_and_numpy_reads_the_rows(hg, x):
    np.save("a.npy", x.T)
    names = ["../up", "/", "a\nb", "é", "hostgather.json", "x" * 1000]
    for name in names:
        hg.json("import", "a.npy", "-o", "store", "--name", name)
    assert sorted(os.listdir()) == ["a.npy", "store"]
    assert list(read_with_numpy()) == names
    assert all(rows.offset == 4096 and (rows == x.T).all() for rows in read_with_numpy().values())


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64"])
def test_conversion_rounds_as_numpy_does(hg, name):
    rng = np.random.default_rng(2)
    values = (rng.uniform(-1, 1, 300_000) * 2.0 ** rng.integers(-30, 9, 300_000)).astype("f4")
    np.save("a.npy", values)
    hg.json("import", "a.npy", "-o", "store", "--as", name)
    hg.check(values.astype(getattr(ml_dtypes, name, name)), "store")


@pytest.mark.parametrize(
    "value, name", [(7e4, "f16"), (0.5, "i32"), (-1, "u8"), (np.nan, "i64"), (2, "bool")]
)
def test_a_value_that_does_not_fit_changes_nothing(hg, value, name):
    np.save("a.npy", [[0, 1], [1, value]])
    done = hg.run("import", "a.npy", "-o", "store", "--as", name)
    assert "a.npy: row 1, column 1" in done.stderr and "does not fit" in done.stderr
    assert os.listdir() == ["a.npy"], "the store that was made for it is gone"


def test_a_saved_file_keeps_its_permissions(hg, x):
    np.save("a.npy", x)
    Path("out.npy").touch(0o600)
    hg.json("gather", "a.npy", "--ids", "0", "-o", "out.npy")
    assert Path("out.npy").stat().st_mode & 0o777 == 0o600 and np.load("out.npy").shape == (1, 6)


def test_the_names_of_files_cannot_steer_the_terminal(hg):
    os.mkdir("in\x1b[2J")
    np.save("in\x1b[2J/x.npy", [1])
    Path("in\x1b[2J/a\x1b[31m.csv").write_text("a,b\n1,x\n2\n")
    for words in (["info"], ["import", "-o", "s"], ["import", "-o", "\x1b", "--skip-unreadable"]):
        done = hg.run(*words, "in\x1b[2J")
        assert "\\u{1b}" in done.stdout + done.stderr and "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("fault", ["FAULT_KILL_AT", "FAULT_FULL_AT"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_writer_stopped_at_every_step(hg, x, fault, exists):
    source = Path(__file__).parents[2] / "support/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "faults.so", source, "-ldl"], check=True)
    old, new = {"a": x, "b": x + 1} if exists else {}, {"a": np.tile(x, (2000, 1)), "c": x + 2}
    np.savez("old.npz", **old), np.savez("new.npz", **new), np.save("d.npy", x)
    outcomes = set()
    for step in itertools.count(1):
        shutil.rmtree("store", ignore_errors=True)
        if exists:
            hg.json("import", "old.npz", "-o", "store")
        faults = {**os.environ, "LD_PRELOAD": os.path.abspath("faults.so"), fault: str(step)}
        if hg.run("import", "new.npz", "-o", "store", "--replace", env=faults).returncode == 0:
            break
        hg.json("import", "d.npy", "-o", "store")
        found = read_with_numpy()
        expected = {**old, **(new if "c" in found else {}), "d": x}
        assert found.keys() == expected.keys()
        assert all(np.array_equal(found[name], expected[name]) for name in found)
        assert hg.json("verify", "store")["ok"]
        assert len(os.listdir("store")) == len(found) + 2, "leftovers are cleared"
        outcomes.add("c" in found)
    assert step > 12 and outcomes == {False, True}


def test_writers_take_turns(hg, x):
    np.save("a.npy", x)
    line = [hg.program, "import", "a.npy", "-o", "store", "--name"]
    writers = [subprocess.Popen([*line, str(n)], stdout=subprocess.DEVNULL) for n in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert len(hg.json("verify", "store")["entries"]) == 8


def test_verify_finds_one_changed_byte(hg, x):
    np.savez("a.npz", a=x, b=x)
    hg.json("import", "a.npz", "-o", "store")
    file = Path("store", manifest()["entries"]["b"]["arrays"]["rows"]["file"])
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    done = hg.run("verify", "store", "--json")
    assert done.returncode == 1
    assert [entry["ok"] for entry in json.loads(done.stdout)["entries"]] == [True, False]


@pytest.mark.parametrize("field", ["kind", "encoding", "dtype"])
def test_what_a_later_release_wrote(hg, x, field):
    np.savez("a.npz", a=x, b=x)
    hg.json("import", "a.npz", "-o", "store")
    later = manifest()
    later["entries"]["b"][field] = "novel"
    Path("store/hostgather.json").write_text(json.dumps(later))
    hg.refuses(f'{field} "novel"', "store", "--key", "b")
    hg.json("import", "a.npz", "-o", "store", "--key", "a", "--replace")
    hg.check(x, "store", "--key", "a")
    assert manifest()["entries"]["b"] == later["entries"]["b"]
    assert (read_with_numpy()["b"] == x).all()
    Path("store/hostgather.json").write_text(json.dumps({**later, "version": 2}))
    hg.refuses("version 2", "store", "--key", "a")


def test_a_directory_of_other_files_is_left_alone(hg, x):
    np.save("a.npy", x)
    assert "not empty" in hg.run("import", "a.npy", "-o", ".").stderr
    assert os.listdir() == ["a.npy"]


def test_the_bar_shows_only_on_a_terminal(hg, x):
    np.save("a.npy", x)
    assert hg.run("import", "a.npy", "-o", "store").stderr == ""
    screen, terminal = pty.openpty()
    line, env = [hg.program, "import", "a.npy", "-o", "other"], {**os.environ, "TERM": "xterm"}
    subprocess.run(line, stderr=terminal, stdout=terminal, env=env, check=True)
    assert b" left" in os.read(screen, 4096)
