"""Random rows of a file on disk, beside `np.load(mmap_mode="r")[ids]`, with the page cache cold.

    benches/run disk [--table-gib 16] [--cache-mib 1024] [--batch 5000] [--batches 4]

Each reader runs in a process of its own on the same ids. TMPDIR must be on the disk to measure.
"""

import argparse
import multiprocessing
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from scale_support import GIB, MIB, ROW_BYTES, check, memory, table_file

import hostgather as hg


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(reader: str, path: Path, options: argparse.Namespace) -> tuple[list[float], int, int]:
    """Each batch's seconds, the growth of peak resident memory, and the bytes read."""
    random, idle = np.random.default_rng(0), memory("VmRSS:")
    evict(path)
    before = memory("read_bytes:", file="io") // 1024
    table: Any = np.load(path, mmap_mode="r")
    if reader == "hostgather":
        table = hg.open(path, residency="disk", disk_cache_bytes=options.cache_mib * MIB)
    seconds = []
    for _ in range(options.batches):
        ids = random.integers(len(table), size=options.batch)
        started = time.perf_counter()
        rows = table[ids]
        seconds.append(time.perf_counter() - started)
        check(rows, ids)
    read = memory("read_bytes:", file="io") // 1024 - before
    if reader == "hostgather":
        # Memory is judged with the cache full and turning over.
        for start in range(
            0, min(len(table), 2 * options.cache_mib * MIB // ROW_BYTES), options.batch
        ):
            rows = table[np.arange(start, min(len(table), start + options.batch))]
    return seconds, memory("VmHWM:") - idle, read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("table-gib", 16), ("cache-mib", 1024), ("batch", 5000), ("batches", 4)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    totals = []
    with table_file(options.table_gib * GIB) as path:
        print(f"{options}; rows of {ROW_BYTES} bytes")
        for reader in ("hostgather", "numpy"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak, read = pool.apply(run, (reader, path, options))
            totals.append(sum(seconds))
            print(
                f"{reader:<10} {options.batch * options.batches / sum(seconds):>9,.0f} rows/s  "
                f"peak +{peak / MIB:,.0f} MiB  read {read / MIB:,.0f} MiB  "
                f"batches: {' '.join(f'{each:.2f}' for each in seconds[:12])} s",
                flush=True,
            )
        evict(path)
    print(f"{totals[1] / totals[0]:.1f} times NumPy's rate")


if __name__ == "__main__":
    main()
