"""The `FeatureStorage` of `dgl.dataloading` over a table."""

from __future__ import annotations

from typing import Any

import torch
from dgl import storages

from .._torch_rows import as_table, rows_of, torch_device


class FeatureStorage(storages.FeatureStorage):  # type: ignore[misc]
    """A table for `DataLoader.attach_data`, or for a graph's `get_node_storage` to return.

    Args:
        table: A `UnifiedTensor`, or a tensor or an array to wrap in place.
    """

    def __init__(self, table: Any) -> None:
        self._table = as_table(table)

    def fetch(
        self, indices: torch.Tensor, device: Any, pin_memory: bool = False, **kwargs: Any
    ) -> torch.Tensor:
        """The rows on `device`, queued on its current stream. No pinned copy is needed."""
        return rows_of(self._table, indices, torch_device(device))
