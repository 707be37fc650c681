"""What the optimisers share: tables go to the library, and other parameters to torch."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._arrays import count as checked_count
from .._optimizer import Optimizer
from . import _deferred, _dynamic_state, _sharded_state, _state, _steps, _views
from ._dynamic_table import Anchor, DynamicTable
from ._lookup import local_part
from ._ready_tables import ReadyTables
from ._sharded_state import ShardedState
from ._state import State, TableState
from ._steps import GroupStep
from ._weight import Weight, by_number

Group = dict[str, Any]

_NOT_FOR_TABLES = ("momentum", "dampening", "nesterov", "amsgrad", "capturable", "differentiable")
# By id, the parameters whose place a table has taken.
replaced: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class BaseOptimizer(torch.optim.Optimizer):
    _rule: str
    _torchs: Any
    """torch's optimiser, which checks the options and steps the parameters that are not tables."""
    _counts_in_a_tensor = False
    """Whether torch's optimiser keeps "step" in a tensor, and not in an int."""
    _starts_at_once = False
    """Whether a table gets its state with the optimiser, and not in its first step.

    torch.distributed.checkpoint takes any state as a sign that all parameters have theirs.
    """

    def __init__(self, params: Any, **options: Any) -> None:
        self._tables: dict[Weight, TableState] = {}
        self._sharded: dict[Weight, ShardedState] = {}
        self._ready: dict[int, ReadyTables] = {}
        """By the group's index."""
        super().__init__(params, self._torchs([torch.zeros(1, device="cpu")], **options).defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_tables", {})
        self.__dict__.setdefault("_sharded", {})
        self._ready = {}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            _check(group)
            for weight in tables_of(group):
                self._start_if_due(weight, group)
        except Exception:
            self.param_groups.pop()
            raise

    def _start_if_due(self, weight: Weight, group: Group) -> None:
        """State in files is opened at once, so that it shows in `state` and its faults show early."""
        if weight.requires_grad and (
            self._starts_at_once
            or weight._handle.is_sharded
            or _views.is_in_a_file(local_part(weight._table))
        ):
            self._state_of(weight, group)

    # Unlike `torch.compiler.disable`, this imports the compiler only when it is called.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients. With a sharded table it is a collective."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # All that can be refused is found before any parameter changes.
        steps: list[GroupStep] = []
        dense = []
        dynamic: list[_dynamic_state.Step] = []
        for index, group in enumerate(self.param_groups):
            tables = tables_of(group)
            if len(tables) < len(group["params"]):
                if others := others_of(group):
                    dense.append(group | {"params": others})
                dynamic += _dynamic_state.pending(self, group)
            _check(group)
            if tables:
                steps.append(self._prepare_tables(index, tables))
        if dense:
            self._step_dense(dense, self.state)
        _steps.apply(steps)
        for state, gradient in dynamic:
            state.step(gradient)
        return loss

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's."""
        if set_to_none:
            # torch would read each `.grad` first, which makes a tensor of a deferred gradient.
            for group in self.param_groups:
                _deferred.clear(tables_of(group))
                for parameter in group["params"]:
                    if type(parameter) is not Weight:
                        parameter.grad = None
        # A profile shows torch's call by name.
        if not set_to_none or torch._C._autograd._profiler_enabled():
            super().zero_grad(set_to_none)

    @functools.cached_property
    def _for_dense(self) -> torch.optim.Optimizer:
        return self._torchs([torch.zeros(1, device="cpu")])  # type: ignore[no-any-return]

    def _step_dense(self, groups: list[Group], state: Any) -> None:
        torchs = self._for_dense
        torchs.state, torchs.param_groups = state, groups
        # torch wraps `step` to run the global hooks, which have run for this step already.
        step = self._torchs.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(torchs)

    def _prepare_tables(self, index: int, tables: list[Weight]) -> GroupStep:
        """For each table of that group that has a gradient, readies its native optimiser."""
        group, gradients = self.param_groups[index], _steps.pending(tables)
        if group.get("maximize"):
            gradients = [None if each is None else each.plain().scaled(-1) for each in gradients]
        due = [at for at, gradient in enumerate(gradients) if gradient is not None]
        ready = self._ready_tables(index, tables, due)
        counts, optimizers = ready.counts(due), map(ready.optimizers.__getitem__, due)
        settings = {n: self._settings(group, checked_count(n, "steps")) for n in set(counts)}
        _native.prepare_steps([each._native for each in optimizers if each], counts, settings)
        return GroupStep(ready, gradients, due)

    def _ready_tables(self, index: int, tables: list[Weight], due: list[int]) -> ReadyTables:
        """The tables of that group, with an optimiser at least for those at the indices `due`."""
        ready, wanted = self._ready.pop(index, None), due
        if ready is not None and ready.is_current(tables, self.state):
            if all(map(ready.optimizers.__getitem__, due)):
                return self._ready.setdefault(index, ready)
            # Those that are ready stay so, or tables that take turns would never all be.
            wanted = [*due, *(at for at, each in enumerate(ready.optimizers) if each)]
        # The old state goes first, so that there is room for the new.
        del ready
        optimizers: list[Optimizer | None] = [None] * len(tables)
        for at in wanted:
            optimizers[at] = self._state_of(tables[at], self.param_groups[index]).optimizer
        return self._ready.setdefault(index, ReadyTables(tables, optimizers, self.state))

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        """The native optimiser's settings for the step that follows that many."""
        raise NotImplementedError

    def _state_of(self, weight: Weight, group: Group) -> TableState | ShardedState:
        """The weight's native optimiser, over what `self.state` holds now."""
        if weight._handle.is_sharded:
            return self._sharded_state_of(weight, group)
        table, state, known = (
            local_part(weight._table),
            self.state[weight],
            self._tables.get(weight),
        )
        if known is not None and known.is_current(table, state):
            return known
        first_sum = group.get("initial_accumulator_value", 0)
        if known is not None and known.is_in_files and known.optimizer.table is table:
            if state:
                raise ValueError(
                    "this table's state is kept in files, so optimizer.state cannot take other "
                    "tensors for it; write to those that it had, or use load_state_dict"
                )
            known.overwrite_files({}, state, first_sum)
        elif state:
            known = TableState.take_over(table, self._rule, state)
        else:
            # The old state goes first, so that there is room for the new.
            known = None
            self._tables.pop(weight, None)
            known = TableState.start(table, self._rule, state, first_sum)
        state.setdefault("step", self._count(known.optimizer.steps))
        self._tables[weight] = known
        return known

    def _sharded_state_of(self, weight: Weight, group: Group) -> ShardedState:
        """Other tensors in `self.state` are copied, since the ranks have agreed on the memory."""
        table, state, known = weight._table, self.state[weight], self._sharded.get(weight)
        if known is not None and known.is_current(state):
            return known
        first_sum = group.get("initial_accumulator_value", 0)
        given = state and _sharded_state.checked(table, self._rule, state, "optimizer.state")
        needs_values = bool(given) or known is not None
        if known is None:
            self._tables.pop(weight, None)
            known = self._sharded[weight] = ShardedState(table, self._rule, first_sum)
        if needs_values:
            known.overwrite(given, first_sum)
        state.update(known.views, step=self._count(known.optimizer.steps))
        return known

    def _start_dense_state(self) -> None:
        """Gives the other parameters the state that their first step would start from.

        torch.distributed.checkpoint loads only what `state_dict` has. It would take an empty step to
        make that, but not once a parameter has a gradient or state, as a sharded table always does.
        """
        for group in self.param_groups:
            for parameter in others_of(group):
                # With dampening, momentum starts from the first gradient and not from zero.
                if (
                    self.state.get(parameter)
                    or group.get("dampening")
                    or not parameter.requires_grad
                ):
                    continue
                blank, made = torch.zeros_like(parameter), defaultdict[Any, State](dict)
                is_sparse = self._torchs is torch.optim.SparseAdam
                blank.grad = blank.to_sparse() if is_sparse else blank.clone()
                self._step_dense([group | {"params": [blank]}], made)
                for name, value in made[blank].items():
                    self.state[parameter][name] = value * 0

    def _count(self, steps: int) -> Any:
        if self._counts_in_a_tensor:
            with torch.inference_mode(False):
                return torch.tensor(steps, dtype=torch.float64, device="cpu")
        return steps

    def state_dict(self) -> dict[str, Any]:
        """As torch's. A table's state is tensors over its memory, which later steps change."""
        for weight in (*self._tables, *self._sharded):
            local_part(weight._table).synchronize()
        if self._sharded:
            self._start_dense_state()
        with self.register_state_dict_post_hook(_dynamic_state.as_tensors, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a table's state stays on the host, and in its files if it has any."""
        taken: dict[Weight, State] = {}
        dynamic: dict[Anchor, State] = {}

        def take_out(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            rest = dict(state_dict["state"])
            for anchor, key in self._keys_in(state_dict, Anchor):
                dynamic[anchor] = _dynamic_state.loaded(self, anchor, key, state_dict)
                rest.pop(key, None)
            for weight, key in self._keys_in(state_dict, Weight):
                if (saved := rest.pop(key, {})) and weight._handle.is_sharded:
                    saved = _sharded_state.checked(
                        weight._table, self._rule, saved, "the checkpoint"
                    )
                elif saved:
                    _state.check(weight._table, self._rule, saved, "the checkpoint")
                taken[weight] = saved
            return state_dict | {"state": rest}

        def put_back(_: Any) -> None:
            self.state.update({anchor: state for anchor, state in dynamic.items() if state})
            for group in self.param_groups:
                for weight in tables_of(group):
                    self._restore(weight, group, taken.pop(weight))

        # Our pre-hook runs last and our post-hook first, so users' hooks see the tables' state.
        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _keys_in(self, state_dict: dict[str, Any], kind: type) -> Iterator[tuple[Any, Any]]:
        """Each parameter of that kind, and its key in the saved state. torch refuses groups that do not match."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=False):
            for weight, key in zip(group["params"], saved["params"], strict=False):
                if type(weight) is kind:
                    yield weight, key

    def _restore(self, weight: Weight, group: Group, saved: State) -> None:
        table = weight._table
        if weight._handle.is_sharded:
            if saved or weight in self._sharded:
                self.state[weight] = dict(saved)
                self._sharded_state_of(weight, group)
            return None
        if saved and weight not in self._tables and _views.is_in_a_file(table):
            self._state_of(weight, group)
        if weight in self._tables and self._tables[weight].is_in_files:
            first_sum = group.get("initial_accumulator_value", 0)
            self._tables[weight].overwrite_files(saved, self.state[weight], first_sum)
        else:
            # torch.distributed.checkpoint loads in place, and then gives back the same tensors.
            is_own = weight in self._tables and self._tables[weight].is_current(table, saved)
            if not is_own:
                # The old state goes first, so that there is room for the new.
                self._tables.pop(weight, None)
            if not saved:
                return self._start_if_due(weight, group)
            self.state[weight] = dict(saved) if is_own else _state.copy_of(table, self._rule, saved)
        # Wrappers such as Lookahead keep entries of their own there.
        step = self._count(int(saved.get("step", 0)))
        self.state[weight] = saved | self.state[weight] | {"step": step}


def tables_of(group: Group) -> list[Weight]:
    return [parameter for parameter in group["params"] if type(parameter) is Weight]


def others_of(group: Group) -> list[torch.Tensor]:
    return [parameter for parameter in group["params"] if type(parameter) not in (Weight, Anchor)]


def _check(group: Group) -> None:
    for option in _NOT_FOR_TABLES:
        if group.get(option) and len(others_of(group)) < len(group["params"]):
            raise ValueError(
                f"{option} is not supported on a hostgather table; "
                "give the table a parameter group without it. OneCycleLR and CyclicLR set momentum "
                "in every group, unless they are given cycle_momentum=False"
            )


def _is_torchs(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base is not torch.optim.Optimizer)
    return any(base.__module__.startswith("torch.optim") for base in bases)


def _check_any_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Stops an optimiser that would not train a table, before its step changes any parameter."""
    is_torchs = not isinstance(optimizer, BaseOptimizer) and _is_torchs(type(optimizer))
    if not (replaced or (is_torchs and (by_number or DynamicTable.all))):
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if is_torchs and type(parameter) in (Weight, Anchor) and parameter.requires_grad:
            raise TypeError(
                f"torch's {type(optimizer).__name__} cannot train a hostgather table; use AdamW, "
                "Adam, SparseAdam, Adagrad, RowwiseAdagrad or SGD from hostgather.torch.optim"
            )
        if id(parameter) in replaced and parameter.requires_grad:
            raise ValueError(
                "this optimiser has a weight that offload or shard has since moved to a hostgather table, so "
                "it would not train it; make the optimiser after that call, from hostgather.torch.optim"
            )


register_optimizer_step_pre_hook(_check_any_optimizer)
