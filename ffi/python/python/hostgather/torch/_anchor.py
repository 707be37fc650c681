"""How a gradient gets from compiled code to a weight, which cannot itself enter a graph.

    weight --_Anchor--> anchor --compiled graph--> result

The anchor is a scalar that the graph takes in the weight's place. The graph's backward pass only
sets the rows' gradients aside, and `_Anchor` hands them to autograd. So hooks run, and `weight.grad`
changes only when autograd was asked for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable

from ._gradient import Gradient, Pending

if TYPE_CHECKING:
    from ._weight import Weight


class _SetAside(list[Pending]):
    """A list that can be held weakly."""


# By backward pass and weight. The pass owns each list, so one that fails leaves nothing behind.
_set_aside: weakref.WeakValueDictionary[tuple[int, int], _SetAside] = weakref.WeakValueDictionary()
# An anchor keeps its weight's autograd node alive, so make none until something is compiled.
_are_wanted = False


def set_aside(weight: Weight, contribution: Pending) -> None:
    """Keeps a compiled lookup's gradient until this backward pass reaches the weight's anchor."""
    key = _key_of(weight)
    if (contributions := _set_aside.get(key)) is None:
        contributions = _set_aside[key] = _SetAside()
        Variable._execution_engine.queue_callback(contributions.clear)
    contributions.append(contribution)


def start(weights: Iterable[Weight]) -> None:
    """Gives an anchor to these weights, and to all later ones."""
    global _are_wanted
    _are_wanted = True
    for weight in weights:
        renew(weight)


def renew(weight: Weight) -> None:
    """Makes the weight's anchor, for the type and the device that it has now."""
    handle = weight._handle
    handle.anchor = None
    if not (_are_wanted and handle.holds and weight.is_floating_point()) or weight.is_inference():
        return
    # A frozen weight may be trained later.
    was_trained = weight.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        handle.anchor = _Anchor.apply(weight.requires_grad_())  # type: ignore[no-untyped-call]
        # The compiler looks at each input's `.grad`, and torch warns if this one has none.
        handle.anchor.grad = torch.zeros_like(handle.anchor)
    weight.requires_grad = was_trained


class Hold:
    """A module's hold on its weight, which has an anchor for as long as it has a hold.

    The two refer to each other through autograd's nodes, where the garbage collector cannot see it.
    """

    def __init__(self, weight: Weight) -> None:
        self._handle = weight._handle
        self._handle.holds += 1
        if self._handle.anchor is None:
            renew(weight)

    def __del__(self) -> None:
        self._handle.holds -= 1
        if not self._handle.holds:
            self._handle.anchor = None


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Weight) -> torch.Tensor:
        ctx.weight = weight
        return torch.zeros((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Gradient | None:
        weight = ctx.weight
        contributions = _set_aside.pop(_key_of(weight), None)
        if contributions is None:
            return None
        return Gradient(weight._table, list(contributions), weight.device, weight.dtype)


def _key_of(weight: Weight) -> tuple[int, int]:
    return torch._C._current_graph_task_id(), weight._handle.number
