"""The gradient of a table, which keeps only what the backward passes gave for its rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, final

import torch
import torch.nn.functional as F
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_map_only

from ..distributed import ShardedTensor
from ..distributed._owners import Request, deliver, requests_for
from ..distributed._ranks import Call
from ..distributed._tensor import by_ranks
from ._lookup import Lookup, Table, dtype_of

_aten = torch.ops.aten
_DETACH = _aten.detach.default
# An id that `bounds="zero"` skips.
_NO_ROW = -1
# The operations of `foreach=True`, each with its form for one gradient.
_ONE_BY_ONE = {
    _aten._foreach_zero_: _aten.zero_,
    _aten._foreach_mul_: _aten.mul_,
}


class Pending(Protocol):
    """A `Contribution`, or something that can make one when it is asked to."""

    def plain(self) -> Contribution: ...


class Contribution(NamedTuple):
    """What one lookup adds to a gradient, in the form that `Optimizer.step` takes."""

    ids: torch.Tensor
    rows: torch.Tensor
    """One for each id or, with `offsets`, for each bag."""
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    holds: tuple[Any, ...] = ()
    """For a table that grows, what keeps the rows that `ids` number from going to other raw ids."""

    @classmethod
    def of(cls, lookup: Lookup, result_gradient: torch.Tensor, table: Table) -> Contribution:
        """It copies what it keeps, since callers and compiled code reuse their buffers."""
        device, dtype = result_gradient.device, _sum_type(table)

        def own(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            # Copy with NumPy: after torch's copy, its threads would spin on the cores that the step
            # needs.
            if device.type == "cpu" and tensor.is_cpu and tensor.dtype == dtype:
                return torch.from_numpy(tensor.numpy(force=True).copy())
            return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

        ids, rows = own(lookup.ids, torch.int64), own(result_gradient, dtype)
        ids = ids if ids.ndim == 1 else ids.view(-1)
        if lookup.padding_idx is not None:
            ids.masked_fill_(ids == lookup.padding_idx, _NO_ROW)
        if lookup.mode is None:
            return cls(ids, rows if rows.ndim == 2 else rows.view(len(ids), table.shape[1]))

        if lookup.offsets is None:
            edges = torch.arange(len(rows) + 1, device=device) * lookup.ids.shape[1]
        elif lookup.include_last_offset:
            edges = own(lookup.offsets, torch.int64)
        else:
            edges = F.pad(own(lookup.offsets, torch.int64), (0, 1), value=len(ids))
        if lookup.mode == "mean":
            padded = lookup.padding_idx is not None
            counted = F.pad((ids != _NO_ROW).cumsum(0), (1, 0))[edges] if padded else edges
            rows /= counted.diff().clamp_(min=1)[:, None]
        weights = None if lookup.weights is None else own(lookup.weights, dtype).view(-1)
        if len(rows) == 0:
            return cls(ids[:0], rows)
        return cls(ids, rows, edges[:-1], weights)

    def plain(self) -> Contribution:
        return self

    def to(self, device: torch.device) -> Contribution:
        if self.ids.device == self.rows.device == device:
            return self
        return Contribution(*tree_map_only(torch.Tensor, lambda each: each.to(device), tuple(self)))

    def scaled(self, factor: float | torch.Tensor) -> Contribution:
        if isinstance(factor, torch.Tensor):
            factor = factor.reshape(()).to(self.rows.device)
        return self._replace(rows=self.rows * factor)

    def masked(self, factors: torch.Tensor) -> Contribution:
        """Each row times its own in `factors`, which has the table's shape."""
        ids, rows, *_ = summed = self.summed()
        return summed._replace(rows=rows * factors.detach()[ids.to(factors.device)].to(rows))

    @classmethod
    def of_sparse(cls, gradient: torch.Tensor) -> Contribution:
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            raise RuntimeError(
                "the gradient of a hostgather table must be sparse in its rows alone; "
                "convert a dense one with to_sparse(1)"
            )
        gradient = gradient.coalesce()
        return cls(gradient.indices()[0], gradient.values())

    def summed(self) -> Contribution:
        """One row for each distinct id, in rising order."""
        ids, order = self.ids.sort(stable=True)
        ids, order = ids[ids != _NO_ROW], order[ids != _NO_ROW]
        distinct, counts = ids.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        return Contribution(distinct, self.sums(order, counts.cumsum(0) - counts), holds=self.holds)

    def sums(self, order: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """A sum of the ids' gradients for each run of `order`, which lists positions in `ids`."""
        if len(order) == 0:
            return self.rows[:0]
        return F.embedding_bag(
            order if self.offsets is None else torch.bucketize(order, self.offsets, right=True) - 1,
            self.rows,
            starts,
            mode="sum",
            per_sample_weights=None if self.weights is None else self.weights[order],
        )


def join(pending: Sequence[Pending], table: Table) -> Contribution:
    """Joins the contributions, since an optimiser must see each row's whole sum at once."""
    contributions = [part.plain() for part in pending]
    if not contributions:
        rows = torch.empty(0, table.shape[1], dtype=_sum_type(table), device="cpu")
        return Contribution(rows.new_empty(0, dtype=torch.int64), rows)
    if len(contributions) == 1:
        return contributions[0]
    device = contributions[0].rows.device
    parts = [contribution.to(device) for contribution in contributions]
    ids, rows = torch.cat([part.ids for part in parts]), torch.cat([part.rows for part in parts])
    offsets = weights = None
    if any(part.offsets is not None for part in parts):
        starts = itertools.accumulate((len(part.ids) for part in parts[:-1]), initial=0)
        offsets = torch.cat(
            [start + _bags_of(part) for part, start in zip(parts, starts, strict=True)]
        )
    if any(part.weights is not None for part in parts):
        weights = torch.cat(
            [
                rows.new_ones(len(part.ids)) if part.weights is None else part.weights
                for part in parts
            ]
        )
    holds = tuple(hold for part in parts for hold in part.holds)
    return Contribution(ids, rows, offsets, weights, holds)


def for_owners(
    tables: Sequence[ShardedTensor], gradients: Sequence[Pending]
) -> tuple[list[Request], list[torch.Tensor]]:
    """This rank's part of the mean of all ranks' gradients, as `deliver` takes it."""
    ranks = tables[0]._ranks
    requests, rows = requests_for(tables, [gradient.plain().ids for gradient in gradients]), []
    for request in requests:
        table = tables[request.members[0]]
        joined = join(
            [gradients[member].plain().to(ranks.device) for member in request.members], table
        )
        sums = joined.sums(request.order, request.starts)[: len(request.ids)]
        rows.append(sums.to(_sum_type(table)) / ranks.count)
    return requests, rows


@final
class Gradient(torch.Tensor):
    """A weight's `.grad`. It has the weight's shape, and takes memory only for the batches.

    Autograd, `zero_grad`, `GradScaler` and `clip_grad_norm_` add, clear and scale it. Anything else
    that only reads it sees what `coalesce` gives.
    """

    _table: Table
    _contributions: list[Pending]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls,
        table: Table,
        contributions: list[Pending],
        device: torch.device,
        dtype: torch.dtype,
    ) -> Gradient:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, tuple(table.shape), dtype=dtype, device=device
        )
        tensor._table, tensor._contributions = table, contributions
        return tensor

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, gradient: torch.Tensor) -> None:
        # As in torch, aliases that were taken before keep the old values.
        self._contributions = self._like([]).copy_(gradient)._contributions  # type: ignore[attr-defined]

    def coalesce(self) -> torch.Tensor:
        """This rank's gradient as a sparse tensor, with repeated ids summed."""
        ids, rows, _, _, holds = join(self._contributions, self._table).summed()
        shape = (int(ids[-1]) + 1, self.shape[1]) if holds and len(ids) else self.shape
        with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
            sparse = torch.sparse_coo_tensor(ids[None], rows, shape, is_coalesced=True)
        return sparse.to(self.device, self.dtype)

    def to_dense(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """This rank's gradient as a tensor of the table's size."""
        return self.coalesce().to_dense(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Autograd detaches each gradient that it stores.
        if func is _DETACH:
            return args[0]._like(args[0]._contributions)
        if func is _aten.mul.Tensor and not isinstance(args[0], cls):
            args = args[::-1]
        this, options, operation = args[0], kwargs or {}, func.overloadpacket
        if operation is _aten._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(func, *args)
        if operation is _aten._foreach_norm:
            return _norms(this, *args[1:2])
        if operation in _ONE_BY_ONE:
            for each in this:
                _ONE_BY_ONE[operation](each, *args[1:])
            return None
        if (
            isinstance(this, cls)
            and (result := this._apply(operation, args[1:], options)) is not None
        ):
            return result
        # Refuse writes, which would change only a sparse copy. Collectives write without marking
        # their schema as mutable.
        if func._schema.is_mutable or func.is_view or func.namespace == "c10d":
            raise RuntimeError(
                f"{operation.__name__} is not supported with the gradient of a hostgather table, "
                "which can be added to, cleared, clipped by its norm, and multiplied by a number or "
                "a mask; coalesce() reads it, and hostgather.torch.optim has the optimisers that "
                "apply it. zeros_like(weight) is a gradient too; for plain zeros, give it "
                "weight.detach()"
            )
        args, options = tree_map_only(cls, cls.coalesce, (args, options))
        return func(*args, **options)

    def _apply(self, operation: Any, args: Any, options: dict[str, Any]) -> torch.Tensor | None:
        """The result, if the operation can be done on the contributions."""
        own = self._contributions
        other: Any = args[0] if args else None
        if operation is _aten.alias or (operation is _aten.view and other == list(self.shape)):
            return self._like(own)
        if operation in (_aten.clone, _aten._to_copy):
            return self._like(list(own), options.get("device"), options.get("dtype"))
        if operation is _aten.new_empty_strided:
            return self._like([])
        if operation is _aten.linalg_vector_norm and _is_over_all_axes(args, options):
            return _norms([self], 2 if other is None else other)[0]

        if operation is _aten.zero_:
            result = []
        elif operation is _aten.copy_ and self._is_like(other):
            result = other._contributions
        elif operation in (_aten.add, _aten.add_) and self._is_like(other) and not options:
            result = own + other._contributions
        elif operation in (_aten.mul, _aten.mul_) and _is_number(other):
            result = [part.plain().scaled(other) for part in own]
        elif operation in (_aten.mul, _aten.mul_) and self._is_mask(other):
            result = [join(own, self._table).masked(other.expand(self.shape))]
        elif operation in (_aten.div, _aten.div_) and _is_number(other) and not options:
            result = [part.plain().scaled(1 / other) for part in own]
        else:
            return None
        if not operation.__name__.endswith("_"):
            return self._like(result)
        own[:] = result
        return self

    def _like(
        self, contributions: list[Pending], device: Any = None, dtype: Any = None
    ) -> Gradient:
        arguments = self._table, contributions, device or self.device, dtype or self.dtype
        if self.is_inference() == torch.is_inference_mode_enabled():
            return Gradient(*arguments)
        # An alias shares its version counter, which a tensor made in inference mode lacks.
        with torch.inference_mode(self.is_inference()):
            return Gradient(*arguments)

    def _is_like(self, other: object) -> bool:
        return isinstance(other, Gradient) and other.shape == self.shape

    def _is_mask(self, other: Any) -> bool:
        """Whether it can be broadcast over the rows. The gradient of a table that grows has none."""
        is_dense = type(other) is torch.Tensor and other.layout == torch.strided
        return is_dense and other.ndim <= 2 and len(self) > 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.coalesce().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Any:
        return self._like(list(self._contributions))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        ids = sum(len(part.plain().ids) for part in self._contributions)
        return f"<gradient of a table of shape {tuple(self.shape)}, for {ids} ids>"


def run_hook(hook: Any, gradient: Any) -> Any:
    """Calls a weight's hook. Autograd takes a sparse result only in the form of a `Gradient`."""
    result = hook(gradient)
    if isinstance(gradient, Gradient) and getattr(result, "is_sparse", False):
        return gradient._like([Contribution.of_sparse(result.to(_sum_type(gradient._table)))])
    return result


# So that `clip_grad_norm_` asks for all norms at once.
_foreach_supported_types.append(Gradient)  # type: ignore[arg-type]


def _norms(gradients: list[Any], order: float = 2) -> list[torch.Tensor]:
    """Those of sharded tables are of the ranks' mean, and take three collectives in all."""
    if order < 0:
        raise ValueError(f"a table's gradient has no norm of the negative order {order}")

    def norm_of(gradient: Contribution) -> torch.Tensor:
        rows = gradient.summed().rows
        if not rows.numel():
            return rows.new_zeros(())
        if gradient.holds and order:
            # A checkpoint renumbers such a table's rows, which must not change the sum's last bits.
            rows = torch.linalg.vector_norm(rows, order, 1).sort().values
        return torch.linalg.vector_norm(rows, order)  # type: ignore[no-any-return]

    norms: dict[int, torch.Tensor] = {}
    for ranks, some in by_ranks(gradients, lambda each: getattr(each, "_table", None)).items():
        if ranks is not None:
            joined = [join(each._contributions, each._table) for each in some]
            sent = for_owners([each._table for each in some], joined)
            means = (Contribution(ids, rows) for ids, rows, _ in deliver(Call.NORM, *sent))
            own = torch.stack([norm_of(mean).double() for mean in means])
            whole = torch.linalg.vector_norm(ranks.swap(own.expand(ranks.count, -1)), order or 1, 0)
            norms |= zip(map(id, some), whole, strict=True)
            continue
        if plain := [each for each in some if not isinstance(each, Gradient)]:
            norms |= zip(map(id, plain), torch._foreach_norm(plain, order), strict=True)
        for each in (each for each in some if isinstance(each, Gradient)):
            norms[id(each)] = norm_of(join(each._contributions, each._table))
    return [norms[id(each)].to(each.device, each.dtype) for each in gradients]


def _unscale(func: Any, gradients: list[Any], found_inf: torch.Tensor, scale: torch.Tensor) -> None:
    """`GradScaler`'s pass over an optimiser's gradients, some of which are tables'."""
    if plain := [gradient for gradient in gradients if not isinstance(gradient, Gradient)]:
        func(plain, found_inf, scale)
    for gradient in (gradient for gradient in gradients if isinstance(gradient, Gradient)):
        # Only the rows' sums are the gradient: padding and empty bags add nothing, and weights do.
        summed = join(gradient._contributions, gradient._table).summed()
        found_inf.masked_fill_(~summed.rows.isfinite().all().to(found_inf.device), 1)
        gradient._contributions[:] = [summed.scaled(scale)]
    for ranks in by_ranks(gradients, lambda each: getattr(each, "_table", None)):
        # A step is a collective, so all ranks must skip it or none.
        if ranks is not None:
            found_inf.fill_(max(ranks.announce(Call.UNSCALE, sizes=[int(found_inf)] * ranks.count)))


def _sum_type(table: Table) -> torch.dtype:
    return torch.float64 if dtype_of(table) == torch.float64 else torch.float32


def _bags_of(part: Contribution) -> torch.Tensor:
    if part.offsets is None:
        return torch.arange(len(part.ids), device=part.ids.device)
    return part.offsets


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float)


def _is_over_all_axes(args: Any, options: dict[str, Any]) -> bool:
    return all(not argument for argument in args[1:]) and not options
