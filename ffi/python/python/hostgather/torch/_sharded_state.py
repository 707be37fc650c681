"""A sharded table's part of `optimizer.state`, which is divided as the table is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import _native
from .._optimizer import Optimizer
from .._tensor import UnifiedTensor
from ..distributed import ShardedTensor, _one_host
from . import _host_view, _state
from ._sharded_checkpoint import as_own_rows
from ._sharded_view import view_of
from ._state import State, TableState


class ShardedState:
    """The native optimiser for the rows that this process holds, and views of its state.

    Ranks that share the table share the state too, so that any of them can save both. Making it
    and overwriting it are then collectives.
    """

    def __init__(self, table: ShardedTensor, rule: str, first_sum: float) -> None:
        def start() -> Optimizer:
            return TableState.start(table._held, rule, {}, first_sum).optimizer

        def new_state() -> list[UnifiedTensor]:
            return list(start().state.values())

        if table._is_shared:
            shared = _one_host.share(table._ranks, new_state)
            state = dict(zip(_native.state_names(rule), shared, strict=True))
            self.optimizer = Optimizer(table._held, rule, lr=0, state=state)
        else:
            self.optimizer = start()
        for held in self.optimizer.state.values():
            _host_view.note_state(held, table._held)
        self.views = {
            name: view_of(table._beside(held), stays_on_host=True)
            for name, held in self.optimizer.state.items()
        }

    def is_current(self, state: State) -> bool:
        """Whether `state` still holds these views."""
        return "step" in state and all(state.get(name) is view for name, view in self.views.items())

    @torch.no_grad()
    def overwrite(self, saved: Mapping[str, Any], first_sum: float) -> None:
        """Takes this rank's rows of `saved`, or starts afresh if it is empty."""
        for name, view in self.views.items():
            if saved:
                view.copy_(saved[name])
            else:
                view.fill_(first_sum)
        self.optimizer.steps = int(saved.get("step", 0))


def checked(table: ShardedTensor, rule: str, saved: Mapping[str, Any], where: str) -> State:
    """`saved` with the shapes of the whole. Raises unless it fits the table and the rule."""
    state = {name: as_own_rows(value, table) for name, value in saved.items()}
    _state.check(table, rule, state, where)
    return state
