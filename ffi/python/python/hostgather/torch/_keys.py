"""What a key of `[]` means to torch: whether it gives a view, and which rows it needs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ID_TYPES = (torch.int64, torch.int32)


def is_ids(key: Any) -> bool:
    """Whether `key` is a tensor of ids. torch takes one with no axes for an int."""
    return isinstance(key, torch.Tensor) and key.dtype in _ID_TYPES and key.dim() > 0


def gives_a_view(key: Any) -> bool:
    """Whether torch gives a view for `key`, and not a copy."""
    return all(map(_is_basic, parts_of(key)))


def taker(key: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """What gives the view that `key` names now, of any tensor on the host."""
    parts = tuple(operator.index(part) if _is_int(part) else part for part in parts_of(key))
    return lambda whole: whole[parts]


def parts_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def split(key: Any, rows: int, device: torch.device) -> tuple[torch.Tensor, Any] | None:
    """The ids of the rows that `key` needs, and a key that takes its result from those rows.

    It gives None if the key does not start by picking rows. Negative ids are left as they are.
    """
    parts = parts_of(key)
    at = next((at for at, part in enumerate(parts) if part is not None), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    first: Any = parts[at] if at < len(parts) else ...
    if isinstance(first, slice):
        wanted = range(rows)[first]
        ids = torch.arange(len(wanted), device=device) * wanted.step + wanted.start
        return ids, (*before, slice(None), *after)
    if _is_int(first):
        return torch.tensor([operator.index(first)], device=device), (*before, 0, *after)
    if isinstance(first, list | np.ndarray):
        first = torch.as_tensor(first, dtype=None if len(first) else torch.int64, device=device)
    if not isinstance(first, torch.Tensor):
        return None
    if first.dtype == torch.bool and first.shape == (rows,):
        first = first.nonzero()[:, 0]
    if not is_ids(first):
        return None
    if not before and all(map(_is_basic, after)) and first.dim() == 1:
        return first, (slice(None), *after)
    positions = torch.arange(first.numel(), device=first.device).view(first.shape)
    return first.reshape(-1), (*before, positions, *after)


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or isinstance(part, slice) or _is_int(part)


def _is_int(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dtype in _ID_TYPES and part.dim() == 0
    return isinstance(part, int | np.integer) and not isinstance(part, bool)
