"""Running cases so that one that ruins the CUDA context, crashes or hangs does not fail the rest.

Starting CUDA takes seconds, so the cases share a worker process until one fails. A new worker then
takes over at the next. The parent never starts CUDA, and so can fork.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
import unittest
from collections.abc import Callable
from typing import Any, NoReturn

SECONDS_A_CASE = 60

Cases = list[tuple[str, Callable[[], object]]]


def _work(cases: Cases, current: Any) -> None:
    for name, run in cases[current.value :]:
        print(f"{name}:", flush=True)
        started, verdict = time.monotonic(), "ok"
        signal.alarm(SECONDS_A_CASE)
        try:
            run()
        except unittest.SkipTest as why:
            verdict = f"skipped, {why}"
        except Exception:  # noqa: BLE001 (any error is the case failing)
            traceback.print_exc()
            sys.stderr.flush()
            # Releasing anything in a ruined context would only add more errors.
            os._exit(1)
        print(f"  {verdict} ({time.monotonic() - started:.1f} s)", flush=True)
        current.value += 1


def run_all(named: dict[str, Callable[[], object]]) -> NoReturn:
    """Runs the cases in order, printing each result at once, and exits with 1 if any failed."""
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401 (once, for every worker)
    forking = multiprocessing.get_context("fork")
    cases, current, failed = list(named.items()), forking.RawValue("i", 0), []
    while current.value < len(cases):
        worker = forking.Process(target=_work, args=(cases, current))
        worker.start()
        worker.join()
        if current.value < len(cases):
            failed.append(cases[current.value][0])
            hung = worker.exitcode == -signal.SIGALRM
            print(f"  FAILED ({'out of time' if hung else f'exit code {worker.exitcode}'})")
            current.value += 1
        elif worker.exitcode:
            failed.append("the worker's exit")
    print(f"{len(cases)} cases; failed: {', '.join(failed) or 'none'}")
    sys.exit(bool(failed))
