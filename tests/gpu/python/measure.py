"""Figures that only a GPU can give, each printed as soon as it is known, with its answer checked.

On the simulator the same code runs at a tiny size and prints no times.
"""

import functools
import os
import statistics
import time
import unittest
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import isolation
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import NDArray

import hostgather as hg

SIMULATED = "SIMULATED" in os.environ
GPU = "cuda:0"
WIDTH = 128
ROW_BYTES = 4 * WIDTH
ROWS = 1000 if SIMULATED else (8 << 30) // ROW_BYTES
BATCH = 100 if SIMULATED else 200_000
# They take turns, so that no call finds its rows in the GPU's own caches.
BATCHES = 2 if SIMULATED else 8
RANDOM = np.random.default_rng(0)


def values_of(ids: NDArray[Any]) -> NDArray[np.float32]:
    """Row `i` is full of `i % 2039`, whose sums are exact."""
    return np.broadcast_to((ids % 2039).astype(np.float32)[:, None], (len(ids), WIDTH))


@functools.cache
def table() -> hg.UnifiedTensor:
    """One table for all the cases, since pinning it takes seconds."""
    feats = hg.zeros((ROWS, WIDTH), "float32", device=GPU)
    rows = np.asarray(feats)

    def fill(ids: NDArray[Any]) -> None:
        rows[ids[0] : ids[-1] + 1] = values_of(ids)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, np.array_split(np.arange(ROWS), 64)))
    return feats


def upload(array: NDArray[Any]) -> Any:
    with hg.UnifiedTensor(array) as whole:
        return whole.gather(np.arange(len(array)), device=GPU, route="staged")


def download(array: Any) -> NDArray[Any]:
    return np.from_dlpack(array.copy_to("cpu"))


def uniform_batches() -> list[NDArray[np.int64]]:
    return [RANDOM.integers(ROWS, size=BATCH) for _ in range(BATCHES)]


def show(label: str, figure: str) -> None:
    print(f"  {label:<52}{'(not timed)' if SIMULATED else figure}")


def show_rate(
    label: str, feats: hg.UnifiedTensor, call: Callable[[Any], object], batches: Sequence[Any]
) -> None:
    """Prints the median time from a call until its work is done, and the rate of the rows named."""

    def seconds(ids: Any) -> float:
        started = time.perf_counter()
        call(ids)
        feats.synchronize()
        return time.perf_counter() - started

    on_gpu = [upload(ids) for ids in batches]
    seconds(on_gpu[-1])
    median = statistics.median(map(seconds, on_gpu))
    show(label, f"{BATCH * ROW_BYTES / median / 1e9:8.1f} GB/s {median * 1e3:8.3f} ms")


def show_gather(label: str, plan: str, batches: Sequence[NDArray[Any]]) -> None:
    feats = table()
    feats.set_plan(plan)
    show_rate(label, feats, functools.partial(feats.gather, route="direct"), batches)
    rows = feats.gather(upload(batches[0]), route="direct")
    assert_array_equal(download(rows), values_of(batches[0]))
    feats.set_plan("auto")


