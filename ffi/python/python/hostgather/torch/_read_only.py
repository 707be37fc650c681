"""Tensors that refuse writes, for where torch gives a view and a write could not reach the table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, final

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._frameworks.numpy import as_bits, from_bits
from .._frameworks.torch import TORCH
from .._tensor import UnifiedTensor
from . import _views
from ._lookup import dtype_of

_Take = Callable[[torch.Tensor], torch.Tensor]

_aten = torch.ops.aten
# These write to a tensor's memory without going through the dispatcher, or counting a version.
WRITE_MEMORY = (torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_)
# The compiler follows `_base` to its end, so a base must not be wrapped again.
GET_BASE: Any = torch.Tensor._base.__get__  # type: ignore[union-attr]


def whole(table: UnifiedTensor) -> torch.Tensor:
    """All of a table as a tensor on the host: its memory if it takes writes, or else a `ReadOnly`."""
    reason = _views.why_read_only(table)
    if reason is None:
        return _views.view_of(table)
    if table._source.has_views:
        tensor = ReadOnly.over(_unguarded(table), reason)
    else:
        dtype = dtype_of(table)
        load = functools.cache(lambda: _views.view_of(_views.copy_of(table, dtype)))
        tensor = ReadOnly(torch.empty(tuple(table.shape), dtype=dtype, device="meta"), load, reason)
    _views.table_under[tensor] = table
    return tensor


def _unguarded(table: UnifiedTensor) -> torch.Tensor:
    """The table's memory, marked as writable since torch takes no other. A write could crash."""
    memory = table._source.export()
    bits = as_bits(memory)
    described = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
    marked = np.asarray(SimpleNamespace(__array_interface__=described, owner=bits))
    with torch.inference_mode(False):
        return TORCH.adopt(from_bits(marked, memory.dtype))  # type: ignore[no-any-return]


