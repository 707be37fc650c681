"""An optimiser's work for the tables that grow. `optimizer.state` has a `RowState` for each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _steps
from ._dynamic_copies import guarded
from ._dynamic_table import Anchor, RowState
from ._gradient import Contribution, Gradient, join

if TYPE_CHECKING:
    from ._base_optimizer import BaseOptimizer, Group

_KEY = "by_id"

Step = tuple[RowState, Contribution]


def pending(optimizer: BaseOptimizer, group: Group) -> Iterator[Step]:
    """The state, ready for a step, and the gradient of each growing table that has one."""
    for anchor in group["params"]:
        if type(anchor) is not Anchor or anchor.grad is None:
            continue
        if type(anchor.grad) is not Gradient:
            raise RuntimeError("the gradient of a table that grows can come only from its lookups")
        if anchor.table.is_under_ddp:
            _steps.refuse_replicas(anchor, anchor.table.is_sharded)
        entry = optimizer.state[anchor]
        if _KEY not in entry:
            entry[_KEY] = _new_state(optimizer, anchor, group)
        state = entry[_KEY]
        state.configure(optimizer._settings(group, state.native().steps))
        gradient = join(anchor.grad._contributions, anchor.table.no_rows)
        yield state, gradient.scaled(-1) if group.get("maximize") else gradient


def as_tensors(_: Any, state_dict: dict[str, Any]) -> None:
    """Puts a copy of each table's state in the place of its `RowState`."""
    for key, entry in state_dict["state"].items():
        if _KEY in entry:
            state_dict["state"][key] = guarded(entry[_KEY].save(), entry[_KEY].lend)


def loaded(
    optimizer: BaseOptimizer, anchor: Anchor, key: Any, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """The entry of `optimizer.state` for what `state_dict` has under `key`."""
    if not (saved := state_dict["state"].get(key)):
        return {}
    group = next(group for group in state_dict["param_groups"] if key in group["params"])
    state = _new_state(optimizer, anchor, group)
    state.load(saved)
    return {_KEY: state}


def _new_state(optimizer: BaseOptimizer, anchor: Anchor, group: Group) -> RowState:
    return RowState(anchor.table, optimizer._rule, group.get("initial_accumulator_value", 0))
