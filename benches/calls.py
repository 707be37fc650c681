"""What one call costs, and float16 rows gathered as float32, beside NumPy and torch.

benches/run calls
"""

import argparse
import statistics
import time
import timeit

import numpy as np
import torch
from scale_support import memory

import hostgather as hg

IDS = 200_000
ROUNDS = 5
random = np.random.default_rng(0)


def compare_conversion(table_bytes: int) -> None:
    """float16 rows gathered as float32."""
    print("\n| Row elements | gather(dtype=), ms | index_select().float(), ms | Times (target 4) |")
    print("|---" * 4 + "|")
    for width in (100, 128, 768):
        feats = hg.zeros((table_bytes // (2 * width), width), torch.float16)
        tensor = torch.from_numpy(np.asarray(feats))
        block = torch.randn(4099, width).half()
        for part in torch.split(tensor, len(block)):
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
            assert torch.equal(rows, tensor[ids].float())
            del rows
        ours, torchs = (statistics.median(times[1:]) for times in seconds)
        print(f"| {width} | {ours * 1e3:.1f} | {torchs * 1e3:.1f} | {torchs / ours:.2f} |")
        del feats, tensor, part


def compare_single_calls() -> None:
    feats = hg.zeros((1000, 128))
    names = {"np": np, "feats": feats, "array": np.asarray(feats), "ids": np.array([7])}
    calls = ("feats[ids]", "np.take(array, ids, axis=0)")
    rounds = [[timeit.timeit(c, number=20_000, globals=names) for c in calls] for _ in range(9)]
    ours, numpys = (min(times) / 20_000 * 1e9 for times in zip(*rounds, strict=True))
    print(f"one id: {ours:.0f} ns, np.take {numpys:.0f} ns: {ours / numpys:.2f} times (target 1.5)")
    for ids in (np.arange(64), torch.arange(64)):
        feats[ids]
        before = memory("VmRSS:")
        for _ in range(100_000):
            feats[ids]
        grown = (memory("VmRSS:") - before) // 1024
        print(f"100,000 calls with {type(ids).__name__} ids: {grown:+} KiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-mib", type=int, default=4096)
    table_mib = parser.parse_args().table_mib
    compare_single_calls()
    compare_conversion(table_mib << 20)
