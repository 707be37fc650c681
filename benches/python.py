"""`feats[ids]` on the CPU beside torch, NumPy and pyarrow, with a sample of every answer checked.

PROFILE=release ffi/python/stage FOLDER && PYTHONPATH=FOLDER python benches/python.py
"""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import hostgather as hg

ROW_BYTES = (64, 400, 512, 1536, 2408, 4096)
IDS = 200_000
ROUNDS = 5
random = np.random.default_rng(0)


def measure_width(row_bytes: int, table_bytes: int) -> dict[str, float]:
    """Median seconds of each contender. All read the same memory, with fresh ids each call."""
    feats = hg.zeros((table_bytes // row_bytes, row_bytes // 4), "float32")
    array = np.asarray(feats)
    array[:, 0] = array[:, -1] = random.random(len(array), np.float32)
    tensor = torch.from_numpy(array)
    arrow = pa.Array.from_buffers(pa.binary(row_bytes), len(array), [None, pa.py_buffer(array)])
    contenders: dict[str, Callable[[Any], Any]] = {
        "torch ids": lambda ids: feats[torch.from_numpy(ids)],
        "NumPy ids": lambda ids: feats[ids],
        "index_select": lambda ids: torch.index_select(tensor, 0, torch.from_numpy(ids)),
        "np.take": lambda ids: np.take(array, ids, axis=0),
        "pyarrow": lambda ids: arrow.take(pa.array(ids)).buffers()[1],
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, gather in contenders.items():
            ids = random.integers(len(array), size=IDS)
            started = time.perf_counter()
            rows = gather(ids)
            seconds[name].append(time.perf_counter() - started)
            rows = np.asarray(rows).view(np.float32).reshape(IDS, -1)
            np.testing.assert_array_equal(rows[::97], array[ids[::97]])
            del rows
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def compare_batches(table_bytes: int) -> None:
    results = [measure_width(row_bytes, table_bytes) for row_bytes in ROW_BYTES]
    print("| Row bytes | " + " | ".join(f"{name}, ms" for name in results[0]) + " |")
    print("|---" * (len(results[0]) + 1) + "|")
    for row_bytes, result in zip(ROW_BYTES, results, strict=True):
        print(f"| {row_bytes} | " + " | ".join(f"{s * 1e3:.1f}" for s in result.values()) + " |")
    mean = statistics.geometric_mean
    over_torch = mean(r["index_select"] / r["torch ids"] for r in results)
    over_take = mean(min(r["np.take"], r["pyarrow"]) / r["NumPy ids"] for r in results)
    print(f"\n{over_torch:.2f} times torch.index_select (target 5)")
    print(f"{over_take:.2f} times the better of np.take and pyarrow (target 1.8)")


def compare_conversion(table_bytes: int) -> None:
    """float16 rows gathered as float32."""
    print("\n| Row elements | gather(dtype=), ms | index_select().float(), ms | Times (target 4) |")
    print("|---" * 4 + "|")
    for width in (100, 128, 768):
        feats = hg.zeros((table_bytes // (2 * width), width), torch.float16)
        tensor = torch.from_dlpack(feats)
        block = torch.randn(4099, width).half()
        for part in tensor.split(len(block)):
            part.copy_(block[: len(part)])
        seconds: list[list[float]] = [[], []]
        for turn in range(2 * (ROUNDS + 1)):
            ids = torch.from_numpy(random.integers(len(tensor), size=IDS))
            started = time.perf_counter()
            if turn % 2:
                rows = tensor.index_select(0, ids).float()
            else:
                rows = feats.gather(ids, dtype=torch.float32)
            seconds[turn % 2].append(time.perf_counter() - started)
            np.testing.assert_array_equal(rows[::97], tensor[ids[::97]].float(), strict=True)
            del rows
        ours, torchs = (statistics.median(times[1:]) for times in seconds)
        print(f"| {width} | {ours * 1e3:.1f} | {torchs * 1e3:.1f} | {torchs / ours:.2f} |")
        del feats, tensor, part


def resident_kib() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS"))


def compare_single_calls() -> None:
    feats = hg.zeros((1000, 128))
    names = {"np": np, "feats": feats, "array": np.asarray(feats), "ids": np.array([7])}
    calls = ("feats[ids]", "np.take(array, ids, axis=0)")
    rounds = [[timeit.timeit(c, number=20_000, globals=names) for c in calls] for _ in range(9)]
    ours, numpys = (min(times) / 20_000 * 1e9 for times in zip(*rounds, strict=True))
    print(f"one id: {ours:.0f} ns, np.take {numpys:.0f} ns: {ours / numpys:.2f} times (target 1.5)")
    for ids in (np.arange(64), torch.arange(64)):
        feats[ids]
        before = resident_kib()
        for _ in range(100_000):
            feats[ids]
        print(f"100,000 calls with {type(ids).__name__} ids: {resident_kib() - before:+} KiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-mib", type=int, default=4096)
    table_mib = parser.parse_args().table_mib
    compare_single_calls()
    compare_batches(table_mib << 20)
    compare_conversion(table_mib << 20)
