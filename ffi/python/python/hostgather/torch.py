"""A table where only a `torch.Tensor` will do."""

from __future__ import annotations

import copy
from typing import Any, final

import torch

from ._tensor import UnifiedTensor
from ._torch_rows import rows_of, to_torch, torch_device

__all__ = ["as_tensor"]

_aten = torch.ops.aten


def as_tensor(table: UnifiedTensor, *, device: Any = None) -> torch.Tensor:
    """A tensor that stands for `table` in PyG's `Data(x=...)` and DGL's `g.ndata`.

    It holds no rows. `[]`, `index_select` and `embedding` gather from the table and give plain
    tensors; an operation that would read all of it is an error.

    Args:
        table: The table, which the tensor keeps alive.
        device: The device that the tensor claims to be on, and so where its rows go. The default is
            the host. `.to(device)` changes it, and copies nothing.
    """
    if not isinstance(table, UnifiedTensor):
        raise TypeError(f"as_tensor takes a UnifiedTensor, not {type(table).__name__}")
    return _TableTensor(table, torch_device(device) or torch.device("cpu"))


@final
class _TableTensor(torch.Tensor):
    """What `as_tensor` returns."""

    _table: UnifiedTensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, table: UnifiedTensor, device: torch.device) -> _TableTensor:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, tuple(table.shape), dtype=getattr(torch, table._source.dtype), device=device
        )
        tensor._table = table
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        this, options = args[0], kwargs or {}
        if isinstance(this, cls):
            if func.overloadpacket is _aten.index_select and args[1] in (0, -this.dim()):
                ids = args[2] if args[2].dim() else args[2][None]
                return rows_of(this._table, ids, this.device, options.get("out"))
            if func is _aten.embedding.default:
                return rows_of(this._table, args[1], this.device)
            if func in (_aten.detach.default, _aten.alias.default):
                return cls(this._table, this.device)
            if func is _aten._to_copy.default and options.get("dtype") in (None, this.dtype):
                return cls(this._table, torch_device(options.get("device")) or this.device)
            if func is _aten.is_pinned.default:
                return False
            if func.overloadpacket in (
                _aten.new_empty,
                _aten.new_zeros,
                _aten.new_ones,
                _aten.new_full,
            ):
                return func(
                    torch.empty(0, dtype=this.dtype, device=this.device), *args[1:], **options
                )
        # An operator would turn a TypeError into "unsupported operand".
        raise RuntimeError(
            f"{func.overloadpacket.__name__} would work on the whole of a hostgather table; "
            "take the rows that it needs first, as in x[ids]"
        )

    def __getitem__(self, key: Any) -> torch.Tensor:
        if isinstance(key, torch.Tensor) and key.dtype in (torch.int64, torch.int32):
            return rows_of(self._table, key, self.device)
        return to_torch(self._table[key]).to(self.device)

    def __setitem__(self, key: Any, rows: Any) -> None:
        self._table[key] = rows

    # In a worker, PyG makes its shared output through these two.
    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.empty(0).untyped_storage()

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self._table, self.device)

    def __deepcopy__(self, memo: Any) -> _TableTensor:
        return type(self)(copy.deepcopy(self._table, memo), self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"as_tensor({self._table!r}, device='{self.device}')"
