"""Gradients that reach a weight without autograd, and enter its `.grad` only when that is read.

Autograd takes longer to store one weight's gradient than a small step takes to apply it. Each
function here serves many weights at once, since a model may have hundreds.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch._C import DisableTorchFunctionSubclass

from ._gradient import Gradient, Pending

if TYPE_CHECKING:
    from ._weight import Weight

# torch's own `.grad`, without the deferred gradients. Use these with `__torch_function__` off.
_GRAD: Any = torch.Tensor.grad
stored_gradient, _store_gradient = _GRAD.__get__, _GRAD.__set__


def hand_over(
    weights: Iterable[Weight], parts: Iterable[Pending], are_wanted: Iterable[bool]
) -> list[Gradient | None]:
    """What a `backward` returns for each weight, given its gradient.

    A gradient is deferred, and None is returned for it, unless the program could tell.
    """
    # True for `backward()`, and false where the caller has named the gradients that it wants.
    fills_grad = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
    may_defer = fills_grad and not torch.is_anomaly_enabled()
    gradients: list[Gradient | None] = []
    with DisableTorchFunctionSubclass():
        for weight, part, is_wanted in zip(weights, parts, are_wanted, strict=True):
            if not is_wanted:
                gradients.append(None)
            elif (
                may_defer
                and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
                and weight.is_leaf
                and weight.requires_grad
                and stored_gradient(weight) is None
            ):
                weight._handle.deferred.append(part)
                gradients.append(None)
            else:
                gradients.append(Gradient(weight._table, [part], weight.device, weight.dtype))
    return gradients


def gradient_of(weight: Weight) -> torch.Tensor | None:
    """The weight's `.grad`, with its deferred gradients in it. `__torch_function__` must be off."""
    handle = weight._handle
    needs_one = handle.is_sharded and stored_gradient(weight) is None and weight.requires_grad
    if handle.deferred or needs_one:
        # A later backward pass could not add to a tensor that was made in inference mode.
        with torch.inference_mode(False):
            parts, handle.deferred = handle.deferred, []
            more = Gradient(weight._table, parts, weight.device, weight.dtype)
            known = stored_gradient(weight)
            _store_gradient(weight, more if known is None else known + more)
    return stored_gradient(weight)  # type: ignore[no-any-return]


def clear(weights: Iterable[Weight]) -> None:
    """Sets each weight's `.grad` to None."""
    with DisableTorchFunctionSubclass():
        for weight in weights:
            _store_gradient(weight, None)
            weight._handle.deferred.clear()
