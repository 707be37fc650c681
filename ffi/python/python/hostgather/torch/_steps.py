"""The two halves of a step: what is pending for each weight, and applying all of that."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .._optimizer import Optimizer
from ..distributed._owners import Delivered
from ..distributed._ranks import Call
from ..distributed._tensor import by_ranks, updating
from . import _views
from ._deferred import stored_gradient
from ._gradient import Contribution, Gradient, Pending, for_owners, join
from ._joint import Batch, JointGradient, JointTables, Member, Share
from ._lookup import local_part
from ._state import StepCounter
from ._weight import Weight

# Sharded tables that take their steps in one call, by the first one's optimiser.
_stepped_together: weakref.WeakKeyDictionary[Optimizer, JointTables] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class TableStep:
    """One table's part of a step."""

    weight: Weight
    optimizer: Optimizer
    gradient: Pending
    counter: StepCounter


def pending(weights: list[Weight]) -> list[Pending | None]:
    """The gradient that a step would apply to each weight, or None if it would be left out."""
    gradients: list[Pending | None] = []
    with torch._C.DisableTorchFunctionSubclass():
        for weight in weights:
            parts: list[Pending] | None = weight._handle.deferred
            if not parts or stored_gradient(weight) is not None:
                parts = _parts_of(weight.grad)
            if parts is None:
                gradients.append(None)
                continue
            gradients.append(parts[0] if len(parts) == 1 else join(parts, weight._table))
            if _views.inherited and (reason := _views.why_read_only(local_part(weight._table))):
                raise RuntimeError(reason)
            if weight._is_under_ddp:
                refuse_replicas(weight, weight._handle.is_sharded)
    return gradients


def _parts_of(gradient: torch.Tensor | None) -> list[Pending] | None:
    if gradient is None:
        return None
    if type(gradient) is Gradient:
        return gradient._contributions
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        raise RuntimeError("the gradient of a hostgather table must be sparse in its rows alone")
    gradient = gradient.coalesce()
    return [Contribution(gradient.indices()[0], gradient.values())]


def apply(steps: list[TableStep]) -> list[TableStep]:
    """Updates the tables of one optimiser's step, from all of its groups, and returns those steps.

    Their optimisers have this step's settings and counts already. A sharded table gets the mean of
    the ranks' gradients, and is left out if no rank has one.
    """
    taken = [step for step in steps if not step.weight._handle.is_sharded]
    _apply_here(taken)
    if len(taken) == len(steps):
        return taken
    for ranks, some in by_ranks(steps, lambda step: step.weight._table).items():
        if ranks is not None:
            tables = [step.weight._table for step in some]
            sent = for_owners(tables, [step.gradient for step in some])
            with updating(Call.STEP, tables, *sent) as delivered:
                _apply_delivered(some, delivered)
            taken += [step for step, each in zip(some, delivered, strict=True) if each.is_used]
    return taken


def _apply_delivered(steps: list[TableStep], delivered: list[Delivered]) -> None:
    """One native call for all the tables whose gradients have one type."""
    alike: dict[object, list[tuple[TableStep, Delivered]]] = {}
    turns: Counter[int] = Counter()
    for step, each in zip(steps, delivered, strict=True):
        # Two weights over one table take their steps in turn.
        turns[table := id(local_part(step.weight._table))] += 1
        alike.setdefault((each.rows.dtype, turns[table]), []).append((step, each))
    for some in alike.values():
        first, tables = some[0][0].optimizer, [step.weight._table for step, _ in some]
        if first not in _stepped_together or _stepped_together[first].tables != tables:
            members = [Member([str(number)], None) for number in range(len(tables))]
            _stepped_together[first] = JointTables(tables, members, None)
        optimizers = [step.optimizer if each.is_used else None for step, each in some]
        ids, rows = [each.ids for _, each in some], [each.rows.flatten() for _, each in some]
        batch = Batch(torch.cat(ids), None, None, [len(own) for own in ids])
        _stepped_together[first].step(optimizers, batch, torch.cat(rows))


def _apply_here(steps: list[TableStep]) -> None:
    """Tables whose gradients came from one lookup of a collection take their step in one call."""
    together: dict[JointGradient, list[Optimizer | None]] = {}
    for step in steps:
        if type(gradient := step.gradient) is Share:
            whole, index = gradient.whole, gradient.table_index
            if whole.joint.tables[index] is step.weight._table:
                if whole not in together:
                    together[whole] = [None] * len(whole.joint.tables)
                together[whole][index] = step.optimizer
                continue
        ids, rows, offsets, weights, _ = gradient.plain()
        bags: Any = {} if offsets is None else {"offsets": offsets, "weights": weights}
        step.optimizer.step(ids, rows, bounds="zero", **bags)
    for whole, optimizers in together.items():
        whole.joint.step(optimizers, whole.batch, whole.rows)


def refuse_replicas(weight: torch.Tensor, is_sharded: bool) -> None:
    """Nothing would keep the ranks' copies of a trainable table in step."""
    is_replicated = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_replicated and weight.requires_grad and not is_sharded:
        raise ValueError(
            "each rank would train its own copy of this table, and the copies would drift apart; "
            "freeze it, or call hostgather.torch.shard(model) while it is trainable, and after "
            "init_process_group"
        )
