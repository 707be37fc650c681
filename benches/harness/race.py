"""Timing contenders in turns, with every answer checked."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from .machine import threads, wait_until_quiet
from .workloads import Ids, IdStream, Rows, as_bytes

# A turn is several calls where they are short, so that a cold first call is not the median.
TURN_BYTES = 64 << 20
MOST_CALLS_A_TURN = 30
CHECK_BYTES = 512 << 10
_checkers = ThreadPoolExecutor(threads())


def _as_is(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Contender:
    """Only `gather` is timed. It takes what `prepare` makes of the ids, and `read` takes its result."""

    name: str
    gather: Callable[[Any], Any]
    prepare: Callable[[Ids], Any] = _as_is
    # None for a ceiling, which copies as many bytes but gathers nothing.
    read: Callable[[Any], Rows] | None = np.asarray


def check(name: str, answer: Rows, table: Rows, ids: Ids) -> None:
    row_bytes, given = table[0].nbytes, as_bytes(answer)
    step = max(1, CHECK_BYTES // row_bytes)

    def is_right(start: int) -> bool:
        expected = as_bytes(table.take(ids[start : start + step], axis=0))
        return np.array_equal(given[start * row_bytes :][: len(expected)], expected)

    starts = range(0, len(ids), step)
    verdicts = _checkers.map(is_right, starts) if len(starts) > 64 else map(is_right, starts)
    if len(given) != len(ids) * row_bytes or not all(verdicts):
        raise SystemExit(f"{name} gave wrong rows for {len(ids)} ids of {row_bytes} bytes")


def call(contender: Contender, table: Rows, ids: Ids) -> float:
    """The seconds of one checked call."""
    gather, argument = contender.gather, contender.prepare(ids)
    started = time.perf_counter()
    answer = gather(argument)
    seconds = time.perf_counter() - started
    if contender.read:
        check(contender.name, contender.read(answer), table, ids)
    return seconds


def race(
    contenders: list[Contender], table: Rows, stream: IdStream, size: int, rounds: int
) -> dict[str, float]:
    """Each contender's seconds for a batch of `size` ids: the median call of its best turn."""
    calls = min(max(TURN_BYTES // (size * max(table[0].nbytes, 256)), 1), MOST_CALLS_A_TURN)
    best = {contender.name: math.inf for contender in contenders}
    for contender in contenders * rounds:
        wait_until_quiet()
        turn = [call(contender, table, stream.take(size)) for _ in range(calls)]
        best[contender.name] = min(best[contender.name], statistics.median(turn))
    return best
