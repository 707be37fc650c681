"""A collection's lookup and its gradient as custom ops, for `torch.compile`. Imported while it traces."""

import itertools
from typing import Any

import torch

from .._compile import custom_op
from . import _anchor, _compiled  # noqa: F401 (importing it gives the weights their anchors)
from ._joint import Batch, JointGradient, JointTables, collections

_calls = itertools.count()
# A graph can hold a number, but not a list of names.
_key_orders: list[tuple[str, ...]] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of(keys: tuple[str, ...]) -> int:
    if keys not in _key_orders:
        _key_orders.append(keys)
    return _key_orders.index(keys)


def look_up(
    collection: int,
    keys: tuple[str, ...],
    anchors: list[torch.Tensor],
    shape: list[int],
    batch: Batch,
) -> torch.Tensor:
    """`anchors` are those of the weights that are trained, and `shape` is the result's."""
    return _look_up(anchors, shape, collection, _number_of(keys), *batch)  # type: ignore[no-any-return]


def _tables(collection: int, key_order: int) -> tuple[JointTables, list[Any]]:
    module = collections[collection]
    weights = module._weights()
    return module._joint_tables(weights, _key_orders[key_order]), weights


@custom_op("look_up_collection")
def _look_up(
    anchors: list[torch.Tensor],
    shape: list[int],
    collection: int,
    key_order: int,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    ids_per_key: list[int] | None,
) -> torch.Tensor:
    return _tables(collection, key_order)[0].read(Batch(ids, offsets, weights, ids_per_key))


@_look_up.register_fake
def _(anchors: Any, shape: list[int], collection: int, key_order: int, ids: Any, *rest: Any) -> Any:
    return ids.new_empty(shape, dtype=torch.float32)


@custom_op("add_collection_gradient")
def _add_gradient(
    result_gradient: torch.Tensor,
    call: int,
    collection: int,
    key_order: int,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    ids_per_key: list[int] | None,
) -> torch.Tensor:
    """As `_compiled._add_gradient`, for every table."""
    joint, parameters = _tables(collection, key_order)
    whole = JointGradient(joint, Batch(ids, offsets, weights, ids_per_key), result_gradient)
    for parameter, share in zip(parameters, whole.shares(), strict=True):
        _anchor.set_aside(parameter, share)
    return torch.zeros((), dtype=torch.float32, device="cpu")


@_add_gradient.register_fake
def _(*arguments: Any) -> torch.Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu")


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.anchors, ctx.numbers, ctx.ids_per_key = len(inputs[0]), inputs[2:4], inputs[7]
    ctx.save_for_backward(*inputs[4:7])


def _backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
    batch = *ctx.saved_tensors, ctx.ids_per_key
    for_anchor = _add_gradient(result_gradient, next(_calls), *ctx.numbers, *batch)
    return [for_anchor] * ctx.anchors, *[None] * 7


_look_up.register_autograd(_backward, setup_context=_save)
