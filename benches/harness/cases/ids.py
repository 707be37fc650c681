"""Maps from raw ids to rows, beside pandas, which uses one thread."""

from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.compute as pc

import hostgather as hg

from ..bench import Bench
from ..case import Call, Race, case


def raw_ids(kind: str, count: int) -> Any:
    random = np.random.default_rng(0)
    integers = random.permutation(count) * 7919 + random.integers(7919, size=count)
    if kind == "integer":
        return integers
    digits = pa.array(integers).cast(pa.string())
    return pd.array(pc.binary_join_element_wise("item-", digits, ""), dtype="str")


def hashed_index(ids: Any) -> Any:
    """pandas hashes on first use, and looks up text fastest as Python's own strings."""
    index = pd.Index(ids, dtype=None if isinstance(ids, np.ndarray) else object)
    index.get_indexer(index[:1])
    return index


def both_maps(kind: str, count: int) -> tuple[Any, hg.IdMap, Any]:
    ids = raw_ids(kind, count)
    return ids, hg.IdMap(ids), hashed_index(ids)


@case(kind=["integer"], count=[10_000_000], lookups=[4096, 1_000_000])
@case(kind=["text"], count=[2_000_000], lookups=[200_000])
def look_up(bench: Bench, kind: str, count: int, lookups: int) -> Race:
    """Looking up {lookups:,} of {count:,} {kind} ids"""
    ids, ours, index = bench.kept(both_maps, kind, bench.size(count))
    rows = bench.ids(len(ids), lookups)
    peers = {"pandas's `get_indexer`": index.get_indexer}
    return Race(ours.to_rows, peers, lambda: np.asarray(ids[rows().numpy()]))


@case(kind=["integer", "text"], count=[2_000_000])
def build(bench: Bench, kind: str, count: int) -> Race:
    """Building a map of {count:,} {kind} ids"""
    ids = raw_ids(kind, bench.size(count))
    some = np.asarray(ids[::37])
    return Race(
        ours=Call(hg.IdMap, read=lambda made: made.to_rows(some)),
        peers={"a pandas `Index`": Call(hashed_index, read=lambda made: made.get_indexer(some))},
        inputs=lambda: ids,
    )
