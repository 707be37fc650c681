"""Reading one rank's rows of a file, and no others where its format allows."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import _create
from .._errors import FormatError, warn_of_fallback
from .._frameworks.torch import TORCH
from .._source import pieces_of
from .._tensor import UnifiedTensor


def open_to_read_part(path: str | os.PathLike[str], options: dict[str, Any]) -> UnifiedTensor:
    try:
        return _create.open(path, residency="disk", disk_cache_bytes=0, **options)
    except FormatError:
        # If the file is damaged, and not just encoded, this says so.
        whole = _create.open(path, residency="shared", **options)
    warn_of_fallback(
        f"{os.fsdecode(path)} cannot be read in parts, so each host decodes all of it for a moment; "
        "`hostgather import` makes a store that can"
    )
    return whole


def copy_of_rows(whole: UnifiedTensor, rows: range, device: Any, numa: int | None) -> UnifiedTensor:
    shape = (len(rows), *whole.shape[1:])
    copy = _create.zeros(shape, whole._source.dtype, device=device, numa=numa)
    memory = TORCH.adopt(copy._source.table().memory())
    for piece in pieces_of(len(rows), max(8, copy._source.row_bytes)):
        some = rows[piece]
        whole.gather(
            torch.arange(some.start, some.stop, some.step, device="cpu"), out=memory[piece]
        )
    return copy
