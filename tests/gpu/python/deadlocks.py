"""The split route with ids on the GPU, during calls that have hung other libraries' host functions.

Each case is a process with a time limit. It holds a stream back, queues split gathers behind that,
and makes the dangerous call while their host functions have yet to run. torch cannot start on the
simulator, so a rehearsal makes the nearest call that hostgather has.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

import hostgather as hg

SIMULATED = "SIMULATED" in os.environ
GPU = "cuda:0"
ROWS, BATCH = (1000, 100) if SIMULATED else (1 << 19, 100_000)
SECONDS_A_CASE = 40
SKIPPED = 77

if not SIMULATED:
    import torch


class Gathers:
    def __init__(self) -> None:
        self.table = np.arange(ROWS * 128, dtype=np.int32).reshape(ROWS, 128)
        self.ids = np.random.default_rng(0).integers(ROWS, size=BATCH)
        self.feats = hg.UnifiedTensor(self.table, GPU)
        self.feats.set_plan("route=split,cpu_share=0.5")
        self.results: list[Any] = []
        if SIMULATED:
            self.on_gpu = hg.UnifiedTensor(self.ids).gather(np.arange(BATCH), device=GPU)
        else:
            self.on_gpu = torch.from_numpy(self.ids).to(GPU)
            self.streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
            torch.cuda.synchronize()
        # Twice, so that no later call has to allocate, which might wait for the GPU.
        for _ in range(2):
            self.queue()
        self.check()

    def queue(self) -> None:
        if SIMULATED:
            self.results.append(self.feats[self.on_gpu])
            return
        for stream in self.streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(500_000_000)
                self.results += [self.feats[self.on_gpu] for _ in range(2)]

    def assert_still_queued(self) -> None:
        assert SIMULATED or not any(stream.query() for stream in self.streams), "a gather waited"

    def check(self) -> None:
        assert self.feats.stats(reset=True)["cpu_rows"] == len(self.results) * BATCH // 2
        for rows in self.results:
            on_host = np.from_dlpack(rows.copy_to("cpu")) if SIMULATED else rows.cpu()
            assert_array_equal(on_host, self.table[self.ids])
        self.results.clear()


def first_launch(gathers: Gathers) -> None:
    """CUDA loads a kernel at its first launch, and may drain the GPU under a lock to do so."""
    if SIMULATED:
        hg.zeros((2, 2), device=GPU).gather([0], device=GPU, dtype="float16")
    else:
        square = torch.ones(64, 64, device=GPU)
        (square @ square).erfinv().sort()


def empty_cache(gathers: Gathers) -> None:
    """Freeing device memory, and unpinning, wait for the GPU."""
    hg.zeros((2, 2), device=GPU).close()
    if not SIMULATED:
        torch.empty(1 << 28, device=GPU)
        torch.cuda.empty_cache()


def nccl(gathers: Gathers) -> None:
    """The first collective sets NCCL up, and the second runs between two gathers."""
    if SIMULATED or not torch.distributed.is_nccl_available():
        sys.exit(SKIPPED)
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        for _ in range(2):
            torch.distributed.all_reduce(torch.ones(1 << 20, device=GPU))
            gathers.queue()
        torch.distributed.destroy_process_group()


def exit_normally(gathers: Gathers) -> None:
    sys.exit()


def exit_with_the_table_alive(gathers: Gathers) -> None:
    """As a C program does: the driver shuts down, and nothing has waited for the gathers."""
    import ctypes

    ctypes.CDLL(None).exit(0)


CASES: dict[str, Callable[[Gathers], None]] = {
    case.__name__: case
    for case in (first_launch, empty_cache, nccl, exit_normally, exit_with_the_table_alive)
}


def verdict_of(name: str) -> str:
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    child = subprocess.Popen([sys.executable, "-B", __file__, name], env=environment)
    try:
        code = child.wait(SECONDS_A_CASE)
    except subprocess.TimeoutExpired:
        # No wait: a process that is stuck in the driver may never end.
        child.kill()
        return "FAILED (it hung)"
    return {0: "ok", SKIPPED: "skipped, no NCCL"}.get(code, f"FAILED (exit code {code})")


def main() -> None:
    if len(sys.argv) > 1:
        gathers = Gathers()
        gathers.queue()
        gathers.assert_still_queued()
        CASES[sys.argv[1]](gathers)
        gathers.check()
        return
    with ThreadPoolExecutor(len(CASES)) as pool:
        verdicts = list(pool.map(verdict_of, CASES))
    for name, verdict in zip(CASES, verdicts, strict=True):
        print(f"{name}: {verdict}")
    sys.exit(any("FAILED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
