"""Gathers on the CPU. In each cell all contenders read the very same memory."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import hostgather as hg

from . import names
from .machine import huge_page_bytes, threads
from .race import Contender, race
from .workloads import GIB, SHAPES, Ids, IdStream, Rows, Scope, as_bytes, fill, shape_of

with contextlib.suppress(ImportError):
    import pyarrow
with contextlib.suppress(ImportError):
    import dgl.graphbolt

# Less than this is copied before another thread would have woken.
COPY_BYTES_A_THREAD = 2 << 20
_copiers = ThreadPoolExecutor(threads())


def make_table(memory: str, gib: float, row_bytes: int) -> hg.UnifiedTensor:
    shape, dtype = shape_of(gib * GIB, row_bytes), getattr(torch, SHAPES[row_bytes])
    owned = memory == "owned"
    feats = hg.zeros(shape, dtype) if owned else hg.UnifiedTensor(torch.empty(shape, dtype=dtype))
    fill(np.asarray(feats))
    return feats


def memcpy(table: Rows, out: Rows) -> Contender:
    """As many bytes from one place in the table, on every core that helps."""
    source, target = as_bytes(table), as_bytes(out)
    parts = min(threads(), max(1, len(target) // COPY_BYTES_A_THREAD))
    step = min(-(-len(target) // parts), len(source) // 2)

    def prepare(ids: Ids) -> list[tuple[Rows, Rows]]:
        random = np.random.default_rng(ids[0])
        pieces = (target[at : at + step] for at in range(0, len(target), step))
        return [(to, source[random.integers(len(source) - step) :][: len(to)]) for to in pieces]

    def copy(pairs: list[tuple[Rows, Rows]]) -> None:
        others = [_copiers.submit(np.copyto, *pair) for pair in pairs[1:]]
        np.copyto(*pairs[0])
        for other in others:
            other.result()

    return Contender(names.MEMCPY, copy, prepare, read=None)


def contenders(feats: hg.UnifiedTensor, size: int) -> Iterator[Contender]:
    array = np.asarray(feats)
    tensor, numpy_feats = torch.from_numpy(array), hg.UnifiedTensor(array)
    # Written once, so that nobody pays for its pages.
    out = np.ones((size, array.shape[1]), array.dtype)
    torch_out, as_torch = torch.from_numpy(out), torch.from_numpy

    yield Contender(names.OURS_NUMPY, lambda ids: numpy_feats[ids])
    yield Contender(names.OURS_TORCH, lambda ids: feats[ids], as_torch)
    yield Contender(names.OURS_OUT, lambda ids: feats.gather(ids, out=torch_out), as_torch)
    yield Contender(names.TORCH_INDEXING, lambda ids: tensor[ids], as_torch)
    yield Contender(names.INDEX_SELECT, lambda ids: torch.index_select(tensor, 0, ids), as_torch)
    yield Contender(
        names.INDEX_SELECT_OUT,
        lambda ids: torch.index_select(tensor, 0, ids, out=torch_out),
        as_torch,
    )
    yield Contender(names.NP_TAKE, lambda ids: array.take(ids, 0))
    # In the mode that reports bad ids, NumPy gathers into a copy of `out`.
    yield Contender(names.NP_TAKE_OUT, lambda ids: array.take(ids, 0, out, "clip"))
    if "pyarrow" in sys.modules:
        kind, buffers = pyarrow.binary(array[0].nbytes), [None, pyarrow.py_buffer(array)]
        arrow = pyarrow.Array.from_buffers(kind, len(array), buffers)
        yield Contender(
            names.ARROW,
            arrow.take,
            pyarrow.array,
            lambda rows: np.frombuffer(rows.buffers()[1], np.uint8, out.nbytes),
        )
    if "dgl.graphbolt" in sys.modules:
        yield Contender(names.GRAPHBOLT, dgl.graphbolt.TorchBasedFeature(tensor).read, as_torch)
    yield memcpy(array, out)


def measure_table(memory: str, gib: float, row_bytes: int, scope: Scope) -> Iterator[Any]:
    print(f"{memory} table of {gib:g} GiB, rows of {row_bytes} bytes", file=sys.stderr)
    before = huge_page_bytes()
    feats = make_table(memory, gib, row_bytes)
    table = {"memory": memory, "gib": gib, "row_bytes": row_bytes}
    table["huge_page_share"] = round(min(1, max(0, huge_page_bytes() - before) / feats.nbytes), 2)
    for pattern in scope.patterns:
        stream = IdStream(pattern, len(feats), scope)
        for size in scope.batches_for(pattern):
            field = list(contenders(feats, size))
            seconds = race(field, np.asarray(feats), stream, size, scope.rounds)
            yield table | {"pattern": pattern, "batch": size, "seconds": seconds}


def measure(scope: Scope) -> dict[str, Any]:
    torch.set_num_threads(threads())
    tables = itertools.product(("owned", "borrowed"), scope.gib or (4, 0.4), scope.row_bytes)
    return {"cells": [cell for table in tables for cell in measure_table(*table, scope)]}
