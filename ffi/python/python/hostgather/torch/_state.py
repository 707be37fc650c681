"""A table's part of `optimizer.state`, and the native optimiser that works on it.

As in torch, `optimizer.state` is the truth: a step uses whatever it holds at that moment.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, final

import torch
from torch.utils._pytree import tree_leaves

from .. import _native
from .._optimizer import Optimizer
from .._tensor import UnifiedTensor
from . import _host_view, _views
from ._lookup import Table, dtype_of
from ._read_only import GET_BASE, has_other_subclass
from ._whole_table import table_for

State = dict[str, Any]


@final
class HostState(torch.Tensor):
    """One table of an optimiser's state. It is a plain tensor, but for three things.

    It stays on the host when it is told to move, as trainers tell all state before they start. Work
    on it first waits for steps that a GPU has queued. And if the weight is on a GPU, it is copied
    as a `HostView` is.
    """

    _table: UnifiedTensor | None
    _only_watches = True

    @classmethod
    def over(cls, table: UnifiedTensor, trained: UnifiedTensor) -> HostState:
        _host_view.note_state(table, trained)
        with torch.inference_mode(False):
            state: HostState = table._source.torch_view().as_subclass(cls)
        state._table = table
        return state

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_other_subclass(types):
            return NotImplemented
        if func in (torch.Tensor.to, torch.Tensor.cuda) and _views.only_moves(args[1:], kwargs):
            table, is_to = args[0]._table, func is torch.Tensor.to
            if not (is_to and _host_view.copies_to_host(table, args[1:], kwargs)):
                return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            states = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            places = [_place_of(state) for state in states]
            for state in states:
                if state._table is not None:
                    state._table.synchronize()
            result = func(*args, **kwargs)
            for state, place in zip(states, places, strict=True):
                # `.data = ` and the like make it another tensor, which the next step takes over.
                if _place_of(state) != place:
                    state._table = None
            on_gpu = [each for each in states if _host_view.is_on_a_gpu(each._table)]
            if not on_gpu or func == GET_BASE:
                return result
            views: Any = [
                (each, torch.empty(0, dtype=each.dtype, device="meta")) for each in on_gpu
            ]
            return _host_view.finish(func, args, kwargs, result, views)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """As `HostView`'s, once queued steps have run."""
        if self._table is not None:
            self._table.synchronize()
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class TableState:
    """The native optimiser for one table, over the tensors in that table's `State`."""

    def __init__(self, optimizer: Optimizer, state: State, is_in_files: bool) -> None:
        self.optimizer, self.is_in_files = optimizer, is_in_files
        self._tensors: dict[str, HostState] = {}
        for name, table in optimizer.state.items():
            if getattr(state.get(name), "_table", None) is not table:
                state[name] = HostState.over(table, optimizer.table)
            self._tensors[name] = state[name]
            if not is_in_files:
                _views.keep_private(table)

    @classmethod
    def start(cls, table: UnifiedTensor, rule: str, state: State, first_sum: float) -> TableState:
        """Fills an empty `state`. That of a table in a file carries on from the files beside it."""
        optimizer = Optimizer(table, rule, lr=0)
        if first_sum:
            with _views.writing(optimizer.state["sum"]) as sums:
                sums.clamp_(min=first_sum)
        return cls(optimizer, state, bool(optimizer.state) and _views.is_in_a_file(table))

    @classmethod
    def take_over(cls, table: UnifiedTensor, rule: str, state: State) -> TableState:
        """Uses the tensors in `state`: in place if they are fit for it, and otherwise as copies."""
        check(table, rule, state, "optimizer.state")
        dtype, tables = _state_type(table), {}
        for name in _native.state_names(rule):
            own = table_for(state[name], must_take_writes=True)
            assert isinstance(own, UnifiedTensor)
            is_fit = dtype_of(own) == dtype and not _views.is_inherited(own)
            tables[name] = own if is_fit else _views.copy_of(own, dtype)
        return cls(Optimizer(table, rule, lr=0, state=tables), state, False)

    def is_current(self, table: UnifiedTensor, state: State) -> bool:
        """Whether the weight and `state` still hold what this was made for."""
        for name, tensor in self._tensors.items():
            if state.get(name) is not tensor or (own := tensor._table) is None:
                return False
            if _views.inherited and _views.is_inherited(own):
                return False
        return table is self.optimizer._table and "step" in state

    def overwrite_files(self, saved: Mapping[str, Any], state: State, first_sum: float) -> None:
        """Writes `saved` to the state's files, or a fresh start if it is empty."""
        for name, table in self.optimizer.state.items():
            if saved:
                _views.copy_rows(table, saved[name])
            else:
                with _views.writing(table) as view:
                    view.fill_(first_sum)
            state[name] = self._tensors[name] = HostState.over(table, self.optimizer.table)
        self.optimizer.steps = int(saved.get("step", 0))


def copy_of(table: UnifiedTensor, rule: str, saved: Mapping[str, Any]) -> State:
    """A checkpoint's state for the table, in new tables on the host."""
    names, dtype = _native.state_names(rule), _state_type(table)
    return {name: HostState.over(_views.copy_of(saved[name], dtype), table) for name in names}


def check(table: Table, rule: str, state: Mapping[str, Any], where: str) -> None:
    """Raises unless `state` fits the table and the rule."""
    shape = tuple(table.shape[:1] if rule == "rowwise-adagrad" else table.shape)
    for name in (names := _native.state_names(rule)):
        found = tuple(state[name].shape) if isinstance(state.get(name), torch.Tensor) else None
        if found != shape:
            raise ValueError(
                f"this optimiser needs the state {name!r} of shape {shape}, and {where} has "
                f"{found or 'none'}; after a table has changed its shape, make a new optimiser"
            )
    if names and "step" not in state:
        raise ValueError(f"this optimiser needs the state 'step', and {where} has none")


def _state_type(table: UnifiedTensor) -> torch.dtype:
    return torch.float64 if dtype_of(table) == torch.float64 else torch.float32


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
