"""Threads save, write and gather at once, while signals call back and interrupt.

    soak.py FOLDER SECONDS

Every write keeps all of a table's watched values equal, so a read that finds two was torn.
"""

import collections
import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback

import numpy as np
from producer import Driver

import hostgather as hg

STUCK_SECONDS = 120
folder, seconds = sys.argv[1], float(sys.argv[2])
# A long soak rests between steps, so that it can run beside other work.
LONGEST_REST = 0.002 if seconds < 60 else 0.1

memory = np.zeros((2, 3 << 19), "f4")
wide, narrow = hg.UnifiedTensor(memory), hg.UnifiedTensor(memory[:, :4])
table, store = hg.zeros((256, 16)), hg.FeatureStore.create(os.path.join(folder, "store"))
both, every = np.arange(2), np.arange(256)
done, local = collections.Counter(), threading.local()
may_interrupt = False


def check(rows):
    assert (rows == rows.flat[0]).all(), f"torn: {np.unique(rows)}"


def write():
    narrow[both] = random.randrange(1000)
    table[every] = random.randrange(1000)


def add():
    table.index_add_(every, np.ones(16, "f4"))


def gather_few():
    check(narrow[both])
    check(table.gather(every[::64].copy(), out=np.empty((4, 16), "f4")))


def gather_many():
    check(wide[np.arange(24) % 2][:, :4])


def save():
    name = threading.current_thread().name
    store.update({f"{name}.wide": wide, f"{name}.table": table})
    check(store[f"{name}.wide"][both][:, :4])
    check(store[f"{name}.table"][every])


def use_a_device():
    if not hasattr(local, "stream"):
        cuda.use(0)
        local.stream = cuda.stream()
    ids = cuda.array(every[::32])
    check(cuda.read(table.gather(ids, stream=local.stream), local.stream))
    table.index_add_(cuda.array(every), cuda.array(np.ones(16, "f4")), stream=local.stream)


def call_back():
    gather_few()
    write()
    assert all(name.endswith((".wide", ".table")) for name in store)


def run(step):
    step()
    done[step.__name__] += 1
    last_step[threading.current_thread().name] = time.monotonic()


def repeat(*steps):
    try:
        while not stop.wait(random.uniform(0, LONGEST_REST)):
            run(random.choice(steps))
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)


def on_signal(*_):
    global may_interrupt
    run(call_back)
    if not stop.is_set():
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.02 + LONGEST_REST))
    if may_interrupt and random.random() < 0.3:
        may_interrupt = False
        raise KeyboardInterrupt


def take_signals(*steps):
    """The main thread's part. It goes on until everything has happened at least once."""
    global may_interrupt
    end = time.monotonic() + seconds
    while time.monotonic() < end or not done.keys() >= expected:
        faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
        assert time.monotonic() < end + STUCK_SECONDS, f"never ran: {expected - done.keys()}"
        assert time.monotonic() < min(last_step.values()) + STUCK_SECONDS, "a thread is stuck"
        try:
            may_interrupt = True
            run(random.choice(steps))
            may_interrupt = False
        except KeyboardInterrupt:
            done["interrupted"] += 1
        time.sleep(random.uniform(0, LONGEST_REST))


jobs = [(write,), (add, write), (gather_few,), (gather_few, gather_many, save)]
try:
    cuda = Driver(ctypes.CDLL("libcuda.so"))
    jobs.append((use_a_device,))
except (OSError, AttributeError):
    print("no simulator, so no thread uses a device")
expected = {"call_back", "interrupted", *(step.__name__ for steps in jobs for step in steps)}
stop, threads = threading.Event(), [threading.Thread(target=repeat, args=steps) for steps in jobs]
last_step = {thread.name: time.monotonic() for thread in threads}
for thread in threads:
    thread.start()
signal.signal(signal.SIGALRM, on_signal)
signal.setitimer(signal.ITIMER_REAL, 0.01)
try:
    take_signals(save, gather_many)
finally:
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    stop.set()
for thread in threads:
    thread.join()
store.verify()
print(dict(done))
