"""A table that grows, as torch sees it: tensors in and out, a parameter, and an optimiser's state."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from .. import _frameworks, _native
from .._frameworks.torch import TORCH
from .._raw_ids import Given
from .._tensor import UnifiedTensor
from .._torch_rows import check_worker
from . import _views
from ._dynamic_copies import Loan, SavedCopy
from ._dynamic_parts import Part
from ._gradient import Contribution, Gradient
from ._lookup import Lookup
from ._no_rows import NoRows

Tensors = dict[str, torch.Tensor]

UNPOOLED = Lookup(torch.empty(0, device="cpu"))

_GRAD: Any = torch.Tensor.grad
_CPU = torch.device("cpu")
_NOTHING_TO_DO = contextlib.nullcontext()
_NO_IDS = np.empty(0, np.int64)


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
            ids = ids if ids.is_contiguous() else ids.contiguous()
            return cls(ids if TORCH.exchange else ids.numpy(), ids.shape)
        given = Given(ids)
        return cls(given.raw, given.shape)


class DynamicTable:
    """The native table. Copies and pickles are made through its checkpoint."""

    all: ClassVar[weakref.WeakSet[DynamicTable]] = weakref.WeakSet()
    is_sharded = is_under_ddp = False
    _loan: Loan | None = None

    def __init__(self, dim: int, options: dict[str, Any]) -> None:
        self.dim, self.options = dim, options
        with torch.inference_mode(False):
            self.no_rows = UnifiedTensor(torch.empty(0, dim, dtype=torch.float32, device="cpu"))
        """An empty table of the same width, for code that asks a table only for that."""
        self._native = _native.DynamicTable(self.no_rows._source, dim, options)
        self._states: list[weakref.ref[RowState]] = []
        self.all.add(self)

    @functools.cached_property
    def native(self) -> _native.DynamicTable:
        """The table, with what was loaded in place. It is cached, so that a lookup checks nothing."""
        loan, self._loan = self._loan, None
        if loan is not None and loan.was_written():
            self.load(loan.tensors)
        return self._native

    def lend(self, checkpoint: Tensors) -> None:
        """Has the next use of the table load `checkpoint`, if that is written before then."""
        if self._loan is None or self._loan.tensors is not checkpoint:
            self._loan = Loan(checkpoint)
            vars(self).pop("native", None)

    def len(self) -> int:
        return self.native.len()

    def ids(self) -> torch.Tensor | list[str]:
        ids = self.native.ids()
        return ids if isinstance(ids, list) else tensor_of(ids)

    def remove(self, ids: Any) -> int:
        return self.native.remove(HostIds.of(ids).native)

    def take_changes(self) -> Tensors:
        return tensors_of(self.native.take_changes())

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        self.native.apply_changes(arrays_of(changes))

    def checking_arguments(self) -> contextlib.AbstractContextManager[None]:
        """For what may raise before a lookup. Other ranks, if any, then raise too."""
        return _NOTHING_TO_DO

    def step(self, optimizer: _native.DynamicOptimizer, gradient: Contribution) -> None:
        pooling = gradient.offsets, None, gradient.weights, False, None
        optimizer.step(gradient.holds, gradient.ids, gradient.rows, pooling)

    def states(self) -> list[RowState]:
        """Its optimisers' state, oldest first."""
        return [state for known in self._states if (state := known()) is not None]

    def add_state(self, state: RowState) -> None:
        self._states = [weakref.ref(each) for each in (*self.states(), state)]

    def read(
        self,
        wanted: Any,
        bags: Lookup,
        shape: tuple[int, ...],
        device: torch.device,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """The result for raw ids or for what was found, with a row for each element of `shape`."""
        elsewhere = None if device == _CPU else device
        check_worker(elsewhere)
        pooling = bags.offsets, bags.mode, bags.weights, bags.include_last_offset, None
        options = elsewhere, dtype, "zero", None, None, None, False
        shape = (*shape, self.dim)
        rows: torch.Tensor = self.native.gather(wanted, _NO_IDS, pooling, shape, options)
        return rows if rows.shape == shape else rows.view(shape)

    def save(self) -> Tensors:
        return self.to_save(self.native.save())

    def to_save(self, arrays: Mapping[str, _native.Array]) -> Tensors:
        """The table's checkpoint, or an optimiser's state, as a `state_dict` has it."""
        # Only a tensor from outside inference mode counts its writes.
        with torch.inference_mode(False):
            return tensors_of(arrays)

    def load_state(
        self, saved: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]
    ) -> None:
        """Calls `load` with as much of an optimiser's state as belongs in this process."""
        load(saved)

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        self._native.load(arrays_of(checkpoint))
        self._loan = None
        # An optimiser that was loaded first has been waiting for these ids.
        for state in self.states():
            state.native()

    def __reduce__(self) -> Any:
        return type(self), (self.dim, self.options), self.save()

    def __setstate__(self, checkpoint: Tensors) -> None:
        self.load(checkpoint)


