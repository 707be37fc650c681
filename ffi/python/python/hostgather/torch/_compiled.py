"""An embedding's lookup and its gradient as custom ops, for `torch.compile`. Imported while it traces."""

import itertools
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder

from .._compile import custom_op, eagerly
from . import _anchor, _lookup
from ._gradient import Contribution
from ._lookup import Lookup
from ._weight import Weight, by_number, pools_in_torch

_calls = itertools.count()
_anchor.start(list(by_number.values()))


def _let_modules_share_a_weight() -> None:
    """The compiler marks each module's parameters as graph inputs, and crashes on a weight that it
    has met in another module, since that is no input. So it is told to pass over weights."""
    mark = getattr(VariableBuilder, "mark_static_input", None)

    def mark_unless_weight(builder: Any, value: Any, *arguments: Any, **options: Any) -> None:
        if mark is not None and type(value) is not Weight:
            mark(builder, value, *arguments, **options)

    VariableBuilder.mark_static_input = mark_unless_weight  # type: ignore[method-assign, assignment]


_let_modules_share_a_weight()


def look_up(weight: Weight, is_trained: bool, lookup: Lookup) -> torch.Tensor:
    """`Weight.look_up` as nodes of the graph."""
    handle = weight._handle
    if is_trained and handle.anchor is None:
        return eagerly(Weight.look_up, weight, lookup)  # type: ignore[no-any-return]
    if pools_in_torch(lookup, is_trained):
        return _lookup.pool(look_up(weight, is_trained, lookup.unpooled()), lookup)
    anchor = handle.anchor if is_trained else None
    result: torch.Tensor = _look_up(anchor, handle.number, handle.width, handle.dtype, *lookup)
    return result


@custom_op("look_up")
def _look_up(
    anchor: torch.Tensor | None,
    weight: int,
    width: int,
    dtype: torch.dtype,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: str | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> torch.Tensor:
    lookup = Lookup(ids, offsets, weights, mode, include_last_offset, padding_idx)
    return _lookup.read(by_number[weight]._table, lookup, ids.device, dtype)


@_look_up.register_fake
def _(anchor: Any, weight: int, width: int, dtype: torch.dtype, *fields: Any) -> torch.Tensor:
    ids, offsets, _, mode, include_last_offset, _ = fields
    if offsets is not None:
        shape = (offsets.shape[0] - int(include_last_offset),)
    else:
        shape = ids.shape if mode is None else ids.shape[:-1]
    return ids.new_empty((*shape, width), dtype=dtype)  # type: ignore[no-any-return]


@custom_op("add_gradient")
def _add_gradient(
    result_gradient: torch.Tensor,
    weight: int,
    call: int,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: str | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> torch.Tensor:
    """Sets the rows' gradient aside, and returns the anchor's, so that the op is not pruned.

    `call` differs from node to node, since the compiler would merge two equal nodes into one.
    """
    lookup = Lookup(ids, offsets, weights, mode, include_last_offset, padding_idx)
    parameter = by_number[weight]
    _anchor.set_aside(parameter, Contribution.of(lookup, result_gradient, parameter._table))
    return torch.zeros((), dtype=torch.float32, device="cpu")


@_add_gradient.register_fake
def _(*arguments: Any) -> torch.Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu")


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.weight, ctx.options = inputs[1], inputs[7:]
    ctx.save_for_backward(*inputs[4:7])


def _backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
    fields = *ctx.saved_tensors, *ctx.options
    return _add_gradient(result_gradient, ctx.weight, next(_calls), *fields), *[None] * 9


_look_up.register_autograd(_backward, setup_context=_save)
