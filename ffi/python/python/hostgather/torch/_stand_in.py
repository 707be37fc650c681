"""A table where only a `torch.Tensor` will do."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NoReturn, final

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from .._tensor import UnifiedTensor
from .._torch_rows import rows_of, to_torch, torch_device
from . import _keys, _lookup, _read_only, _views
from ._lookup import Lookup, needs_gradient
from ._read_only import Copied, ReadOnly

if TYPE_CHECKING:
    from typing_extensions import Self

_aten = torch.ops.aten
_MAKE_NEW = (_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full)
_RESHAPE = (
    _aten.view.default,
    _aten.unsqueeze.default,
    _aten.squeeze.default,
    _aten.squeeze.dim,
    _aten.squeeze.dims,
)
IS_A_COPY = (
    "these rows were copied from a hostgather table to another device or type, so a write would not "
    "reach the table; assign to it, as in x[key] = rows, or clone() the rows to change a copy"
)
_TAKES_NO_WRITES = (
    "a hostgather table that was given another type or shape takes no writes; write to the "
    "tensor that as_tensor gave, or clone() the rows to change a copy"
)


def as_tensor(table: UnifiedTensor, *, device: Any = None) -> torch.Tensor:
    """A tensor that stands for `table` in PyG's `Data(x=...)` and DGL's `g.ndata`.

    It holds no rows. `[]`, `index_select`, `embedding` and `embedding_bag` gather from the table.
    Another type or row shape, as from `float()` or `squeeze()`, is given to rows as they are read.
    An operation that would read the whole table is an error.

    Args:
        table: The table, which the tensor keeps alive.
        device: The device that the tensor claims to be on, and so where its rows go. The default is
            the host. `.to(device)` changes it, and copies nothing.
    """
    if not isinstance(table, UnifiedTensor):
        raise TypeError(f"as_tensor takes a UnifiedTensor, not {type(table).__name__}")
    return StandIn(table, torch_device(device) or torch.device("cpu"))


class StandIn(torch.Tensor):
    """What `as_tensor` returns."""

    # The name that pickles store.
    __module__, __qualname__ = "hostgather.torch", "_TableTensor"

    _table: Any

    @staticmethod
    def __new__(cls, table: Any, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, tuple(table.shape), dtype=dtype or _lookup.dtype_of(table), device=device
        )
        tensor._table = table
        return tensor

    def _on(self, device: torch.device) -> Self:
        # An alias shares its version counter, which a tensor made in inference mode lacks.
        with torch.inference_mode(self.is_inference()):
            return type(self)(self._table, device, self.dtype)

    def _changed(
        self, shape: torch.Size, casts: tuple[torch.dtype, ...], device: torch.device
    ) -> Converted:
        with torch.inference_mode(self.is_inference()):
            return Converted(self._table, shape, casts, device)

    def _rows(self, ids: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return rows_of(self._table, ids, self.device, out)

    def _in_memory(self) -> torch.Tensor:
        """All rows as a plain tensor, for the library to read."""
        if (table := _views.table_of(self)) is None:
            return self[:].detach().clone()
        rows = _read_only.whole(table)
        return (rows._in_memory() if isinstance(rows, ReadOnly) else rows).to(
            self.device, self.dtype
        )

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        """`_rows`, where a negative id is an error."""
        return _lookup.read(self._table, Lookup(ids), self.device, self.dtype)

    def _pool(self, lookup: Lookup) -> torch.Tensor:
        if needs_gradient(self) or needs_gradient(lookup.weights):
            return _lookup.pool(F.embedding(lookup.ids, self), lookup)
        return _lookup.read(self._table, lookup, self.device, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.embedding_bag and isinstance(this := args[1], cls):
                if this.dim() != 2:
                    raise ValueError(f"weight has to be 2D, not {this.dim()}D")
                return this._pool(_lookup.of_embedding_bag(len(this), args[0], **kwargs))
            if func in _read_only.WRITE_MEMORY or func is torch.Tensor.__dlpack__:
                cls._refuse(func.__name__)
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        this, options = args[0], kwargs or {}
        if isinstance(this, cls):
            if (result := this._answer(func, args[1:], options)) is not None:
                return result
        elif func is _aten.copy_.default and args[1]._streams_into(this):
            return this
        cls._refuse(func.overloadpacket.__name__)

    def _answer(self, func: Any, args: Any, options: dict[str, Any]) -> Any:
        """The result of an operation that does not need the whole table, or None."""
        if func.overloadpacket is _aten.index_select and args[0] in (0, -self.dim()):
            return self._rows(args[1] if args[1].dim() else args[1][None], options.get("out"))
        if func is _aten.embedding.default:
            return self._embed(args[0])
        if func is _aten._to_copy.default:
            device = torch_device(options.get("device")) or self.device
            if (dtype := options.get("dtype") or self.dtype) != self.dtype:
                return self._changed(self.shape, (dtype,), device)
            # With neither changed, it is `to(copy=True)`.
            return None if device == self.device else self._on(device)
        if func in _RESHAPE:
            shape = func(torch.empty(self.shape, device="meta"), *args).shape
            if shape != self.shape and shape[:1] == self.shape[:1]:
                return self._changed(shape, (), self.device)
            return self._on(self.device) if shape == self.shape else None
        return self._answer_without_rows(func, args, options)

    def _answer_without_rows(self, func: Any, args: Any, options: dict[str, Any]) -> Any:
        if func in (_aten.detach.default, _aten.alias.default):
            return self._on(self.device)
        if func is _aten.is_pinned.default:
            return False
        if func.overloadpacket in _MAKE_NEW:
            return func(torch.empty(0, dtype=self.dtype, device=self.device), *args, **options)
        return None

    def _streams_into(self, target: torch.Tensor) -> bool:
        """`target.copy_(self)`, by which torch's modules take a table that `load` gave."""
        if type(self) is not StandIn or target.shape != self.shape:
            return False
        for place, piece in _views.pieces(self):
            target.detach()[place] = piece
        return True

    @classmethod
    def _refuse(cls, operation: str) -> NoReturn:
        # An operator would turn a TypeError into "unsupported operand".
        raise RuntimeError(
            f"{operation} would work on the whole of a hostgather table; "
            "take the rows that it needs first, as in x[ids]"
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, rows: torch.Tensor) -> None:
        self._refuse("assigning to .data")

    def __getitem__(self, key: Any) -> torch.Tensor:
        if needs_gradient(self):
            raise RuntimeError("to train a hostgather table, use hostgather.torch.Embedding")
        return self._rows(key) if _keys.is_ids(key) else self._take(key)

    def _take(self, key: Any) -> torch.Tensor:
        table, device = self._table, self.device
        first, *rest = _keys.parts_of(key) or (...,)
        if _keys.gives_a_view(key):
            reason = _views.why_read_only(table)
            if reason is None and device.type == "cpu":
                return _views.view_of(table)[key]
            if table._source.has_views:
                rows = _read_only.whole(table)[key].to(device, copy=True)
            else:
                key = tree_map_only(torch.Tensor, int, key)
                rows = to_torch(table[key]).to(device)
            return Copied.following(table, _keys.taker(key), rows, reason or IS_A_COPY)
        if _keys.is_ids(first) and _keys.gives_a_view(tuple(rest)):
            # The table reads only the columns that are wanted.
            return to_torch(table[key]).to(device)
        if picked := _keys.split(key, len(self), device):
            return self._rows(picked[0])[picked[1]]
        return _read_only.whole(table)[tree_map_only(torch.Tensor, torch.Tensor.cpu, key)].to(
            device
        )

    def __setitem__(self, key: Any, rows: Any) -> None:
        table = self._table
        if isinstance(rows, torch.Tensor) and needs_gradient(rows):
            self._refuse("assigning rows that need a gradient")
        if _keys.is_ids(key) or not _views.is_writable(table):
            table[key] = rows
        else:
            _views.assign(table, key, rows)

    # In a worker, PyG makes its shared output through these two.
    def untyped_storage(self) -> torch.UntypedStorage:
        table = _views.table_of(self)
        if table is None or _views.why_read_only(table):
            return torch.empty(0, device="cpu").untyped_storage()
        return _views.view_of(table).untyped_storage()

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self._table, self.device)

    def __deepcopy__(self, memo: Any) -> StandIn:
        return type(self)(copy.deepcopy(self._table, memo), self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"as_tensor({self._table!r}, device='{self.device}')"


@final
class Converted(StandIn):
    """A table whose rows get another type or shape as they are read. It takes no writes.

    It has `_stored` and no `_table`, so that nobody takes the stored rows for its own. Stored pickles
    name this class and its arguments.
    """

    _stored: UnifiedTensor
    _casts: tuple[torch.dtype, ...]
    _writes_seen: int

    @staticmethod
    def __new__(
        cls,
        stored: UnifiedTensor,
        shape: torch.Size,
        casts: tuple[torch.dtype, ...],
        device: torch.device,
    ) -> Converted:
        dtype = casts[-1] if casts else _lookup.dtype_of(stored)
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._stored, tensor._casts = stored, casts
        tensor._writes_seen = stored._source.write_version() if casts else 0
        return tensor

    def _on(self, device: torch.device) -> Converted:
        return self._changed(self.shape, (), device)

    def _changed(
        self, shape: torch.Size, casts: tuple[torch.dtype, ...], device: torch.device
    ) -> Converted:
        self._check_unchanged()
        with torch.inference_mode(self.is_inference()):
            return Converted(self._stored, shape, self._casts + casts, device)

    def _check_unchanged(self) -> None:
        """torch's conversion is a copy, which would still have the rows from before a write."""
        if self._casts and self._writes_seen != self._stored._source.write_version():
            raise RuntimeError(
                f"this hostgather table was written after it was converted to {self.dtype}, and "
                "the conversion kept no copy of the old rows; convert it again"
            )

    def _finish(self, rows: torch.Tensor, ids_shape: torch.Size) -> torch.Tensor:
        """Gives this tensor's type and row shape to stored rows."""
        self._check_unchanged()
        for dtype in self._casts:
            rows = rows.to(dtype)
        return rows.reshape(ids_shape + self.shape[1:])

    def _rows(self, ids: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        rows = self._finish(rows_of(self._stored, ids, self.device), ids.shape)
        return rows if out is None else out.resize_(rows.shape).copy_(rows)

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        rows = _lookup.read(self._stored, Lookup(ids), self.device, _lookup.dtype_of(self._stored))
        return self._finish(rows, ids.shape)

    def _pool(self, lookup: Lookup) -> torch.Tensor:
        return _lookup.pool(F.embedding(lookup.ids, self), lookup)

    def _take(self, key: Any) -> torch.Tensor:
        if (picked := _keys.split(key, len(self), self.device)) is None:
            self._refuse("a key that does not start with rows")
        rows = self._rows(picked[0])[picked[1]]
        if not _keys.gives_a_view(key):
            return rows
        # With another type it is a copy in torch too, which later writes do not reach.
        table, take, shape = None if self._casts else self._stored, _keys.taker(key), self.shape
        return Copied.following(table, lambda all: take(all.reshape(shape)), rows, _TAKES_NO_WRITES)

    def __setitem__(self, key: Any, rows: Any) -> None:
        raise RuntimeError(_TAKES_NO_WRITES)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._check_unchanged()
        return Converted, (self._stored, self.shape, self._casts, self.device)

    def __deepcopy__(self, memo: Any) -> Converted:
        self._check_unchanged()
        return Converted(copy.deepcopy(self._stored, memo), self.shape, self._casts, self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        table = f"as_tensor({self._stored!r}, device='{self.device}')"
        return f"{table} as {self.dtype} of shape {tuple(self.shape)}"
