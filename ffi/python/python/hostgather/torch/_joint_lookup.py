"""A collection's lookup as one node of autograd's graph."""

from __future__ import annotations

from typing import Any

import torch

from . import _deferred
from ._joint import Batch, JointGradient, JointTables
from ._weight import Weight


def look_up(joint: JointTables, weights: list[Weight], batch: Batch) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return joint.read(batch)
    apply = _LookUp.apply if torch._C._are_functorch_transforms_active() else _record
    return apply(joint, batch, *weights)  # type: ignore[no-any-return]


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: JointTables, batch: Batch, *weights: Weight) -> torch.Tensor:
        ctx.save_for_backward(batch.ids, batch.offsets, batch.weights)
        ctx.lookup = joint, weights, batch.ids_per_key
        # A result must own its memory, or autograd forbids changing it in place.
        return joint.read(batch).detach()

    @staticmethod
    def backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
        (joint, weights, ids_per_key), (ids, offsets, factors) = ctx.lookup, ctx.saved_tensors
        if torch.is_grad_enabled() and result_gradient.requires_grad:
            raise RuntimeError("the gradient of a hostgather table cannot be differentiated again")
        whole = JointGradient(joint, Batch(ids, offsets, factors, ids_per_key), result_gradient)
        return None, None, *_deferred.hand_over(weights, whole.shares(), ctx.needs_input_grad[2:])


# `Function.apply` without its Python wrapper, which looks at every weight for functorch's sake.
_record: Any = super(torch.autograd.Function, _LookUp).apply
