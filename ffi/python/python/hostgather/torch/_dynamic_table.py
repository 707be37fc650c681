"""A table that grows, as torch sees it: tensors in and out, a parameter, and an optimiser's state."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from .. import _frameworks, _native
from .._frameworks.torch import TORCH
from .._raw_ids import Given
from .._tensor import UnifiedTensor
from .._torch_rows import check_worker
from ._gradient import Contribution
from ._lookup import Lookup

Tensors = dict[str, torch.Tensor]

_NO_IDS = np.empty(0, np.int64)
_SETTINGS = {"lr": 0.0, "eps": None, "betas": (0.9, 0.999), "weight_decay": 0.0, "seed": 0}


class HostIds(NamedTuple):
    """Raw ids in a form that the native table takes. Text and lists are flat there."""

    native: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, ids: Any) -> HostIds:
        if (
            type(ids) is torch.Tensor
            and ids.dtype is torch.int64
            and ids.is_cpu
            and not ids.is_nested
        ):
            return cls(ids.numpy() if ids.is_contiguous() else ids.contiguous().numpy(), ids.shape)
        given = Given(ids)
        return cls(given.raw, given.shape)


class DynamicTable:
    """The native table. Copies and pickles are made through its checkpoint."""

    all: ClassVar[weakref.WeakSet[DynamicTable]] = weakref.WeakSet()

    def __init__(self, dim: int, options: dict[str, Any]) -> None:
        self.dim, self.options = dim, options
        with torch.inference_mode(False):
            self.no_rows = UnifiedTensor(torch.empty(0, dim, dtype=torch.float32, device="cpu"))
        """An empty table of the same width, for code that asks a table only for that."""
        self.native = _native.DynamicTable(self.no_rows._source, dim, options)
        self.loaded_early: weakref.WeakSet[RowState] = weakref.WeakSet()
        self.all.add(self)

    def read(
        self,
        wanted: Any,
        bags: Lookup,
        shape: tuple[int, ...],
        device: torch.device,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """The result for raw ids or for what was found, with a row for each element of `shape`."""
        check_worker(device)
        pooling = bags.offsets, bags.mode, bags.weights, bags.include_last_offset, None
        options = None if device.type == "cpu" else device, dtype, "zero", None, None, None, False
        shape = (*shape, self.dim)
        rows: torch.Tensor = self.native.gather(wanted, _NO_IDS, pooling, shape, options)
        return rows if rows.shape == shape else rows.view(shape)

    def save(self) -> Tensors:
        return tensors_of(self.native.save())

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        self.native.load(arrays_of(checkpoint))
        for state in list(self.loaded_early):
            state.native()

    def __reduce__(self) -> Any:
        return type(self), (self.dim, self.options), self.save()

    def __setstate__(self, checkpoint: Tensors) -> None:
        self.load(checkpoint)


class Anchor(torch.nn.Parameter):
    """A growing table's parameter. It has no rows, and its `.grad` collects the table's gradient."""

    table: DynamicTable

    @classmethod
    def of(cls, table: DynamicTable, like: torch.Tensor, requires_grad: bool) -> Anchor:
        with torch.inference_mode(False):
            anchor = cls(like.new_empty(0, table.dim), requires_grad)
        anchor.table = table
        return anchor

    def __deepcopy__(self, memo: dict[int, Any]) -> Anchor:
        return Anchor.of(copy.deepcopy(self.table, memo), self, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Anchor.of, (self.table, self.detach(), self.requires_grad)


class RowState:
    """An optimiser's state for a growing table. The table keeps it, and resets it with each row."""

    def __init__(self, table: DynamicTable, rule: str, first_sum: float) -> None:
        self.table, self._arguments = table, (table, rule, first_sum)
        self._native = _native.DynamicOptimizer(table.native, rule, first_sum)
        self._unloaded: Mapping[str, Any] | None = None

    def native(self) -> _native.DynamicOptimizer:
        if self._unloaded is not None:
            self._native.load(arrays_of(self._unloaded))
            self._unloaded = None
            self.table.loaded_early.discard(self)
        return self._native

    def configure(self, settings: dict[str, Any]) -> None:
        self.native().configure(_SETTINGS | settings)

    def step(self, gradient: Contribution) -> None:
        pooling = gradient.offsets, None, gradient.weights, False, None
        self.native().step(gradient.holds, gradient.ids, gradient.rows, pooling)

    def save(self) -> Tensors:
        return tensors_of(self.native().save())

    def load(self, saved: Mapping[str, Any]) -> None:
        """The state is by id, so in a table that is still empty it waits for the table's checkpoint."""
        if self.table.native.len() == 0 and len(saved.get("ids", ())) > 0:
            self._unloaded = saved
            self.table.loaded_early.add(self)
        else:
            self._native.load(arrays_of(saved))

    def __reduce__(self) -> Any:
        return type(self), self._arguments, self.save()

    def __setstate__(self, saved: Tensors) -> None:
        self.load(saved)


def tensor_of(array: _native.Array) -> torch.Tensor:
    tensor: torch.Tensor = TORCH.adopt(array)
    return tensor


def tensors_of(arrays: Mapping[str, _native.Array]) -> Tensors:
    return {name: tensor_of(array) for name, array in arrays.items()}


def arrays_of(tensors: Mapping[str, Any]) -> dict[str, _native.Array]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of tensors, not {type(tensors).__name__}")
    return {name: _frameworks.of(each).to_host(each) for name, each in tensors.items()}
