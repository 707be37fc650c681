"""The machine, and this process's use of it."""

import os
import platform
import time
from pathlib import Path

import numpy as np
import torch

from .driver import Driver


def _field(file: str, name: str) -> str | None:
    entries = (line.partition(":") for line in Path(file).read_text().splitlines())
    return next((value.strip() for key, _, value in entries if key.strip() == name), None)


def memory_bytes(name: str, file: str = "/proc/self/status") -> int:
    return int(str(_field(file, name)).split()[0]) * 1024


def wait_until_quiet() -> None:
    """Waits a little for this process's other threads to sleep. Thread pools spin after a call."""

    def is_running(thread: Path) -> bool:
        try:
            return (thread / "stat").read_text().rpartition(") ")[2].startswith("R")
        except OSError:
            return False

    deadline = time.monotonic() + 0.3
    while (
        sum(map(is_running, Path("/proc/self/task").iterdir())) > 1 and time.monotonic() < deadline
    ):
        time.sleep(0.001)


def describe(driver: Driver | None) -> str:
    cpu = _field("/proc/cpuinfo", "model name") or platform.machine()
    # A virtual machine often gives no more than the brand.
    if family := _field("/proc/cpuinfo", "cpu family"):
        cpu += f" (family {family}, model {_field('/proc/cpuinfo', 'model')})"
    return (
        f"{f'{driver.name}; ' if driver else ''}{len(os.sched_getaffinity(0))} cores of {cpu}; "
        f"{memory_bytes('MemTotal', '/proc/meminfo') / 2**30:.0f} GiB; "
        f"torch {torch.__version__} on {torch.get_num_threads()} threads; NumPy {np.__version__}"
    )
