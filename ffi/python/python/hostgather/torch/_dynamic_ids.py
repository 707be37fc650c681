"""A growing table's raw ids as NumPy arrays, which can be divided among ranks and joined again.

They are `int64` or `uint64`, or else objects: `bytes` for text, and `int` for a mix of those two types.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_END_OF_TEXT = b"\xff"


def unpacked(ids: Array) -> Array:
    """From the form that a checkpoint has, in which text is `uint8`."""
    if ids.dtype != np.uint8:
        return ids
    return np.array(ids.tobytes().split(_END_OF_TEXT)[:-1], object)


def packed(ids: Array) -> Array:
    """The reverse of `unpacked`."""
    if is_text(ids):
        return np.frombuffer(bytearray(_END_OF_TEXT.join([*ids, b""])), np.uint8)
    if ids.dtype != object:
        return ids
    return ids.astype(np.uint64 if ids.max(initial=0) >= 2**63 else np.int64)


def is_text(ids: Array) -> bool:
    return len(ids) > 0 and isinstance(ids[0], bytes)


def joined(parts: Sequence[Array]) -> Array:
    """End to end. Left to itself, NumPy would join `int64` and `uint64` as floats."""
    parts = [part for part in parts if len(part)] or [np.empty(0, np.int64)]
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def in_order(parts: Sequence[Array]) -> tuple[Array, Array]:
    """All of them as a checkpoint has them, and where each stood when they were end to end."""
    ids = joined(parts)
    order = ids.argsort(kind="stable")
    return packed(ids[order]), order


def kinds_of(ids: Array) -> set[str]:
    """What decides whether they can be in one table with others."""
    if is_text(ids) or not len(ids):
        return {"text"} if len(ids) else set()
    found = {"integers": True, "negative": ids.min() < 0, "huge": int(ids.max()) >= 2**63}
    return {kind for kind, is_found in found.items() if is_found}


def check_kinds(kinds: set[str], are_kept: bool) -> None:
    """Refuses kinds of id that cannot be in one table, even if they are on different ranks."""
    if {"text", "integers"} <= kinds:
        raise TypeError("a table's ids must be all text or all integers, on every rank")
    if are_kept and {"negative", "huge"} <= kinds:
        raise ValueError(
            "negative ids and ids from 2**63 cannot be in one table, "
            "since neither int64 nor uint64 holds both"
        )
