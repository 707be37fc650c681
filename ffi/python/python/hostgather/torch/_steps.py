"""The two halves of a step: what is pending for each weight, and applying all of that."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, NamedTuple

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
from ._ready_tables import ReadyTables
from ._weight import Weight

# Sharded tables that take their steps in one call, by the first one's optimiser.
_stepped_together: weakref.WeakKeyDictionary[Optimizer, JointTables] = weakref.WeakKeyDictionary()


class GroupStep(NamedTuple):
    """One parameter group's part of a step. Its optimisers have this step's settings and counts."""

    tables: ReadyTables
    gradients: list[Pending | None]
    due: list[int]
    """The indices of the tables that have a gradient."""


class _ShardedStep(NamedTuple):
    weight: Weight
    optimizer: Optimizer
    gradient: Pending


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
    return [Contribution.of_sparse(gradient)]


def apply(groups: list[GroupStep]) -> None:
    """Updates the tables of one optimiser's step, and counts the step for each.

    A sharded table gets the mean of the ranks' gradients, and is left out if no rank has one.
    """
    sharded, left_out = _apply_here(groups), set[Weight]()
    for some in by_ranks(sharded, lambda step: step.weight._table).values():
        tables = [step.weight._table for step in some]
        sent = for_owners(tables, [step.gradient for step in some])
        with updating(Call.STEP, tables, *sent) as delivered:
            _apply_delivered(some, delivered)
        left_out.update(
            step.weight for step, each in zip(some, delivered, strict=True) if not each.is_used
        )
    for ready, _, due in groups:
        ready.count_step(
            [at for at in due if ready.weights[at] not in left_out] if left_out else due
        )


def _apply_delivered(steps: list[_ShardedStep], delivered: list[Delivered]) -> None:
    """One native call for all the tables whose gradients have one type."""
    alike: dict[object, list[tuple[_ShardedStep, Delivered]]] = {}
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


def _apply_here(groups: list[GroupStep]) -> list[_ShardedStep]:
    """Updates the tables that are not sharded, and returns the steps of the others.

    Tables whose gradients came from one lookup of a collection take their step in one call.
    """
    sharded = []
    together: dict[JointGradient, list[Optimizer | None]] = {}
    for ready, gradients, _ in groups:
        for weight, optimizer, part in zip(ready.weights, ready.optimizers, gradients, strict=True):
            if part is None or optimizer is None:
                continue
            if weight._handle.is_sharded:
                sharded.append(_ShardedStep(weight, optimizer, part))
                continue
            if type(part) is Share:
                whole, index = part.whole, part.table_index
                if whole.joint.tables[index] is weight._table and whole.joint.are_distinct:
                    if whole not in together:
                        together[whole] = [None] * len(whole.joint.tables)
                    together[whole][index] = optimizer
                    continue
            ids, rows, offsets, weights, _ = part.plain()
            bags: Any = {} if offsets is None else {"offsets": offsets, "weights": weights}
            optimizer.step(ids, rows, bounds="zero", **bags)
    for whole, optimizers in together.items():
        whole.joint.step(optimizers, whole.batch, whole.rows)
    return sharded


def refuse_replicas(weight: torch.Tensor, is_sharded: bool) -> None:
    """Nothing would keep the ranks' copies of a trainable table in step."""
    is_replicated = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_replicated and weight.requires_grad and not is_sharded:
        raise ValueError(
            "each rank would train its own copy of this table, and the copies would drift apart; "
            "freeze it, or call hostgather.torch.shard(model) while it is trainable, and after "
            "init_process_group"
        )
