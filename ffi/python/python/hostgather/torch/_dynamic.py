"""`DynamicEmbedding` and `DynamicEmbeddingBag`, whose tables are keyed by raw ids and grow."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import is_grad_enabled, nn
from torch._C import (
    DisableTorchFunctionSubclass,
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _is_tracing,
)
from torch.autograd.function import once_differentiable

from .. import _native
from .._arrays import count
from .._tracing import outside_graph
from . import _lookup
from ._dynamic_copies import guarded
from ._dynamic_sharded import Fetched, ShardedDynamicTable
from ._dynamic_table import UNPOOLED, Anchor, DynamicTable, HostIds, Tensors, tensor_of
from ._gradient import Contribution, Gradient
from ._lookup import Lookup

if TYPE_CHECKING:
    from typing_extensions import Self

_CHECKPOINT = ("ids", "rows", "scores", "waiting", "counters")


class _Dynamic(nn.Module):
    """What the two modules share: all but the pooling."""

    anchor: Anchor

    def __init__(
        self,
        embedding_dim: int,
        max_rows: int | None = None,
        evict: str | None = None,
        admit_after: int = 1,
        init: float | Sequence[float] | None = None,
        seed: int = 0,
        *,
        max_waiting: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        options = {
            "max_rows": None if max_rows is None else count(max_rows, "max_rows"),
            "evict": evict,
            "admit_after": min(count(admit_after, "admit_after"), 2**32 - 1),
            "init": _checked_init(init),
            "seed": count(seed, "seed"),
            "max_waiting": None if max_waiting is None else count(max_waiting, "max_waiting"),
        }
        self.embedding_dim = count(embedding_dim, "embedding_dim")
        like = torch.empty(0, device=device, dtype=dtype)
        self.anchor = Anchor.of(DynamicTable(self.embedding_dim, options), like, True)

    def __len__(self) -> int:
        """The number of ids that have a row."""
        return self.anchor.table.len()

    def __bool__(self) -> bool:
        # Like any module, even when it has no rows.
        return True

    @property
    def nbytes(self) -> int:
        """The host memory of the rows, of every optimiser's state, and of what is kept for each id."""
        return self.anchor.table.native.nbytes()

    def ids(self) -> torch.Tensor | list[str]:
        """The ids that have a row, in order: a tensor of integers, or a list of text."""
        return self.anchor.table.ids()

    def remove(self, ids: Any) -> int:
        """Takes away those ids' rows and their state, and returns how many had one."""
        return self.anchor.table.remove(ids)

    def take_changes(self) -> Tensors:
        """What has changed since the last call, as plain tensors for `apply_changes`.

        "ids" and "rows" are those that are new or were trained, and "removed" the ids that have gone.
        It is the whole table the first time, after a checkpoint is loaded, and when more ids have
        gone than are left. Text is `uint8`, with the byte 0xFF after each id.
        """
        return self.anchor.table.take_changes()

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        """Makes this module agree with the one that gave `changes`. A lookup sees all or none of them.

        Raises:
            ValueError: An earlier set of changes was missed. Load a checkpoint, and go on from there.
        """
        self.anchor.table.apply_changes(changes)

    def _look_up(
        self, anchor: Anchor, input: Any, ids: HostIds, bags: Lookup, shape: tuple[int, ...]
    ) -> Any:
        """The result has a row for each element of `shape`."""
        if _is_tracing() or _are_functorch_transforms_active():
            raise RuntimeError("a table that grows cannot be traced, or transformed by torch.func")
        wanted = ids.native
        is_elsewhere = isinstance(input, torch.Tensor) and not input.is_cpu
        with DisableTorchFunctionSubclass():
            device, dtype, is_frozen = anchor.device, anchor.dtype, not anchor.requires_grad
        form = shape, input.device if is_elsewhere else device, dtype
        # Activation checkpointing repeats a forward pass inside the backward one.
        admits = self.training and not is_frozen and _current_graph_task_id() == -1
        is_trained = not is_frozen and is_grad_enabled()
        if isinstance(anchor.table, ShardedDynamicTable):
            return _FromOwners.apply(anchor, anchor.table.fetch(ids, admits), form)  # type: ignore[no-untyped-call]
        if admits or is_trained:
            wanted = anchor.table.native.look_up(wanted, admits)
        if is_trained:
            return _record(anchor, (wanted, bags, form))
        return anchor.table.read(wanted, bags, *form)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # The gradient is hidden from `fn`, since that of `to_empty` would make a plain tensor of it.
        old = self.anchor
        gradient, is_trained, old.grad = old.grad, old.requires_grad, None
        old.requires_grad_(False)
        try:
            # `to_empty` replaces the anchor's data, which users may not.
            with DisableTorchFunctionSubclass():
                super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            old.requires_grad_(is_trained)
        # Some moves, such as from the meta device, make a plain parameter.
        if not isinstance(self.anchor, Anchor):
            self.anchor = Anchor.of(old.table, self.anchor, is_trained)
        if gradient is not None:
            self.anchor.grad = gradient.to(self.anchor.device, self.anchor.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "anchor"]
        saved = guarded(self.anchor.table.save(), self.anchor.table.lend)
        destination.update({prefix + name: each for name, each in saved.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        *_, missing, unexpected, errors = arguments
        keys = [prefix + name for name in _CHECKPOINT]
        absent = [key for key in keys if key not in state_dict]
        missing[:] = [key for key in missing if key != prefix + "anchor"] + absent
        unexpected[:] = [key for key in unexpected if key not in keys]
        if len(absent) == len(keys):
            return
        try:
            given = (name for name in _CHECKPOINT if prefix + name in state_dict)
            self.anchor.table.load({name: state_dict[prefix + name] for name in given})
        except (TypeError, ValueError) as error:
            errors.append(f"while loading the table {prefix.rstrip('.')!r}: {error}")

    def extra_repr(self) -> str:
        defaults = {"admit_after": 1, "seed": 0}
        options = self.anchor.table.options.items()
        shown = (f"{name}={value!r}" for name, value in options if value != defaults.get(name))
        return ", ".join([str(self.embedding_dim), *shown])


class DynamicEmbedding(_Dynamic):
    """An embedding whose ids are any 64-bit integers, or text. It grows as training meets new ones.

    The float32 rows stay on the host, and no two ids share one. In `eval()` mode, or when it is
    frozen, nothing is added or counted. An id with no row reads as zeros and takes no gradient. Train
    it with an optimiser from `hostgather.torch.optim`. After `shard`, every rank must make each
    lookup, and each call of `ids`, `remove`, `take_changes` and `load_state_dict`.

    Args:
        embedding_dim: The number of floats in a row.
        max_rows: The most ids that have a row at one time. By default there is no limit.
        evict: Lets a full table drop the least recently ("lru") or least often ("lfu") used ids.
        admit_after: How often training must have seen an id before it gets a row.
        init: A new row's values: normal with that standard deviation, by default 1, or uniform
            between a pair of bounds.
        seed: With the id, decides those values. Give each table its own.
        max_waiting: The sightings of at least this many ids with no row are remembered. By default
            1.8 million, in at most 72 MB.
        device: Where results go when the ids are on the host. `.to(device)` sets it too.
        dtype: The type of the results.
    """

    __module__ = "hostgather.torch"

    def forward(self, input: Any) -> torch.Tensor:
        """The rows of `input`: a tensor, or an array, a column or a list of integers or text.

        Ids on a GPU are copied to the host, which waits for that GPU.

        Raises:
            ValueError: The table is full, and cannot evict enough. Nothing has changed.
            MemoryError: It cannot grow. Nothing has changed.
        """
        return outside_graph(self._forward, input)  # type: ignore[no-any-return]

    def _forward(self, input: Any) -> Any:
        with (anchor := self.anchor).table.checking_arguments():
            ids = HostIds.of(input)
        return self._look_up(anchor, input, ids, UNPOOLED, ids.shape)


class DynamicEmbeddingBag(_Dynamic):
    """`DynamicEmbedding`, pooled as by `torch.nn.EmbeddingBag`. An id with no row is a row of zeros.

    Args:
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` ends with the end of the last bag.
    """

    __module__ = "hostgather.torch"

    def __init__(
        self,
        embedding_dim: int,
        max_rows: int | None = None,
        evict: str | None = None,
        admit_after: int = 1,
        init: float | Sequence[float] | None = None,
        seed: int = 0,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        max_waiting: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        _lookup.check_mode(mode)
        options = max_rows, evict, admit_after, init, seed
        super().__init__(
            embedding_dim, *options, max_waiting=max_waiting, device=device, dtype=dtype
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A row for each bag. `input` is as for `DynamicEmbedding`, in torch's shapes for bags."""
        return outside_graph(self._forward, input, offsets, per_sample_weights)  # type: ignore[no-any-return]

    def _forward(self, input: Any, offsets: Any, weights: torch.Tensor | None) -> Any:
        table = (anchor := self.anchor).table
        with table.checking_arguments():
            ids = HostIds.of(input.reshape(-1) if isinstance(input, torch.Tensor) else input)
            shape = tuple(input.shape) if isinstance(input, torch.Tensor) else ids.shape
            bags = _lookup.of_embedding_bag(
                0,
                torch.empty(shape, dtype=torch.int64, device="meta"),
                offsets if offsets is None else torch.as_tensor(offsets),
                mode=self.mode,
                per_sample_weights=weights,
                include_last_offset=self.include_last_offset,
            )
        if table.is_sharded or bags.mode == "max" or _lookup.needs_gradient(weights):
            return _lookup.pool(self._look_up(anchor, input, ids, UNPOOLED, shape), bags)
        starts = bags.offsets
        if starts is None:
            starts = torch.arange(shape[0], device="cpu") * shape[1]
            bags = bags._replace(
                offsets=starts, weights=None if weights is None else weights.flatten()
            )
        return self._look_up(anchor, input, ids, bags, (len(starts) - bags.include_last_offset,))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Anchor, call: tuple[_native.Found, Lookup, Any]) -> Any:
        found, bags, form = call
        ctx.save_for_backward(bags.offsets, bags.weights)
        ctx.anchor, ctx.found, ctx.options = anchor, found, bags[3:]
        rows = anchor.table.read(found, bags, *form)
        # A result must own its memory, or autograd forbids changing it in place.
        return rows.detach() if rows._is_view() else rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
        (offsets, weights), anchor, found = ctx.saved_tensors, ctx.anchor, ctx.found
        # From here on the gradient holds the rows. A loss that is kept for a log must not.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.found
        lookup, table = (
            Lookup(tensor_of(found.rows()), offsets, weights, *ctx.options),
            anchor.table,
        )
        part = Contribution.of(lookup, result_gradient, table.no_rows)._replace(holds=(found,))
        with DisableTorchFunctionSubclass():
            return Gradient(table.no_rows, [part], anchor.device, anchor.dtype), None


# `Function.apply` without its Python wrapper, which is there for functorch.
_record: Any = super(torch.autograd.Function, _LookUp).apply


class _FromOwners(torch.autograd.Function):
    """The rows of a sharded table. Their gradient stays on this rank until the step."""

    @staticmethod
    def forward(ctx: Any, anchor: Anchor, fetched: Fetched, form: Any) -> Any:
        shape, device, dtype = form
        ctx.anchor, ctx.addresses, ctx.ticket = anchor, fetched.addresses, fetched.ticket
        return fetched.rows.view(*shape, anchor.table.dim).to(device, dtype).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, result_gradient: torch.Tensor) -> tuple[Any, ...]:
        anchor, ticket, no_rows = ctx.anchor, ctx.ticket, ctx.anchor.table.no_rows
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.ticket
        part = Contribution.of(Lookup(ctx.addresses), result_gradient, no_rows)
        parts: list[Any] = [part._replace(holds=(ticket,))]
        return Gradient(no_rows, parts, anchor.device, anchor.dtype), None, None


def _checked_init(init: Any) -> float | tuple[float, ...] | None:
    if init is None or isinstance(init, numbers.Real):
        return None if init is None else float(init)
    if isinstance(init, Sequence) and not isinstance(init, str) and len(init) == 2:
        return tuple(map(float, init))
    raise TypeError(f"init is a standard deviation or a pair of bounds, not {init!r}")