def a_call_from_torch() -> None:
    """The host's time to queue a call, and the GPU's to run it, beside a tensor on the GPU."""
    try:
        import torch
    except ImportError as error:
        raise unittest.SkipTest(str(error)) from None
    if not SIMULATED and not torch.cuda.is_available():
        raise unittest.SkipTest("torch sees no GPU")
    # torch cannot start on the simulator, so the rehearsal takes the host's path.
    device, calls = ("cpu", 2) if SIMULATED else (GPU, 200)
    rows = torch.from_numpy(values_of(np.arange(min(ROWS, 1 << 20))).copy())
    resident = rows.to(device)

    def host_seconds(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls

    def both_seconds(call: Callable[[], object]) -> tuple[float, float]:
        if SIMULATED:
            return host_seconds(call), 0
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # While the GPU sleeps the calls pile up, so neither side's time includes the other's.
        torch.cuda._sleep(50_000_000)
        start.record()
        host = host_seconds(call)
        end.record()
        end.synchronize()
        return host, start.elapsed_time(end) / 1e3 / calls

    with hg.UnifiedTensor(rows, device) as feats:
        for count in (1, 1024):
            ids = torch.randint(len(rows), (count,), device=device)
            out = torch.empty(count, WIDTH, device=device)
            for name, call in {
                "feats[ids]": lambda ids=ids: feats[ids],
                "feats.gather(ids, out=)": lambda ids=ids, out=out: feats.gather(ids, out=out),
                "index_select on the GPU": lambda ids=ids: torch.index_select(resident, 0, ids),
            }.items():
                assert torch.equal(call().cpu(), rows[ids.cpu()]), name
                host, kernel = map(min, zip(*(both_seconds(call) for _ in range(4)), strict=True))
                figure = f"host {host * 1e6:7.2f} us, GPU {kernel * 1e6:7.2f} us"
                show(f"{count} ids, {name}", figure)


def multiprocessors() -> None:
    batches = uniform_batches()
    for sms in (1, 2, 4, 8, 16, 32, 64, 1024):
        show_gather(f"order=off,sms={sms}", f"order=off,sms={sms}", batches)
    for plan in ("order=off", "order=on"):
        show_gather(plan, plan, batches)


def a_cache_of_a_fifth() -> None:
    """Every fifth row is cached, and four ids in five name one of them."""
    feats, batches = table(), uniform_batches()
    for ids in batches:
        is_cold = np.arange(BATCH) % 5 == 0
        ids[:] = ids % (ROWS // 5) * 5 + is_cold * RANDOM.integers(1, 5, BATCH)
    show_gather("no cache", "order=off", batches)
    is_hot = (np.arange(ROWS) % 5 == 0).astype(np.uint8)
    budget = int(is_hot.sum()) * ROW_BYTES + ROWS // 4 + 64
    assert feats.cache(budget, scores=is_hot) == is_hot.sum()
    feats.stats(reset=True)
    for plan in ("order=off", "order=off,sms=1024"):
        show_gather(f"cached, {plan}", plan, batches)
    assert round(feats.stats()["hit_rate"], 3) == 0.8
    show_gather("hits alone", "order=off", [ids // 5 * 5 for ids in batches])
    feats.cache(0)


def pooling() -> None:
    """Rates are of the rows that the ids name, so a plain gather's is the one to match."""
    feats, batches = table(), uniform_batches()
    show_gather("a plain gather", "order=off", batches)
    for length in (1, 20, 100):
        offsets = upload(np.arange(0, BATCH, length))
        pool = functools.partial(feats.gather_pooled, offsets=offsets, route="direct")
        show_rate(f"sums of {length}", feats, pool, batches)
        sums = values_of(batches[0]).reshape(-1, length, WIDTH).sum(axis=1)
        assert_array_equal(download(pool(upload(batches[0]))), sums)


def steps_of(algorithm: str) -> None:
    """A step also writes its rows, and reads and writes their state; the rate counts them once."""
    rows = min(ROWS, (2 << 30) // ROW_BYTES)
    batches = [ids % rows for ids in uniform_batches()]
    gradients = RANDOM.standard_normal((BATCH, WIDTH), np.float32)
    with hg.zeros((rows, WIDTH), device=GPU) as feats, hg.zeros((rows, WIDTH)) as on_cpu:
        optimizer = hg.Optimizer(feats, algorithm, lr=0.1)
        step = functools.partial(optimizer.step, grads=upload(gradients), route="direct")
        step(upload(batches[0]))
        hg.Optimizer(on_cpu, algorithm, lr=0.1).step(batches[0], gradients)
        # A GPU sums repeats in any order, and Adagrad and Adam magnify that in a sum near zero.
        ids, counts = np.unique(batches[0], return_counts=True)
        assert_allclose(feats[ids[counts <= 2]], on_cpu[ids[counts <= 2]], rtol=1e-4, atol=1e-7)
        show_rate(f"{rows:,} rows", feats, step, batches)


if __name__ == "__main__":
    print(
        f"{ROWS:,} rows of {ROW_BYTES} bytes; {BATCH:,} ids a batch, unless a line says otherwise"
    )
    plain = (a_call_from_torch, multiprocessors, a_cache_of_a_fifth, pooling)
    cases: dict[str, Callable[[], object]] = {c.__name__.replace("_", " "): c for c in plain}
    for name in ("sgd", "rowwise-adagrad", "adagrad", "adam"):
        cases[f"steps of {name}"] = functools.partial(steps_of, name)
    isolation.run_all(cases)
