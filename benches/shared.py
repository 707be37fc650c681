"""The memory of several processes that open one file, with a copy each and with one between them.

    benches/run shared [--table-gib 2] [--processes 4]

The figure is their summed PSS above what they had when idle, after each has read every page.
"""

import argparse
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
from scale_support import GIB, MIB, check, memory, table_file

import hostgather as hg


def user(path: Path, residency: str, line: Any) -> None:
    line.send("idle")
    line.recv()
    started = time.perf_counter()
    table = hg.open(path, residency=residency)
    seconds = time.perf_counter() - started
    for ids in np.array_split(np.arange(0, len(table), 8), 1000):
        check(table[ids], ids)
    line.send(seconds)
    line.recv()


def measure(path: Path, residency: str, processes: int) -> tuple[int, float]:
    """The growth of PSS, and the seconds until the last process had the table."""
    context = multiprocessing.get_context("spawn")
    lines, theirs = zip(*(context.Pipe() for _ in range(processes)), strict=True)
    users = [context.Process(target=user, args=(path, residency, line)) for line in theirs]
    for process, line in zip(users, theirs, strict=True):
        process.start()
        line.close()
    sizes = []
    for _ in ("idle", "open"):
        answers = [line.recv() for line in lines]
        sizes.append(sum(memory("Pss:", str(process.pid), "smaps_rollup") for process in users))
        for line in lines:
            line.send("go on")
    for process in users:
        process.join()
    return sizes[1] - sizes[0], max(answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-gib", type=int, default=2)
    parser.add_argument("--processes", type=int, default=4)
    options = parser.parse_args()
    size = options.table_gib * GIB
    with table_file(size) as path:
        print(options)
        for residency in ("load", "shared"):
            grown, seconds = measure(path, residency, options.processes)
            print(
                f"{residency:<7} +{grown / MIB:,.0f} MiB, {grown / size:.3f} times the table; "
                f"open after {seconds:.2f} s"
            )


if __name__ == "__main__":
    main()
