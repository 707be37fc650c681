"""The parameter that stands for an embedding's table."""

from __future__ import annotations

import copy
import itertools
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, final

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_leaves, tree_map_only

from .._tensor import UnifiedTensor
from .._tracing import outside_graph
from ..distributed import ShardedTensor
from . import _anchor, _deferred, _host_view, _keys, _lookup, _views
from ._gradient import Contribution, Gradient, Pending, run_hook
from ._host_view import HostView
from ._lookup import Lookup, Table, dtype_of, local_part, needs_gradient
from ._read_only import WRITE_MEMORY, Copied, ReadOnly
from ._sharded_view import ShardedView
from ._stand_in import IS_A_COPY, StandIn
from ._whole_table import WholeTableError, needs_a_dense_gradient, run_on_views, table_for, whole

_aten = torch.ops.aten
_GRAD: Any = torch.Tensor.grad
_DATA: Any = torch.Tensor.data
_SELECT = (torch.index_select, torch.Tensor.index_select)
# These reach a tensor's memory without going through the dispatcher.
_NEED_MEMORY = (
    torch.Tensor.numpy,
    torch.Tensor.tolist,
    torch.Tensor.__array__,
    *WRITE_MEMORY,
)
# A pickle keeps any other attribute, as that of torch's parameter does.
_OWN_ATTRIBUTES = ("_table", "_handle", "_is_param", "_is_under_ddp")

by_number: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass
class Handle:
    """What compiled code knows of a weight, which cannot itself enter a graph."""

    number: int
    rows: int
    width: int
    dtype: torch.dtype
    is_sharded: bool
    anchor: torch.Tensor | None = None
    """Takes the weight's place as an input. `_anchor.py` says how."""
    holds: int = 0
    deferred: list[Pending] = field(default_factory=list)
    """Gradients that belong in `.grad`, and are put there when somebody looks."""


