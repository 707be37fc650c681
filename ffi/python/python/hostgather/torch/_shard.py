"""Making a model ready for `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._create import zeros
from .._source import pieces_of
from .._tensor import UnifiedTensor
from ..distributed import ShardedTensor, _one_host
from ..distributed._partition import Partition
from ..distributed._ranks import Call, Ranks
from . import _base_optimizer, _dynamic_ddp, _steps, _views
from ._lookup import Table, dtype_of
from ._over_table import OverTable
from ._weight import Weight, parameter

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, group: Any = None) -> Model:
    """Divides the model's trainable tables among the ranks, in place, and returns the model.

    Every rank calls it, before it wraps the model in `DistributedDataParallel`, which then leaves
    the tables alone. As with DDP's parameters, they get the first rank's values, and each step
    applies the mean of the ranks' gradients. Ranks that are all on one host share one copy of each
    table. Otherwise each holds a range of its rows. A table that grows is divided by a hash of its ids.

    A table on the meta device is allocated here, and filled by its module's `reset_parameters`.
    In a program with no process group, that is all that happens.

    Args:
        model: Any module, compiled or not. Tables that are frozen or sharded already stay as they are.
        group: The process group, which DDP must get too. By default, all ranks.

    Raises:
        ValueError: The ranks have different tables, or a table is in a file.
    """
    places = list(_trainable_tables(model))
    if dist.is_available() and dist.is_initialized() and (ranks := Ranks.of(group)).count > 1:
        are_blank = _compare_with_other_ranks(places, ranks)
        divide = _share if _one_host.is_one_host(ranks) else _scatter
        # One at a time, so that each old table is freed before the next new one is made.
        for place, is_blank in zip(places, are_blank, strict=True):
            _put(model, place, divide(place, is_blank, ranks), is_blank)
        _dynamic_ddp.shard(model, ranks)
    else:
        for place in (place for place in places if place.table is None):
            _put(model, place, place.zeros(), is_blank=True)
    exclude_from_ddp(model)
    return model


def exclude_from_ddp(model: nn.Module) -> None:
    """Has `DistributedDataParallel` leave the model's tables alone. `shard` does this too.

    DDP would otherwise make a bucket the size of each table. Call it before wrapping.

    Raises:
        ValueError: There are several ranks, and a trainable table is not sharded.
    """
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    names = []
    for name, weight in _weights_of(model):
        _steps.refuse_replicas(weight, isinstance(getattr(weight, "_table", None), ShardedTensor))
        weight._is_under_ddp = True
        names.append(name)
    for name, anchor in _dynamic_ddp.anchors_of(model):
        _steps.refuse_replicas(anchor, anchor.table.is_sharded)
        anchor.table.is_under_ddp = True
        names.append(name)
    for name in names:
        # `torch.compile` shares this list with a wrapper, whose parameters have longer names.
        name = name.removeprefix("_orig_mod.")
        # DDP spells the model's own parameters with a dot too.
        ignored |= {name, f".{name}", f"_orig_mod.{name}"}
    model._ddp_params_and_buffers_to_ignore = sorted(ignored)  # type: ignore[assignment]


class _Place(NamedTuple):
    """The weights over one table: mostly one. On the meta device it has no table yet."""

    name: str
    weights: list[Any]

    @property
    def table(self) -> UnifiedTensor | None:
        return getattr(self.weights[0], "_table", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weights[0].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype if self.table is None else dtype_of(self.table)

    def zeros(self) -> UnifiedTensor:
        return zeros(self.shape, self.dtype)


def _weights_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each table's weight under each of its names, those on the meta device included."""
    of_modules = {id(module.weight) for module in model.modules() if isinstance(module, OverTable)}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, Weight) or id(weight) in of_modules:
            yield name, weight


def _trainable_tables(model: nn.Module) -> Iterator[_Place]:
    places: dict[int, _Place] = {}
    for name, weight in _weights_of(model):
        table = getattr(weight, "_table", weight)
        if not isinstance(table, ShardedTensor):
            place = places.setdefault(id(table), _Place(name.replace("_orig_mod.", ""), []))
            if not any(weight is each for each in place.weights):
                place.weights.append(weight)
    return (place for place in places.values() if any(w.requires_grad for w in place.weights))


def _put(model: nn.Module, place: _Place, table: Table, is_blank: bool) -> None:
    """Has the place's weights stand for `table`. If that is blank, their module fills it."""
    old = place.weights[0]
    modules = [
        each for each in model.modules() if isinstance(each, OverTable) and each.weight is old
    ]
    if place.table is not None:
        for weight in place.weights:
            weight.rebind(table)
    else:
        weight = parameter(table, torch.device("cpu"), None, True)
        for module in modules:
            module.weight = weight
        _base_optimizer.replaced[id(old)] = old
    if is_blank:
        modules[0].reset_parameters()


def _compare_with_other_ranks(places: list[_Place], ranks: Ranks) -> list[bool]:
    """Raises unless all ranks have the same tables. Returns which are blank on the first rank."""

    def describe() -> tuple[list[Any], list[bool]]:
        for place in places:
            if place.table is not None and _views.is_in_a_file(place.table):
                raise ValueError(
                    f"{place.name} is in a file, which training would no longer reach once it is "
                    "sharded; load it into memory, or give each rank a file of its own in a ShardedTensor"
                )
        tables = [(place.name, place.shape, str(place.dtype)) for place in places]
        return tables, [place.table is None for place in places]

    of_each_rank = ranks.from_each(Call.SHARD, describe)
    first, are_blank = of_each_rank[0]
    for rank, (theirs, _) in enumerate(of_each_rank):
        if theirs != first:
            odd = [table for table in first + theirs if table not in first or table not in theirs]
            raise ValueError(
                "every rank needs the same trainable tables in the same order, but ranks 0 and "
                f"{rank} differ in {odd or 'their order'}"
            )
    return are_blank


def _share(place: _Place, is_blank: bool, ranks: Ranks) -> ShardedTensor:
    (whole,) = _one_host.share(
        ranks, lambda: [place.zeros() if place.table is None else place.table]
    )
    return ShardedTensor._shared(ranks, whole)


def _scatter(place: _Place, is_blank: bool, ranks: Ranks) -> ShardedTensor:
    rows, width = place.shape
    own_rows = len(Partition.evenly("range", rows, ranks.count).rows_of(ranks.rank))
    table = ShardedTensor._made_by(
        lambda: zeros((own_rows, width), place.dtype), ranks.group, "range"
    )
    for piece in [] if is_blank else pieces_of(rows, width * place.dtype.itemsize):
        ids = torch.arange(piece.start, piece.start if ranks.rank else piece.stop, device="cpu")
        table[ids] = 0 if ranks.rank or place.table is None else place.table.gather(ids)
    return table
