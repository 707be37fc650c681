"""The two halves of a step: what is pending for each weight, and applying all of that."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._optimizer import Optimizer
from ..distributed import ShardedTensor
from . import _views
from ._gradient import Contribution, Gradient, join, mean_over_ranks
from ._lookup import local_part
from ._weight import Weight


class TableStep(NamedTuple):
    """One table's part of a step. The optimiser has this step's settings and count already."""

    weight: Weight
    optimizer: Optimizer
    gradient: Contribution


def pending(weight: Weight) -> Contribution | None:
    """The gradient that a step would apply to the weight, or None if it would be left out."""
    table, gradient = weight._table, weight.grad
    if gradient is None:
        return None
    if type(gradient) is Gradient:
        own = join(gradient._contributions, table)
    elif gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.coalesce()
        own = Contribution(gradient.indices()[0], gradient.values())
    else:
        raise RuntimeError("the gradient of a hostgather table must be sparse in its rows alone")
    if _views.inherited and (reason := _views.why_read_only(local_part(table))):
        raise RuntimeError(reason)
    if not weight._handle.is_sharded:
        if weight._is_under_ddp:
            refuse_replicas(weight)
        return own
    # A rank that had no backward pass still owns rows for which others may have gradients.
    if not table._from_each_rank(torch.tensor(float(len(own.ids)))).any():
        return None
    return mean_over_ranks(own, table)


def apply(steps: list[TableStep]) -> None:
    """Updates the tables of one optimiser's step, from all of its groups."""
    for weight, optimizer, (ids, rows, offsets, weights) in steps:
        bags: Any = {} if offsets is None else {"offsets": offsets, "weights": weights}
        if weight._handle.is_sharded:
            weight._table._serve(
                functools.partial(optimizer.step, ids, rows, bounds="zero", **bags)
            )
        else:
            optimizer.step(ids, rows, bounds="zero", **bags)


def refuse_replicas(weight: Weight) -> None:
    """Nothing would keep the ranks' copies of a trainable table in step."""
    is_replicated = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_replicated and weight.requires_grad and not isinstance(weight._table, ShardedTensor):
        raise ValueError(
            "each rank would train its own copy of this table, and the copies would drift apart; "
            "freeze it, or make it with from_pretrained(ShardedTensor(...), freeze=False)"
        )