@final
class Weight(StandIn):
    """An embedding's `.weight`. Its device and type are those that the model was moved to.

    Lookups in it have gradients. Other operations that need none, such as initialisers, work in place
    on the table's memory. `.data` and `detach()` give another `Weight` over the same table.
    """

    _handle: Handle
    _is_under_ddp = False

    # By identity, like torch's, but with no Python call: a step looks each weight up by it.
    __hash__ = object.__hash__

    @staticmethod
    def __new__(
        cls, table: Table, device: torch.device, dtype: torch.dtype | None = None
    ) -> Weight:
        dtype = dtype or dtype_of(table)
        weight = StandIn.__new__(cls, table, device, dtype)
        is_sharded = isinstance(table, ShardedTensor)
        weight._handle = Handle(next(_numbers), table.shape[0], table.shape[1], dtype, is_sharded)
        by_number[weight._handle.number] = weight
        return weight

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """Maps the table for `device`. It stays the same parameter, which optimisers may hold."""
        self.rebind(self._table, device, dtype)

    def rebind(
        self, table: Table, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """Makes this same parameter stand for `table`. Its aliases keep the old one."""
        device, dtype = device or self.device, dtype or self.dtype
        if device.type != "cpu":
            # A gather maps this very table. `to` would make another, without its caches.
            local_part(table).gather([0], device=str(device), bounds="zero")
        _host_view.note_device(local_part(table), device)
        if table is self._table and (device, dtype) == (self.device, self.dtype):
            return
        if table is not self._table:
            _views.keep_private(local_part(table))
        gradient, handle, twin = self.grad, self._handle, Weight(table, device, dtype)
        self.grad = handle.anchor = None
        _DATA.__set__(self, twin)
        self._table, handle.dtype = table, dtype
        (handle.rows, handle.width), handle.is_sharded = table.shape, twin._handle.is_sharded
        if gradient is not None and gradient.shape == self.shape:
            self.grad = (
                Gradient(table, gradient._contributions, device, dtype)
                if isinstance(gradient, Gradient)
                else gradient.to(device, dtype)
            )
        _anchor.renew(self)

    def look_up(self, lookup: Lookup) -> torch.Tensor:
        """The rows or bags, on the ids' device."""
        is_trained = needs_gradient(self)
        if torch.compiler.is_compiling():
            from . import _compiled

            return _compiled.look_up(self, is_trained, lookup)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError("torch.jit cannot trace a hostgather table; use torch.compile")
        if pools_in_torch(lookup, is_trained):
            return _lookup.pool(self.look_up(lookup.unpooled()), lookup)
        if is_trained:
            return _LookUp.apply(self, *lookup)  # type: ignore[no-untyped-call, no-any-return]
        return _lookup.read(self._table, lookup, lookup.ids.device, self._handle.dtype)

    _pool = look_up

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler can trace a module's lookup, but none of this.
        return outside_graph(cls._call, func, types, args, kwargs or {})

    @classmethod
    def _call(cls, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _NEED_MEMORY:
            return run_on_views(func, args, kwargs, func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.embedding and isinstance(this := args[1], cls):
                return this.look_up(_lookup.of_embedding(len(this), args[0], **kwargs))
            if func is torch.embedding and isinstance(this := args[0], cls):
                padding = args[2] if len(args) > 2 else kwargs.get("padding_idx", -1)
                return this.look_up(Lookup(args[1], padding_idx=None if padding < 0 else padding))
            selects = func in _SELECT and len(args) == 3 and args[1] in (0, -2) and not kwargs
            if selects and isinstance(this := args[0], cls):
                return this.look_up(Lookup(args[2].reshape(-1)))
            # An optimiser's dense state. torch.distributed.checkpoint makes a gradient this way.
            if func is torch.zeros_like and args and args[0].requires_grad and not kwargs:
                return Gradient(args[0]._table, [], args[0].device, args[0].dtype)
            is_state = func in (torch.zeros_like, torch.full_like) and args
            if is_state and getattr(args[0], "_is_param", False):
                cls._refuse(func.__name__)
            if func is F.linear and any(map(_is_trained, tree_leaves((args, kwargs)))):
                cls._refuse("linear")
            try:
                return super().__torch_function__(func, types, args, kwargs)
            except WholeTableError as error:
                operation = str(error).partition(" ")[0]
        return run_on_views(func, args, kwargs, operation)

    def _answer(self, func: Any, args: Any, options: dict[str, Any]) -> Any:
        if func is _aten.view.default and tuple(args[0]) == self.shape:
            return self._on(self.device)
        if func is _aten._to_copy.default:
            if needs_gradient(self):
                raise RuntimeError(needs_a_dense_gradient("to"))
            rows = whole(self._table)
            return func(rows, **{"dtype": self.dtype, "device": self.device} | options)
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"{func.overloadpacket.__name__} cannot change the shape or the memory of a "
                "hostgather table; assign other rows to the weight's .data"
            )
        return self._answer_without_rows(func, args, options)

    @classmethod
    def _refuse(cls, operation: str) -> NoReturn:
        raise WholeTableError(needs_a_dense_gradient(operation))

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, rows: torch.Tensor) -> None:
        """As in torch, the weight takes over the memory of `rows`, and its aliases keep the old."""
        if not isinstance(rows, torch.Tensor) or rows.dim() != 2:
            raise TypeError("the .data of an embedding's weight must be a tensor with two axes")
        self.take_rows(rows, must_take_writes=self.requires_grad)

    def take_rows(self, rows: torch.Tensor, must_take_writes: bool) -> None:
        """Makes this same parameter stand for `rows`, or for a copy if they are not fit for a table."""
        table = table_for(rows, must_take_writes)
        is_sharded = self._handle.is_sharded
        if table is not self._table and (is_sharded or _views.is_in_a_file(self._table)):
            left = "the other ranks" if is_sharded else "its file"
            raise RuntimeError(
                f"assigning to .data would part this weight from {left}, which training would then "
                "not reach; write the rows with weight.data.copy_(rows)"
            )
        # Results computed from a weight are CPU tensors of the table's type: not a move or a cast.
        is_like_a_result = not isinstance(rows, Weight)
        keeps_device = is_like_a_result and rows.is_cpu
        keeps_dtype = is_like_a_result and rows.dtype == dtype_of(self._table)
        self.rebind(
            table, None if keeps_device else rows.device, None if keeps_dtype else rows.dtype
        )

    @property
    def grad(self) -> Any:
        """The gradient. If sharded it is never None, or a rank could skip a collective clip."""
        with torch._C.DisableTorchFunctionSubclass():
            return _deferred.gradient_of(self)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            _GRAD.__set__(self, gradient)
        self._handle.deferred.clear()

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    # torch's older name, which programs that share gradients between models still use.
    _grad = grad

    def register_hook(self, hook: Any) -> Any:
        """As torch's. The hook may return a sparse tensor, as most operations on a gradient do."""
        return super().register_hook(partial(run_hook, hook))  # type: ignore[no-untyped-call]

    def __getitem__(self, key: Any) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            return self._take(key)
        return outside_graph(_take_plain, self, key)  # type: ignore[no-any-return]

    def _take(self, key: Any) -> torch.Tensor:
        if _keys.is_ids(key):
            return self._rows(key)
        is_view, is_trained = _keys.gives_a_view(key), needs_gradient(self)
        reason, picked = self._why_no_view(), None
        if is_trained or reason or not is_view:
            picked = _keys.split(key, len(self), self.device)
        if picked is None:
            key = tree_map_only(torch.Tensor, torch.Tensor.cpu, key)
            return run_on_views(torch.Tensor.__getitem__, (self, key), {}, "this key")  # type: ignore[no-any-return]
        rows = self._rows(picked[0])[picked[1]]
        if not is_view:
            return rows
        if self._handle.is_sharded and not is_trained:
            # Writes go through the view to the rows' owners, and reads need no further collective.
            view = run_on_views(torch.Tensor.__getitem__, (self, key), {}, "this key")
            if isinstance(view, ShardedView):
                view._remember(rows.to("cpu", view.dtype))
                return view
        if reason is None and self.is_cpu and self.dtype == dtype_of(self._table):
            return _AsView.apply(rows, self._table, key)  # type: ignore[no-untyped-call, no-any-return]
        return Copied.following(self._table, _keys.taker(key), rows, reason or IS_A_COPY)

    def _rows(self, ids: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        wraps = (ids < 0) & (ids >= -len(self))
        return self.look_up(Lookup(ids.where(~wraps, ids.long() + len(self))))

    def _why_no_view(self) -> str | None:
        if self._handle.is_sharded:
            is_in_place = self._table._is_shared and not needs_gradient(self)
            return None if is_in_place else "these rows are a copy; write to those of weight.data"
        return _views.why_read_only(self._table)

    def __setitem__(self, key: Any, rows: Any) -> None:
        is_plain = not isinstance(rows, torch.Tensor) or (
            type(rows) in (torch.Tensor, HostView) and not needs_gradient(rows)
        )
        if is_plain and not (self._handle.is_sharded or needs_gradient(self)):
            return outside_graph(_views.assign, self._table, key, rows)  # type: ignore[no-any-return]
        key, rows = tree_map_only(torch.Tensor, torch.Tensor.cpu, (key, rows))
        run_on_views(torch.Tensor.__setitem__, (self, key, rows), {}, "[] =")

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._memory("untyped_storage").untyped_storage()

    def data_ptr(self) -> int:
        """Savers such as safetensors read the rows from here."""
        return self._memory("data_ptr").data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._memory("DLPack").requires_grad_(self.requires_grad).__dlpack__(**options)

    def _memory(self, operation: str) -> torch.Tensor:
        """The table's memory, for callers that take it to hold this weight's type."""
        table = self._table
        if self._handle.is_sharded or self.dtype != dtype_of(table) or not table._source.has_views:
            raise RuntimeError(
                f"{operation} needs memory that holds this weight as {self.dtype}, and its table is "
                "quantised, on disk, sharded or of another type; take the tensor from state_dict()"
            )
        return whole(table)

    def share_memory_(self) -> Weight:
        _views.share(local_part(self._table))
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        users = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return parameter, (self._table, self.device, self.dtype, self.requires_grad, users)

    def __deepcopy__(self, memo: Any) -> Weight:
        table = self._table
        # A table that takes no writes is shared, since it may not fit in memory.
        if isinstance(table, ShardedTensor) or _views.is_writable(table):
            table = copy.deepcopy(table, memo)
        return parameter(table, self.device, self.dtype, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Parameter over {self._table!r}, as {self.dtype} on {self.device}"


def parameter(
    table: Table,
    device: torch.device,
    dtype: torch.dtype | None,
    requires_grad: bool,
    attributes: dict[str, Any] | None = None,
) -> Weight:
    """A weight that counts as an `nn.Parameter`. Stored pickles name this function and its arguments."""
    weight = Weight(table, device, dtype)
    weight._is_param, weight.requires_grad = True, requires_grad
    vars(weight).update(attributes or {})
    _views.keep_private(local_part(table))
    if device.type != "cpu":
        _host_view.note_device(local_part(table), device)
    return weight


def pools_in_torch(lookup: Lookup, is_trained: bool) -> bool:
    """Whether the rows are gathered first, since a gradient needs them."""
    if lookup.mode is None:
        return False
    return needs_gradient(lookup.weights) or (is_trained and lookup.mode == "max")


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Weight, *fields: Any) -> torch.Tensor:
        lookup = Lookup(*fields)
        ctx.save_for_backward(*fields[:3])
        ctx.weight, ctx.options = weight, fields[3:]
        # A result must own its memory, or autograd forbids changing it in place.
        return _lookup.read(weight._table, lookup, lookup.ids.device, weight.dtype).detach()

    @staticmethod
    def backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
        # Only under `create_graph` is there a graph to keep the gradient out of.
        if torch.is_grad_enabled():
            return once_differentiable(_LookUp.backward)(ctx, result_gradient)
        weight, lookup = ctx.weight, Lookup(*ctx.saved_tensors, *ctx.options)
        contribution = Contribution.of(lookup, result_gradient, weight._table)
        (gradient,) = _deferred.hand_over([weight], [contribution], [True])
        return gradient, *[None] * len(lookup)


class _AsView(torch.autograd.Function):
    """A view of the table that takes the place of the same rows from a lookup, and their gradient."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, table: UnifiedTensor, key: Any) -> torch.Tensor:
        return _views.view_of(table)[key]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return gradients[0], None, None


def _take_plain(weight: Weight, key: Any) -> torch.Tensor:
    """`weight[key]` for a compiled graph, which takes no tensor that guards against writes."""
    rows = weight._take(key)
    if isinstance(rows, HostView):
        return rows._plain()
    return rows.clone() if isinstance(rows, Copied | ReadOnly) else rows


def _is_trained(value: object) -> bool:
    return isinstance(value, Weight) and needs_gradient(value)
