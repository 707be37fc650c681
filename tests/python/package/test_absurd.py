"""No size ends the process: each public call gives its result or an error. See absurd.py."""

import json
import subprocess
import sys

import absurd


def test_every_public_call_is_swept():
    assert set(absurd.public_calls()) - set(absurd.CASES) == set(absurd.WITHOUT_A_SIZE)


def test_no_size_aborts_panics_or_runs_on(tmp_path):
    # From a process without torch, which forks quickly.
    sweep = subprocess.run(
        [sys.executable, absurd.__file__, tmp_path], check=True, stdout=subprocess.PIPE
    )
    outcomes = json.loads(sweep.stdout)
    assert len(outcomes) > len(absurd.CASES)
    assert {case: fault for case, fault in outcomes.items() if fault} == {}
