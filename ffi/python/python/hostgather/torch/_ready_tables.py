"""A parameter group's tables with their native optimisers, kept from one step to the next.

Finding a table's optimiser takes longer than a small step of that table. So it is done again only
when something has changed in `optimizer.state` or under a weight.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._optimizer import Optimizer
from ._state import HostState, State
from ._weight import Weight


class ReadyTables:
    """Its lists have an item for each weight: None for one that has no optimiser yet."""

    def __init__(
        self, weights: list[Weight], optimizers: list[Optimizer | None], states: Mapping[Any, State]
    ) -> None:
        """Each optimiser must be over what `states`, which is `optimizer.state`, has for its weight."""
        self.weights, self.optimizers = weights, optimizers
        self._states, self._process = states, os.getpid()
        self._entries: list[tuple[Mapping[Any, Any], Any, Any]] = []
        """Each is a dict, a key, and the object that must still be there."""
        self._with_plain_count: list[State] = []
        self._count_tensors: list[torch.Tensor] = []
        self._counts: list[Any] = [
            None if optimizer is None else self._watch(weight, states[weight])
            for weight, optimizer in zip(weights, optimizers, strict=True)
        ]
        """Where each count of steps is: a container and a key."""
        self._addresses = list(map(torch.Tensor.data_ptr, self._count_tensors))

    def _watch(self, weight: Weight, state: State) -> tuple[Any, Any]:
        """Notes what the weight's optimiser depends on, and returns where its count of steps is."""
        self._entries += (self._states, weight, state), (vars(weight), "_table", weight._table)
        for name, value in state.items():
            if name != "step":
                self._entries.append((state, name, value))
            if type(value) is HostState:
                self._entries.append((vars(value), "_table", value._table))
        count = state["step"]
        is_plain_scalar = type(count) is torch.Tensor and count.is_cpu and count.dim() == 0
        if not (is_plain_scalar and count.dtype in (torch.float32, torch.float64)):
            self._with_plain_count.append(state)
            return state, "step"
        # torch's `+= 1` would take longer than all else that a small step does for the table.
        self._entries.append((state, "step", count))
        self._count_tensors.append(count)
        return count.detach().numpy().data, ()

    def is_current(self, weights: list[Weight], states: Mapping[Any, State]) -> bool:
        """Whether nothing has changed but values: of rows, of their state, and of the counts."""
        # A forked child must not write to its parent's state.
        if states is not self._states or os.getpid() != self._process:
            return False
        if len(weights) != len(self.weights) or not all(map(operator.is_, weights, self.weights)):
            return False
        for entries, key, value in self._entries:
            if entries.get(key) is not value:
                return False
        addresses = list(map(torch.Tensor.data_ptr, self._count_tensors))
        return addresses == self._addresses and all("step" in s for s in self._with_plain_count)

    def counts(self, indices: Iterable[int]) -> list[int]:
        """How many steps each of those tables has taken."""
        return [int(place[key]) for place, key in map(self._counts.__getitem__, indices)]

    def count_step(self, indices: Iterable[int]) -> None:
        for place, key in map(self._counts.__getitem__, indices):
            place[key] += 1