class Anchor(NoRows, torch.nn.Parameter):
    """A growing table's parameter. It has no rows, and its `.grad` collects the table's gradient."""

    table: DynamicTable

    @classmethod
    def of(cls, table: DynamicTable, like: torch.Tensor, requires_grad: bool) -> Anchor:
        with torch.inference_mode(False):
            anchor = cls(like.new_empty(0, table.dim), requires_grad)
        anchor.table = table
        return anchor

    @property
    def grad(self) -> Any:
        """A sharded table's is never None, or one rank could skip a step that the others take."""
        with torch._C.DisableTorchFunctionSubclass():
            gradient = _GRAD.__get__(self)
        if gradient is None and self.table.is_sharded and self.requires_grad:
            return Gradient(self.table.no_rows, [], self.device, self.dtype)
        return gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            _GRAD.__set__(self, gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Anchor:
        return Anchor.of(copy.deepcopy(self.table, memo), self, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Anchor.of, (self.table, self.detach(), self.requires_grad)


class RowState:
    """An optimiser's state for a growing table. The table keeps it, and resets it with each row."""

    def __init__(self, table: DynamicTable, rule: str, first_sum: float) -> None:
        self.rule, self._first_sum = rule, first_sum
        self.move_to(table, None)

    def move_to(self, table: DynamicTable, saved: Mapping[str, Any] | None) -> None:
        """Becomes state for `table`: what was saved, or else a fresh one."""
        self.table = table
        self._native = _native.DynamicOptimizer(table.native, self.rule, self._first_sum)
        self._unloaded: Mapping[str, Any] | None = None
        self._loan: Loan | None = None
        table.add_state(self)
        if saved is not None:
            self.load(saved)

    def lend(self, saved: Tensors) -> None:
        """As `DynamicTable.lend`."""
        if self._loan is None or self._loan.tensors is not saved:
            self._loan = Loan(saved)

    def native(self) -> _native.DynamicOptimizer:
        if (loan := self._loan) is not None:
            self._loan = None
            if loan.was_written():
                self.load(loan.tensors)
        if self._unloaded is not None:
            self._native.load(arrays_of(self._unloaded))
            self._unloaded = None
        return self._native

    def configure(self, settings: dict[str, Any]) -> None:
        self.native().configure(settings)

    def step(self, gradient: Contribution) -> None:
        self.table.step(self.native(), gradient)

    def save(self) -> Tensors:
        return self.table.to_save(self.native().save())

    def load(self, saved: Mapping[str, Any]) -> None:
        self.table.load_state(saved, self._load_own)

    def _load_own(self, saved: Mapping[str, Any]) -> None:
        """The state is by id, so in a table that is still empty it waits for the table's checkpoint."""
        if self.table.len() == 0 and len(saved.get("ids", ())) > 0:
            self._unloaded = saved
        else:
            self._native.load(arrays_of(saved))

    def __reduce__(self) -> Any:
        return type(self), (self.table, self.rule, self._first_sum), self.save()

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
    return {name: _array_of(each) for name, each in tensors.items()}


def _array_of(value: Any) -> _native.Array:
    if isinstance(value, Part):
        value.refuse()
    if isinstance(value, SavedCopy):
        value = value._plain()
    if (table := _views.table_of(value)) is not None:
        # `hostgather.torch.load` gives rows that are still in their file.
        if table._source.has_views:
            return table._source.table().memory()
        value = table[:]
    return _frameworks.of(value).to_host(value)
