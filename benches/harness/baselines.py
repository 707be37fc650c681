"""Launching baselines.cu as DGL's UnifiedTensor and GraphBolt are described to launch theirs."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from .case import Call
from .driver import Driver
from .inputs import Rows

PTX = Path(__file__).with_suffix(".ptx")


@dataclass(frozen=True)
class Style:
    name: str
    # Otherwise a word is one element.
    widens_words: bool
    # The sort is done on the host and not timed, which favours the baseline.
    sorts: bool
    block_threads: int
    most_threads: int
    least_shifted_bytes: int


STYLES = (
    Style("UnifiedTensor-style baseline", False, False, 256, 1 << 38, 256),
    Style("GraphBolt-style baseline", True, True, 1024, 1 << 20, 129),
)


def baseline(style: Style, driver: Driver, table: Rows, pinned: Rows, out: int) -> Call:
    """`out` is device memory for a batch, and `pinned` as much on the host to read it into."""
    size, row_bytes, address = len(pinned), table[0].nbytes, driver.address_of_pinned(table)
    word = math.gcd(16, address, row_bytes) if style.widens_words else table.itemsize
    words, threads = row_bytes // word, style.block_threads
    lanes_log2 = (min(words, threads) - 1).bit_length()
    blocks = min(math.ceil(size / (threads >> lanes_log2)), style.most_threads // threads)
    kernel = driver.load(PTX, f"words_of_{word}")
    device_ids = driver.allocate(8 * size)
    positions = driver.allocate(8 * size) if style.sorts else 0
    shifted = row_bytes >= style.least_shifted_bytes
    job = address, device_ids, positions, out, size, words, lanes_log2, shifted

    def prepare(given: torch.Tensor) -> None:
        ids = given.numpy()
        # The last contender has left the right answer there.
        pinned.fill(0)
        driver.upload(out, pinned)
        if style.sorts:
            order = np.argsort(ids, kind="stable")
            driver.upload(positions, order)
            ids = ids[order]
        driver.upload(device_ids, ids)

    return Call(
        lambda _: driver.launch(kernel, blocks, threads, job),
        prepare,
        lambda _: driver.download(pinned, out),
    )
