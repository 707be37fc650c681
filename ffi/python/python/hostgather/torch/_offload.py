"""Moving an existing model's embeddings to host tables."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .._errors import warn
from . import _base_optimizer, _views
from ._gradient import Contribution, Gradient
from ._lookup import Lookup
from ._modules import Embedding, EmbeddingBag
from ._over_table import OverTable, weight_over
from ._weight import Weight

Model = TypeVar("Model", bound=nn.Module)
_TORCHS = (nn.Embedding, nn.EmbeddingBag)
# By its name in the model, each place that holds one parameter: the module, and its name there.
_Holders = dict[str, tuple[nn.Module, str]]


def offload(model: Model, names: Iterable[str] | None = None) -> Model:
    """Moves a model's embeddings to host tables, in place, and returns the model.

    Each module stays the same object, with its options, hooks and a subclass's own `forward`.
    Embeddings that share a weight move together, and go on sharing it. Call it before the model
    goes to a GPU, and before making its optimiser.

    Args:
        model: Any module.
        names: The modules to move, as `named_modules` names them. By default every `nn.Embedding`
            and `nn.EmbeddingBag` moves, and a warning names those that cannot: one whose weight is
            tied to a dense layer must stay, since that layer reads all of its rows.

    Raises:
        ValueError: A named module cannot move, or none can. The model is then unchanged.
    """
    if isinstance(names, str):
        raise TypeError(f"names is a list of names, such as [{names!r}]")
    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = [name for name in modules if isinstance(modules[name], _TORCHS)]
    if names is not None:
        embeddings, wanted = wanted, list(names)
        if unknown := [name for name in wanted if name not in embeddings]:
            raise ValueError(f"{unknown[0]!r} is not one of the model's embeddings, {embeddings}")

    holders, ties = _holders_in(modules), _ties_by_memory(model)
    moving: dict[int, Any] = {}
    staying = []
    for name in wanted:
        key = id(modules[name]._parameters.get("weight"))
        if reason := _why_it_must_stay(holders.get(key)) or ties.get(key):
            staying.append(f"{name or 'the model'} cannot move to the host, since {reason}")
        else:
            moving[key] = modules[name].weight
    if staying and (names is not None or not moving):
        raise ValueError("; ".join(staying))

    # One at a time, so that each old weight's memory is free before the next is copied.
    for key in list(moving):
        dense = moving.pop(key)
        weight = _take_place_of(dense)
        for module, _ in holders[key].values():
            if not isinstance(module, OverTable):
                module.__class__ = _offloaded(type(module))  # type: ignore[arg-type]
            module.weight = weight
        if dense is not weight:
            _base_optimizer.replaced[key] = dense
    if staying:
        warn("; ".join(staying) + "; pass names= to choose the embeddings that move", UserWarning)
    return model


def _holders_in(modules: dict[str, nn.Module]) -> dict[int, _Holders]:
    """By the id of each parameter."""
    holders: dict[int, _Holders] = defaultdict(dict)
    for name, module in modules.items():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)][f"{name}.{attribute}".lstrip(".")] = module, attribute
    return holders


def _why_it_must_stay(holders: _Holders | None) -> str | None:
    if holders is None:
        return "its weight is computed, as by a parametrization or pruning"
    for name, (module, attribute) in holders.items():
        if attribute != "weight" or not isinstance(module, _TORCHS):
            return (
                f"its weight is tied to {name}, which reads all of its rows (to untie them, give "
                "that layer a clone, and in transformers set config.tie_word_embeddings = False)"
            )
        if module.max_norm is not None or module.scale_grad_by_freq:
            return "a table supports neither max_norm nor scale_grad_by_freq"
    return None


def _ties_by_memory(model: nn.Module) -> dict[int, str]:
    """By id, why each tensor that overlaps another must stay: a copy would part the two.

    Such ties are made through `.data`, or by a new `Parameter` over a view.
    """
    named = (*model.named_parameters(), *model.named_buffers())
    placed = sorted(((_extent_of(x), name, x) for name, x in named), key=lambda p: p[0].start)
    ties: dict[int, str] = {}
    earlier: list[tuple[range, str, torch.Tensor]] = []
    for extent, name, tensor in placed:
        earlier = [each for each in earlier if each[0].stop > extent.start]
        for _, other_name, other in earlier:
            if tensor.device == other.device and (tensor.requires_grad or other.requires_grad):
                for one, partner in ((tensor, other_name), (other, name)):
                    ties[id(one)] = (
                        f"its weight shares memory with {partner} (to untie them, give that a clone)"
                    )
        earlier.append((extent, name, tensor))
    return ties


def _extent_of(tensor: Any) -> range:
    """The addresses from a plain tensor's first byte to its last."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.numel() == 0:
        return range(0)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _take_place_of(dense: Any) -> Any:
    if isinstance(dense, Weight) or dense.is_meta:
        return dense
    table = None
    # The library's memory is on huge pages, and no fork copies it. Without room, torch's will do.
    if not (dense.is_cpu and dense.is_shared()):
        with contextlib.suppress(MemoryError):
            table = _views.copy_of(dense.detach(), dense.dtype)
    weight = weight_over(dense, table)
    vars(weight).update(vars(dense) | vars(weight))
    for hook in (dense._backward_hooks or {}).values():
        weight.register_hook(hook)
    for hook in (dense._post_accumulate_grad_hooks or {}).values():
        weight.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    if dense.grad is not None:
        rows = dense.grad.to_sparse(1).coalesce()
        pending = Contribution.of(Lookup(rows.indices()[0]), rows.values(), weight._table)
        weight.grad = Gradient(weight._table, [pending], weight.device, weight.dtype)
    return weight


@functools.cache
def _offloaded(kind: type) -> type:
    """`kind` with ours in the place of torch's module, so that `super().forward` reaches ours."""
    ours = Embedding if issubclass(kind, nn.Embedding) else EmbeddingBag
    if kind in _TORCHS:
        return ours

    def reduce(module: nn.Module, protocol: Any) -> Any:
        return _empty, (kind,), module.__getstate__()  # type: ignore[no-untyped-call]

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    return type(kind)(kind.__name__, (kind, ours), members)


def _empty(kind: type) -> Any:
    """An offloaded `kind`, for a pickle to fill. Stored pickles name this function."""
    return object.__new__(_offloaded(kind))
