"""GraphBolt's `Feature` over a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from dgl import graphbolt

from .._torch_rows import as_table, rows_of, to_torch, torch_device


@dataclass
class _Ready:
    rows: torch.Tensor

    def wait(self) -> torch.Tensor:
        return self.rows


class Feature(graphbolt.Feature):  # type: ignore[misc]
    """A table for `graphbolt.BasicFeatureStore` and `fetch_feature`.

    Args:
        table: A `UnifiedTensor`, or a tensor or an array to wrap in place.
        metadata: What `metadata()` returns.
        device: Where the rows go. The default is where the ids are.
    """

    def __init__(
        self, table: Any, metadata: Mapping[str, Any] | None = None, *, device: Any = None
    ) -> None:
        super().__init__()
        self._table, self._device = as_table(table), torch_device(device)
        self._metadata = dict(metadata or {})

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows that `ids` name, or the whole table on the host."""
        return to_torch(self._table[:]) if ids is None else rows_of(self._table, ids, self._device)

    def read_async(self, ids: torch.Tensor) -> Iterator[_Ready]:
        """Has no stages, since a gather on a device is asynchronous already."""
        yield _Ready(self.read(ids))

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        """Zero, which makes GraphBolt call `read`."""
        return 0

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Writes the rows that `ids` name. Without them, `value` becomes the table."""
        if ids is None:
            self._table = as_table(value.cpu() if isinstance(value, torch.Tensor) else value)
        else:
            self._table[ids] = value

    def size(self) -> torch.Size:
        """The shape of one row."""
        return torch.Size(self._table.shape[1:])

    def count(self) -> int:
        """The number of rows."""
        return len(self._table)

    def metadata(self) -> dict[str, Any]:
        """The `metadata` that the feature was made with."""
        return self._metadata
