"""Views of a table that belongs to a model which has moved to a GPU or to another type.

Such a view is on the host and has the table's type, so `cpu()` or `float()` would give the view
itself. On torch's own weight they give a copy, which programs keep as their best model or to compare
with later. So they copy here too.
"""

from __future__ import annotations

import traceback
import weakref
from typing import Any, final

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._tensor import UnifiedTensor
from . import _views
from ._read_only import GET_BASE, is_alias

_CONVERSIONS = {
    *(Tensor.to, Tensor.cpu, Tensor.type, Tensor.type_as, Tensor.numpy),
    *(Tensor.double, Tensor.float, Tensor.half, Tensor.bfloat16),
}

# The tables whose weight was last moved to a GPU.
_on_a_gpu: weakref.WeakSet[UnifiedTensor] = weakref.WeakSet()
# For each table of an optimiser's state, the table that it trains.
_trained_by: weakref.WeakKeyDictionary[UnifiedTensor, weakref.ref[UnifiedTensor]]
_trained_by = weakref.WeakKeyDictionary()


def note_device(table: UnifiedTensor, device: torch.device) -> None:
    """Records where the table's weight says that it is."""
    (_on_a_gpu.discard if device.type == "cpu" else _on_a_gpu.add)(table)


def note_state(state: UnifiedTensor, of: UnifiedTensor) -> None:
    """Records that `state` counts as being wherever the weight over `of` is."""
    _trained_by[state] = weakref.ref(of)


def is_on_a_gpu(table: UnifiedTensor | None) -> bool:
    """Whether torch's own weight, or its optimiser's state, would be on a GPU."""
    if table is not None and (trained := _trained_by.get(table)) is not None:
        table = trained()
    return table in _on_a_gpu


def copies_to_host(table: UnifiedTensor | None, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `to` with these arguments would bring torch's own tensor back from a GPU."""
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    if device is None or device.type != "cpu" or not is_on_a_gpu(table):
        return False
    # After a fit, Lightning replaces all state by `to("cpu")` of it, only to free the GPU. A copy
    # would double the memory of a table's state, which may not even fit once.
    stack = traceback.walk_stack(None)
    return all(frame.f_code.co_name != "_optimizer_to_device" for frame, _ in stack)


def as_moved(view: Tensor, is_on_gpu: bool, dtype: torch.dtype) -> Tensor:
    """`view`, for a weight that says it is there and of that type."""
    if type(view) is not Tensor or not (is_on_gpu or dtype != view.dtype):
        return view
    return HostView.over(view, torch.empty(0, dtype=dtype, device="meta" if is_on_gpu else "cpu"))


@final
class HostView(Tensor):
    """A plain view, but a conversion that would copy torch's own weight copies it too."""

    _like: Tensor
    """An empty tensor of the weight's type, on the meta device if the weight is on a GPU."""
    _only_watches = True

    @classmethod
    def over(cls, view: Tensor, like: Tensor) -> HostView:
        moved = view.as_subclass(cls)
        moved._like = like
        if (table := _views.table_of(view)) is not None:
            _views.table_under[moved] = table
        return moved

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Any other subclass has a check to make, and this one has none.
        if not all(kind in (Tensor, cls) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if torch.compiler.is_compiling() or func == GET_BASE:
                return result
            views = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            if func is Tensor.detach and (table := _views.table_of(args[0])) is not None:
                _views.table_under[result] = table
            return finish(func, args, kwargs, result, [(view, view._like) for view in views])

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        """torch.distributed.checkpoint gets a plain view, so that its `cpu()` copies nothing."""
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)


def finish(
    func: Any, args: Any, kwargs: dict[str, Any], result: Any, views: list[tuple[Tensor, Tensor]]
) -> Any:
    """The result of a call on `views`, each given with what `HostView._like` is for it.

    It becomes a copy where torch's would be one, and any view in it becomes a `HostView`.
    """
    if func in _CONVERSIONS and views and views[0][0] is args[0]:
        is_array = isinstance(result, np.ndarray)
        if (is_array or result is args[0]) and _would_copy(func, views[0][1], args[1:], kwargs):
            return result.copy() if is_array else result.clone()

    def follow(part: Tensor) -> Tensor:
        like = next((like for view, like in views if is_alias(part, view)), None)
        return part if like is None else HostView.over(part, like)

    return tree_map_only(Tensor, follow, result)


def _would_copy(func: Any, like: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is Tensor.numpy:
        return like.is_meta and bool(kwargs.get("force"))
    try:
        return func(like, *args, **kwargs) is not like
    except NotImplementedError:
        # The call wants it on the host, and a meta tensor has no values to bring there.
        return True
