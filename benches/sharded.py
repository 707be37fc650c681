"""A rank's memory, and the bytes that it exchanges, as a table is spread over more ranks.

    benches/run sharded [--table-gib 2] [--batch 50000] [--ranks 1 2 4]

The ranks share this host and talk by gloo on the loopback interface, so the times are no guide to
a network's.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist
import torch.multiprocessing
from scale_support import GIB, MIB, ROW_BYTES, check, memory, table_file

from hostgather.distributed import ShardedTensor

BATCHES = 5


def run(rank: int, ranks: int, path: Path, folder: str, batch: int) -> None:
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    idle = memory("VmRSS:")
    table = ShardedTensor.open(path)
    held = memory("VmRSS:") - idle
    random, seconds = np.random.default_rng(rank), []
    for _ in range(BATCHES):
        ids = random.integers(len(table), size=batch)
        dist.barrier()
        started = time.perf_counter()
        rows = table[ids]
        seconds.append(time.perf_counter() - started)
        check(rows, ids)
    if rank == 0:
        traffic = {name: count / BATCHES / MIB for name, count in table.stats().items()}
        print(
            f"{ranks} rank(s): rank 0 holds +{held / MIB:,.0f} MiB "
            f"({held / (len(table) * ROW_BYTES):.3f} of the table), "
            f"peak +{(memory('VmHWM:') - idle) / MIB:,.0f} MiB; a batch of "
            f"{batch * ROW_BYTES / MIB:.1f} MiB sends {traffic['bytes_sent']:.1f} MiB, receives "
            f"{traffic['bytes_received']:.1f} MiB and takes {statistics.median(seconds) * 1e3:.0f} ms"
        )
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-gib", type=int, default=2)
    parser.add_argument("--batch", type=int, default=50000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with table_file(options.table_gib * GIB) as path:
        for ranks in options.ranks:
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(run, (ranks, path, folder, options.batch), ranks)


if __name__ == "__main__":
    main()
