"""The tensor that stands for a growing table in `parameters()`, and refuses to be written."""

from __future__ import annotations

from typing import Any

import torch

_DATA: Any = torch.Tensor.data
_DETACHING = {torch.Tensor.detach, torch.detach, _DATA.__get__}
_ASKED_IN_EVERY_STEP = {
    getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "requires_grad", "grad")
}
_KEEP_VALUES = "requires_grad_", "share_memory_", "detach_"


class NoRows(torch.Tensor):
    """Refuses writes: they would miss the table, so that model averaging would skip its rows."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func not in _ASKED_IN_EVERY_STEP and _writes_to_one(func, args, kwargs):
                raise RuntimeError(
                    "the parameter of a DynamicEmbedding or DynamicEmbeddingBag holds no rows, so "
                    "writing to it, as weight averaging and nn.init do, would not reach the table. "
                    "Leave that module out: copy it with copy.deepcopy, or with take_changes and "
                    "apply_changes, and choose its first values with init="
                )
            result = func(*args, **kwargs)
            return result.as_subclass(NoRows) if func in _DETACHING else result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _writes_to_one(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func == _DATA.__set__:
        # Another device or type is a move, which holds for the table's results.
        old, new = args
        return not isinstance(new, NoRows) and (old.device, old.dtype) == (new.device, new.dtype)
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if is_in_place or name == "__setitem__":
        # `nn.init` passes its tensor by name.
        written = args[0] if args else kwargs.get("tensor")
    else:
        written = kwargs.get("out")
    if isinstance(written, list | tuple):
        return any(isinstance(each, NoRows) for each in written)
    return isinstance(written, NoRows)
