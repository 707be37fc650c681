"""The modules' usual call, in as few steps as can be: plain tensors, outside any tracing.

For a few ids, each Python function on the way costs about a tenth of torch's whole lookup.
`Weight.look_up` takes every other call, and gives the same results.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing
from torch.compiler import is_dynamo_compiling

from .._tensor import UnifiedTensor
from ._lookup import padding_row
from ._weight import Weight, _LookUp


def look_up(module: Any, ids: Any, offsets: Any = None, mode: str | None = None) -> Tensor | None:
    """The module's result, or None if the call is not a plain one."""
    if is_dynamo_compiling() or type(ids) is not Tensor or ids.dtype not in _ID_TYPES:
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not Weight or type(table := weight._table) is not UnifiedTensor:
        return None
    if module.max_norm is not None or module.scale_grad_by_freq or ids.is_nested:
        return None
    if _is_tracing() or _are_functorch_transforms_active():
        return None
    if (padding_idx := module.padding_idx) is not None:
        padding_idx = padding_row(padding_idx, weight._handle.rows)
    ends_last_bag = offsets is not None and module.include_last_offset
    pooling = offsets, mode, None, ends_last_bag, padding_idx
    options = None, weight._handle.dtype, "strict", None, None, None, False
    # Unlike `weight.requires_grad`, this does not go through `__torch_function__`.
    if is_grad_enabled() and _any_requires_grad(weight):
        return None if mode == "max" else _record(weight, (ids, pooling, options))
    if mode is None:
        return table._source.gather(ids, None, options)  # type: ignore[no-any-return]
    return table._source.gather_pooled(ids, pooling, None, options)  # type: ignore[no-any-return]


def are_plain_bags(ids: Any, offsets: Any) -> bool:
    """Whether they have the axes that `embedding_bag` wants."""
    if type(ids) is not Tensor or offsets is None:
        return type(ids) is Tensor and ids.ndim == 2
    return type(offsets) is Tensor and offsets.dtype in _ID_TYPES and ids.ndim == offsets.ndim == 1


class _PlainLookUp(_LookUp):
    @staticmethod
    def forward(ctx: Any, weight: Weight, call: Any) -> Any:
        """The arguments come in one tuple, since autograd spends time on each that it is given."""
        ids, pooling, options = call
        offsets, mode, _, ends_last_bag, padding_idx = pooling
        ctx.save_for_backward(ids, offsets, None)
        ctx.weight, ctx.options = weight, (mode, ends_last_bag, padding_idx)
        if mode is None:
            return weight._table._source.gather(ids, None, options)
        return weight._table._source.gather_pooled(ids, pooling, None, options)


_ID_TYPES = torch.int64, torch.int32
# `Function.apply` without its Python wrapper, which is there for functorch.
_record: Any = super(torch.autograd.Function, _PlainLookUp).apply
