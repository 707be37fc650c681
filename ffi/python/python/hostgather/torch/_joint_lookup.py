"""A collection's lookup as one node of autograd's graph."""

from __future__ import annotations

from typing import Any

import torch

from ._gradient import Gradient
from ._joint import Batch, JointGradient, JointTables, Share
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
        # True for `backward()`, and false where the caller has named the gradients that it wants.
        fills_grad = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
        gradients: list[Gradient | None] = [None] * (2 + len(weights))
        with torch._C.DisableTorchFunctionSubclass():
            for index, is_trained in enumerate(ctx.needs_input_grad[2:]):
                weight, share = weights[index], Share(whole, index)
                if is_trained and not (fills_grad and weight.defer(share)):
                    gradients[2 + index] = Gradient(
                        weight._table, [share], weight.device, weight.dtype
                    )
        return tuple(gradients)


# `Function.apply` without its Python wrapper, which looks at every weight for functorch's sake.
_record: Any = super(torch.autograd.Function, _LookUp).apply
