"""Checking a race's answers, and timing its calls."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from .bench import Bench
from .case import Call, Function, Race
from .machine import wait_until_quiet

OURS = "hostgather"
ROUNDS, SLOW_ROUNDS, SLOW_SECONDS = 5, 3, 0.3
TURN_SECONDS, MOST_CALLS_A_TURN = 0.05, 200


class WrongAnswer(Exception):
    pass


def _calls(bench: Bench, race: Race) -> dict[str, Call]:
    def on_host(peer: Function) -> Call:
        return Call((lambda given: bench.place(peer(given))) if bench.driver else peer)

    calls = {OURS: race.ours if isinstance(race.ours, Call) else Call(race.ours, bench.place)}
    for name, peer in {**race.peers, **race.ceilings}.items():
        calls[name] = peer if isinstance(peer, Call) else on_host(peer)
    return calls


def _arrays(answer: Any) -> list[torch.Tensor]:
    """Copies on the host, as the next call may write where this one did."""
    if isinstance(answer, Mapping):
        answer = [answer[key] for key in sorted(answer)]
    if isinstance(answer, list | tuple):
        return [array for item in answer for array in _arrays(item)]
    if isinstance(answer, torch.Tensor):
        return [answer.detach().to("cpu", copy=True)]
    if hasattr(answer, "copy_to"):
        return [from_dlpack(answer.copy_to("cpu"))]
    return [torch.from_numpy(np.array(answer))]


def _answer(bench: Bench, race: Race, call: Call, given: Any) -> tuple[list[torch.Tensor], float]:
    """Also how long it took."""
    before = None if race.writes is None else race.writes[given]
    result, seconds = _timed(bench, call, call.prepare(given))
    if race.writes is None or before is None:
        return _arrays(call.read(result)), seconds
    after, race.writes[given] = race.writes[given], before
    if torch.equal(after, before):
        raise WrongAnswer("a call that should write changed nothing")
    return [after], seconds


def _agree(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> bool:
    def close(one: torch.Tensor, other: torch.Tensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return one.allclose(other, tolerance, tolerance) if tolerance else one.equal(other)

    return len(found) == len(expected) and all(map(close, found, expected))


def _timed(bench: Bench, call: Call, argument: Any) -> tuple[Any, float]:
    run, clock, driver = call.run, time.perf_counter, bench.driver
    bench.wait()
    started = clock()
    result = run(argument)
    if driver:
        driver.wait()
    return result, clock() - started


def check(bench: Bench, race: Race) -> dict[str, float]:
    """Gives every call one input, and raises unless they agree. Returns how long each took."""
    if not race.peers and not race.expected:
        raise WrongAnswer("there is no peer and no expected answer to check against")
    given, seconds = race.inputs(), {}
    judge, right = "the expected answer", race.expected and _arrays(race.expected(given))
    for name, call in _calls(bench, race).items():
        if name in race.ceilings:
            seconds[name] = _timed(bench, call, call.prepare(given))[1]
            continue
        answer, seconds[name] = _answer(bench, race, call, given)
        if not isinstance(right, list):
            judge, right = name, answer
        elif not _agree(answer, right, race.tolerance):
            raise WrongAnswer(f"{name} disagrees with {judge}")
    return seconds


def _turn(bench: Bench, race: Race, call: Call, most_calls: int) -> list[float]:
    inputs = [race.inputs() for _ in range(most_calls)]
    times: list[float] = []
    if race.back_to_back:
        wait_until_quiet()
    deadline = time.perf_counter() + TURN_SECONDS
    while inputs and (not times or time.perf_counter() < deadline):
        argument = call.prepare(inputs.pop())
        if not race.back_to_back:
            bench.do_framework_work()
        times.append(_timed(bench, call, argument)[1])
    return times


def measure(bench: Bench, race: Race) -> dict[str, float]:
    """The seconds of each contender's median call, ours first. They take turns, in rotation."""
    estimates, calls = check(bench, race), _calls(bench, race)
    rounds = SLOW_ROUNDS if max(estimates.values()) > SLOW_SECONDS else ROUNDS
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(bench.size(rounds, tiny=1)):
        for name, call in calls.items():
            count = min(1 + int(TURN_SECONDS / estimates[name]), MOST_CALLS_A_TURN)
            times[name] += _turn(bench, race, call, bench.size(count, tiny=1))
            estimates[name] = statistics.median(times[name])
    return estimates
