"""Tables that grow, beside a plain table and beside what users write by hand."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hostgather.torch as hgt

from ..bench import Bench
from ..case import Call, Race, case
from ..steps import RATE, stepper
from .ids import hashed_index, raw_ids

WIDTH = 64


def _filled(ids: Any, **options: Any) -> Any:
    module = hgt.DynamicEmbedding(WIDTH, **options)
    with torch.no_grad():
        for first in range(0, len(ids), 65_536):
            module(ids[first : first + 65_536])
    return module


def _tables(count: int) -> tuple[Any, ...]:
    """The ids, our table, pandas's index, and the same rows in that order for the others to share."""
    # pandas is ten times slower on ids that are sorted.
    ids = raw_ids("integer", count)
    module, rows = _filled(ids), torch.empty(count, WIDTH)
    with torch.no_grad():
        for first in range(0, count, 65_536):
            rows[first : first + 65_536] = module(ids[first : first + 65_536])
    return torch.from_numpy(ids), module, hashed_index(ids), rows


@case(count=[10_000_000], batch=[32, 2048, 65_536])
def forward(bench: Bench, count: int, batch: int) -> Race:
    """Forward pass, {batch:,} of {count:,} known ids"""
    ids, ours, index, rows = bench.kept(_tables, bench.size(count))
    plain = hgt.Embedding.from_pretrained(rows, freeze=False)
    torchs = torch.nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)  # type: ignore[no-untyped-call]
    draw, detach = bench.ids(len(ids), batch), torch.Tensor.detach

    def by_hand(raw: torch.Tensor) -> Any:
        return torchs(torch.from_numpy(index.get_indexer(raw.numpy())))

    return Race(
        Call(ours, ids.__getitem__, detach),
        {"pandas's `get_indexer` and torch": Call(by_hand, ids.__getitem__, detach)},
        draw,
        ceilings={"our `Embedding`, given rows": plain},
    )


@case(count=[1_000_000], batch=[32, 65_536])
def step(bench: Bench, count: int, batch: int) -> Race:
    """A whole step of Adagrad, {batch:,} of {count:,} known ids"""
    ids, ours, index, rows = _tables(bench.size(count))
    torchs = torch.nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)  # type: ignore[no-untyped-call]
    draw, gradient = bench.ids(len(ids), batch), torch.randn(bench.size(batch), WIDTH)

    def by_hand(raw: torch.Tensor) -> Any:
        return torchs(torch.from_numpy(index.get_indexer(raw.numpy())))

    our_step = stepper(ours, gradient, hgt.optim.Adagrad(ours.parameters(), lr=RATE))
    their_step = stepper(by_hand, gradient, torch.optim.Adagrad(torchs.parameters(), lr=RATE))
    return Race(
        Call(our_step, read=lambda _: ours.state_dict()["rows"]),
        {"pandas's `get_indexer` and torch": Call(their_step, read=lambda _: rows[ids.argsort()])},
        lambda: ids[draw()],
        tolerance=1e-4,
    )


@case(count=[1_000_000])
def admit(bench: Bench, count: int) -> Race:
    """Admitting {count:,} new ids, and reading their rows"""
    ids = torch.from_numpy(raw_ids("integer", bench.size(count)))

    @torch.no_grad()
    def by_hand(raw: torch.Tensor) -> Any:
        known: dict[int, int] = {}
        rows = torch.tensor([known.setdefault(id, len(known)) for id in raw.tolist()])
        table = torch.nn.Embedding(len(known), WIDTH)
        return table(rows), table, known

    @torch.no_grad()
    def ours(raw: torch.Tensor) -> Any:
        table = hgt.DynamicEmbedding(WIDTH)
        return table(raw), table

    def shape(result: Any) -> list[int]:
        return list(result[0].shape)

    return Race(
        Call(ours, read=shape), {"a dict and torch": Call(by_hand, read=shape)}, lambda: ids
    )


@case(count=[1_000_000], batch=[65_536])
def evict(bench: Bench, count: int, batch: int) -> Race:
    """{batch:,} new ids in a full table of {count:,}, under LRU"""
    count, batch = bench.size(count), bench.size(batch, 10)
    ours, starts = (
        _filled(torch.arange(count), max_rows=count, evict="lru"),
        itertools.count(count, batch),
    )
    known, table = {id: id for id in range(count)}, torch.randn(count, WIDTH)

    def by_hand(raw: torch.Tensor) -> Any:
        rows = [known.pop(id) for id in list(itertools.islice(known, len(raw)))]
        known.update(zip(raw.tolist(), rows, strict=True))
        table[places := torch.tensor(rows)] = torch.randn(len(rows), WIDTH)
        return table[places]

    return Race(
        Call(torch.no_grad()(ours), read=len),
        {"a dict and torch": Call(by_hand, read=len)},
        lambda: torch.arange(batch) + next(starts),
    )


def _resident_bytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024


@case(evict=[None, "lfu"])
def growth(bench: Bench, evict: str | None) -> str:
    """Growing in batches of 65,536 with evict={evict}: time, and memory beyond the rows"""
    bench.forget()
    counts, seconds = [bench.size(1_000_000), bench.size(10_000_000)], []
    for count in counts:
        ids = np.random.default_rng(0).integers(2**63, size=count)
        before, start = _resident_bytes(), time.perf_counter()
        module = _filled(ids, max_rows=evict and count, evict=evict)
        seconds.append(time.perf_counter() - start)
        each = (_resident_bytes() - before) / len(module) - 4 * WIDTH
        del module
    times = (f"{count:,} ids in {time:.2f} s" for count, time in zip(counts, seconds, strict=True))
    return f"{' and '.join(times)}, at {each:.0f} bytes an id"
