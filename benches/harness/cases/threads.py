"""What the library's threads cost, and how soon Ctrl-C stops them."""

import contextlib
import signal
import time
from collections.abc import Callable

import hostgather as hg

from ..bench import Bench
from ..case import case
from ..machine import wait_until_quiet
from ..report import duration

PERIOD = 0.002


@case(ids=[256, 4096])
def paced(bench: Bench, ids: int) -> str:
    """A gather of {ids:,} rows every 2 ms on the pool: all threads' CPU time, over the caller's"""
    bench.use_torch_threads(1)
    feats = bench.table(128)[0]
    draw = bench.ids(len(feats), ids)
    batches = [draw() for _ in range(bench.size(300, 2))]
    wait_until_quiet()
    started, used, own = time.perf_counter(), time.process_time(), time.thread_time()
    for number, batch in enumerate(batches, 1):
        feats.gather(batch)
        time.sleep(max(0, started + number * PERIOD - time.perf_counter()))
    return f"{(time.process_time() - used) / (time.thread_time() - own):.1f} times"


@case(call=["a gather", "`quantize`", "a save", "`index_add_`, which ends what it has begun"])
def ctrl_c(bench: Bench, call: str) -> str:
    """From Ctrl-C to the end of {call}, of all 1 GiB of a table"""
    (feats, tensor), delay = bench.table(128), 0.01
    ids, store = bench.ids(len(feats), len(feats))(), hg.FeatureStore.create(bench.folder())
    row = tensor[0].clone()
    calls: dict[str, Callable[[], object]] = {
        "a gather": lambda: feats[ids],
        "`quantize`": feats.quantize,
        "a save": lambda: store.update(x=feats),
    }
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    bench.cleanup.callback(signal.signal, signal.SIGALRM, previous)
    started = time.perf_counter()
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, delay)
        calls.get(call, lambda: feats.index_add_(ids, row))()
        time.sleep(60)
    return duration(time.perf_counter() - started - delay)
