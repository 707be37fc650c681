"""The `dtype` of our PyG loaders."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.data import HeteroData

from .._frameworks.torch import TORCH
from .._options import dtype_name


class Dtypes:
    """A loader's `dtype`: None, one type for every attribute of floats, or a dict by name."""

    def __init__(self, dtype: Any) -> None:
        self._by_name, self._of_floats = {}, None
        if isinstance(dtype, Mapping):
            self._by_name = {name: TORCH.dtype(dtype_name(dtype[name])) for name in dtype}
        elif dtype is not None:
            self._of_floats = TORCH.dtype(dtype_name(dtype))
            if not self._of_floats.is_floating_point:
                raise ValueError(f"a loader's dtype must be a float, not {dtype}")

    def of(self, name: Any, is_float: bool) -> Any:
        return self._by_name.get(name, self._of_floats if is_float else None)

    def convert(self, batch: Any) -> None:
        """Converts the attributes that were not converted as they were gathered."""
        for store in batch.stores if self._by_name or self._of_floats else ():
            for key, value in store.items():
                if isinstance(value, torch.Tensor) and key != "edge_label":
                    name = (store._key, key) if isinstance(batch, HeteroData) else key
                    store[key] = value.to(self.of(name, value.is_floating_point()) or value.dtype)