@final
class ReadOnly(torch.Tensor):
    """Rows that are read in place, or loaded when they are first read. A write is refused."""

    _rows: Callable[[], torch.Tensor]
    _reason: str
    _only_watches = True

    @staticmethod
    def __new__(cls, like: torch.Tensor, rows: Callable[[], torch.Tensor], reason: str) -> ReadOnly:
        # Autograd gives a view its base's version counter, which inference tensors cannot take.
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=torch.device("cpu"),
            )
        tensor._rows, tensor._reason = rows, reason
        return tensor

    @classmethod
    def over(cls, memory: torch.Tensor, reason: str) -> ReadOnly:
        return cls(memory, lambda: memory, reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_other_subclass(types):
            return NotImplemented
        if func in WRITE_MEMORY:
            raise RuntimeError(next(each._reason for each in args if isinstance(each, cls)))
        if func in (torch.Tensor.numpy, torch.Tensor.tolist):
            return getattr(args[0], func.__name__)()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default):
            twin = cls(args[0], args[0]._rows, args[0]._reason)
            if (table := _views.table_of(args[0])) is not None:
                _views.table_under[twin] = table
            return twin
        guarded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        if written := [each for each in written_by(func, args, kwargs) if isinstance(each, cls)]:
            # torch.distributed.checkpoint loads in place, and usually the rows that are there.
            copies = func is _aten.copy_.default and isinstance(args[1], torch.Tensor)
            if copies and _views.has_values(args[0]._rows(), args[1]):
                return args[0]
            raise RuntimeError(written[0]._reason)
        args, kwargs = tree_map_only(cls, lambda each: each._rows(), (args, kwargs))

        def guard(result: torch.Tensor) -> torch.Tensor:
            base = next((each for each in guarded if is_alias(result, each._rows())), None)
            return result if base is None else cls.over(result, base._reason)

        return tree_map_only(torch.Tensor, guard, func(*args, **kwargs))

    def _in_memory(self) -> torch.Tensor:
        """The rows as a plain tensor, for the library to read."""
        return self._rows()

    # These reach a tensor's memory without going through the dispatcher.

    def data_ptr(self) -> int:
        return self._rows().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._rows().untyped_storage()

    def share_memory_(self) -> ReadOnly:
        return self

    def tolist(self) -> Any:
        return self._rows().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _locked(self._rows().numpy())

    def __dlpack__(self, **options: Any) -> Any:
        return _export_a_copy(self, options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._rows().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        # Nothing can change a whole table, which may not fit in memory.
        table = _views.table_of(self)
        return self.clone() if table is None or _views.is_writable(table) else self.detach()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        table = _views.table_of(self)
        return f"read-only {self._rows() if table is None else table!r}"


class _Original:
    """Keeps a copy equal to the view of a table that it stands in for."""

    def __init__(self, copy: torch.Tensor, table: UnifiedTensor, take: _Take) -> None:
        self._copy, self._table, self._take = copy.detach(), table, take
        self._version = table._source.write_version()

    def catch_up(self) -> None:
        if (version := self._table._source.write_version()) != self._version:
            self._copy.copy_(self._take(_views.view_of(self._table)))
            self._version = version


class Copied(torch.Tensor):
    """Rows that torch would have given as a view, but that had to be copied. A write is an error.

    Unlike `ReadOnly` it has memory of its own, on any device, and can be part of autograd's graph.
    """

    _reason: str
    _original: _Original | None = None
    _only_watches = True

    @classmethod
    def following(cls, table: Any, take: _Take, rows: torch.Tensor, reason: str) -> torch.Tensor:
        """`rows` are a copy of what `take` gives of the whole table. Later writes show in them."""
        copied = cls.of(rows, reason)
        can_change = isinstance(table, UnifiedTensor) and _views.is_writable(table)
        if isinstance(copied, Copied) and can_change:
            copied._original = _Original(copied._plain(), table, take)
        return copied

    @classmethod
    def of(cls, rows: torch.Tensor, reason: str, original: _Original | None = None) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return rows
        if rows.is_inference():
            # Only a normal tensor counts its writes.
            with torch.inference_mode(False):
                rows = rows.clone()
        copied = rows.as_subclass(cls)
        copied._reason, copied._original = reason, original
        return copied

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_other_subclass(types):
            return NotImplemented
        if func in WRITE_MEMORY and isinstance(args[0], Copied):
            raise RuntimeError(args[0]._reason)
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling() or func == GET_BASE:
                return func(*args, **kwargs)
            guarded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Copied)]
            for each in guarded:
                each._catch_up()
            versions = [each._version for each in guarded]
            result = func(*args, **kwargs)
            for each, version in zip(guarded, versions, strict=True):
                if each._version != version:
                    raise RuntimeError(each._reason)
            if isinstance(result, np.ndarray):
                return _locked(result)

            def guard(result: torch.Tensor) -> torch.Tensor:
                base = next((each for each in guarded if is_alias(result, each)), None)
                return result if base is None else cls.of(result, base._reason, base._original)

            return tree_map_only(torch.Tensor, guard, result)

    def __dlpack__(self, **options: Any) -> Any:
        return _export_a_copy(self, options)

    def _catch_up(self) -> None:
        if self._original is not None:
            self._original.catch_up()

    def _plain(self) -> torch.Tensor:
        self._catch_up()
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)


def has_other_subclass(types: Any) -> bool:
    """Whether an argument of another subclass, such as a weight, should handle a call.

    The classes that only watch calls defer to it. They do not defer to each other, since torch
    refuses a call that all decline.
    """
    return not all(kind is torch.Tensor or hasattr(kind, "_only_watches") for kind in types)


def _export_a_copy(tensor: ReadOnly | Copied, options: dict[str, Any]) -> Any:
    """Whoever takes memory by DLPack may write to it."""
    if not options.get("copy"):
        raise BufferError(tensor._reason)
    return tensor.clone().__dlpack__(**options)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    # Collectives write without saying so.
    is_collective = func.namespace == "c10d"
    written = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(func._schema.arguments)
        if is_collective or (argument.alias_info and argument.alias_info.is_write)
    ]
    return tree_leaves(written)


def is_alias(result: torch.Tensor, base: torch.Tensor) -> bool:
    is_plain = type(result) is torch.Tensor and result.layout == torch.strided
    return is_plain and torch._C._is_alias_of(result, base)  # type: ignore[attr-defined]


def _locked(array: Any) -> Any:
    array.flags.writeable = False
    return array
