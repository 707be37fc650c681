"""A sharded table as a tensor: what `state_dict`, an optimiser's state and `nn.init` work on."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, final

import torch
from torch.utils._pytree import tree_map_only

from ..distributed import ShardedTensor
from ..distributed._partition import Partition, as_slice
from ..distributed._tensor import change_in_place, reading
from . import _host_view, _read_only, _views
from ._own_rows import OwnRows, Write

_aten = torch.ops.aten
_CPU = torch.device("cpu")


@dataclass
class Live:
    """The table that a view is of. A copy of the view has none."""

    table: ShardedTensor
    all_rows: torch.Tensor | None
    """Every row of the view, if this rank can read them."""
    stays_on_host: bool = False

    def __deepcopy__(self, memo: object) -> None:
        return None


def view_of(table: ShardedTensor, stays_on_host: bool = False) -> ShardedView:
    """All of the table. With `stays_on_host`, `to(device)` leaves it as it is."""
    local = held = _read_only.whole(table._held)
    if table._is_shared:
        local = held[as_slice(table._own_rows)]
        if type(local) is torch.Tensor:
            # With a storage of its own, since torch saves and stages whole storages.
            local = torch.from_dlpack(local)  # type: ignore[attr-defined]
    of_each_rank = tuple(map(table._partition.rows_of, range(table._ranks.count)))
    own = OwnRows(local, table._own_rows, len(table), table._ranks, of_each_rank)
    return ShardedView(own, Live(table, held if table._is_shared else None, stays_on_host))


@final
class ShardedView(torch.Tensor):
    """It has the shape of the whole, of which this rank owns some rows.

    A write changes only those, so every rank makes it. Reading or pickling needs all rows, and so
    raises unless the ranks share the table.
    """

    _own: OwnRows
    _live: Live | None
    _is_one_row: bool
    """The view lacks the first axis, which `_own` and `_live` keep."""
    _to_save: torch.Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, own: OwnRows, live: Live | None = None, is_one_row: bool = False
    ) -> ShardedView:
        shape, dtype = own.shape[is_one_row:], own.local.dtype
        # Autograd gives a view its base's version counter, which inference tensors cannot take.
        with torch.inference_mode(False):
            view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        view._own, view._live, view._is_one_row = own, live, is_one_row
        return view

    def to_local(self) -> torch.Tensor:
        """This rank's own rows."""
        return self._own.local

    @property
    def _is_readable(self) -> bool:
        return self._live is not None and self._live.all_rows is not None

    def _all_rows(self) -> torch.Tensor:
        if self._live is None or (rows := self._live.all_rows) is None:
            _refuse_one_ranks_rows()
        with reading([self._live.table]):
            return rows[0] if self._is_one_row else rows

    def _remember(self, rows: torch.Tensor) -> None:
        """Gives it a copy of all its rows, for reading until it is written."""
        assert self._live is not None
        self._live.all_rows = rows[None] if self._is_one_row else rows

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        options, name = kwargs or {}, func.overloadpacket.__name__
        written = [each for each in _read_only.written_by(func, args, options) if type(each) is cls]
        if written:
            # With `out=`, each element could depend on rows that other ranks are writing.
            is_in_place = written[0] is args[0] or func.overloadpacket is _aten.eye
            if is_in_place and written[0]._write(func, args[1:], options):
                return written[0]
        elif (
            type(args[0]) is cls
            and (result := args[0]._derive(func, args[1:], options)) is not None
        ):
            return result
        if written:
            raise RuntimeError(
                f"{name} cannot write to a sharded table, which can be filled, copied into and "
                "changed element by element; write rows with module.table[ids] = rows"
            )
        args, options = tree_map_only(cls, cls._all_rows, (args, options))
        result = func(*args, **options)
        if not func.is_view:
            return result
        reason = (
            f"{name} of a sharded table takes no writes; write rows with module.table[ids] = rows"
        )
        return tree_map_only(
            torch.Tensor, lambda view: _read_only.ReadOnly.over(view, reason), result
        )

    def _write(self, func: Any, args: Any, options: dict[str, Any]) -> bool:
        """Does an in-place operation if each rank can do its own part, and returns whether so."""

        def operand(other: ShardedView) -> torch.Tensor | OwnRows:
            return (
                other._all_rows() if other._is_readable or other.shape != self.shape else other._own
            )

        if self._is_one_row and func.overloadpacket in (_aten.index_put_, _aten.eye):
            return False
        # torch.distributed.checkpoint loads in place, and then gives back the same tensor.
        if func is _aten.copy_.default and self._has_same_memory(args[0]):
            write: Write | None = lambda: None
        else:
            write = self._own.writer(func, *tree_map_only(ShardedView, operand, (args, options)))
        if write is None:
            return False
        if self._live is None:
            write()
            return True
        change_in_place(self._live.table, write)
        if not self._live.table._is_shared:
            self._live.all_rows = None
        return True

    def _has_same_memory(self, other: object) -> bool:
        if not (isinstance(other, ShardedView) and self._live and other._live):
            return False
        places = [(each._own.own, each.shape, each._own.local.stride()) for each in (self, other)]
        is_alike = self._live.table is other._live.table and places[0] == places[1]
        return is_alike and self._own.local.data_ptr() == other._own.local.data_ptr()

    def _derive(self, func: Any, args: Any, options: dict[str, Any]) -> Any:
        """The result, if it is a view, or a new tensor that needs only this rank's rows."""
        operation, own = func.overloadpacket, self._own
        keeps_shape = bool(args) and isinstance(args[0], list) and args[0] == list(self.shape)
        if operation in (_aten.detach, _aten.alias) or (operation is _aten.view and keeps_shape):
            return ShardedView(own, self._live, self._is_one_row)
        if operation in (_aten.slice, _aten.select):
            return self._part(func, *args)
        if operation is _aten.is_pinned:
            return False
        dtype, device = options.get("dtype") or self.dtype, options.get("device") or self.device
        # These two are how torch stages a checkpoint, to save it in the background.
        if operation is _aten.zeros_like or (operation is _aten.new_empty and keeps_shape):
            local = torch.zeros(own.local.shape, dtype=dtype, device="cpu")
        elif operation in (_aten.clone, _aten._to_copy) and not self._is_readable:
            local = own.local.to(dtype, copy=True)
        else:
            return None
        is_on_host = device.type == "cpu"
        return ShardedView(own.with_local(local), None, self._is_one_row) if is_on_host else None

    def _part(self, func: Any, axis: int = 0, *where: Any) -> ShardedView:
        """What `slice` or `select` gives."""
        axis, own, is_one_row = axis % self.dim() + self._is_one_row, self._own, self._is_one_row
        if axis > 0:
            own = own.with_local(func(own.local, axis, *where))
        else:
            if is_one_row := func.overloadpacket is _aten.select:
                rows = range(row := range(own.rows)[where[0]], row + 1)
            else:
                rows = range(own.rows)[slice(*(*where, None, None)[:3])]
            own, func, where = own.within(rows), _aten.slice, (rows.start, rows.stop, rows.step)
        if (live := self._live) is not None:
            all_rows = None if live.all_rows is None else func(live.all_rows, axis, *where)
            live = replace(live, all_rows=all_rows, stays_on_host=False)
        return ShardedView(own, live, is_one_row)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if self._live is None or not _views.only_moves(args, kwargs):
            return super().to(*args, **kwargs)
        if _host_view.copies_to_host(self._live.table._held, args, kwargs):
            return self.clone()
        return self if self._live.stays_on_host else super().to(*args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Any:  # type: ignore[override]
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    # These reach a tensor's memory without going through the dispatcher.

    def untyped_storage(self) -> NoReturn:
        if not self._is_readable:
            _refuse_one_ranks_rows()
        raise RuntimeError(
            "a sharded table has no storage of its own; save it with torch.save, "
            "hostgather.torch.save or torch.distributed.checkpoint, or clone() it first"
        )

    def tolist(self) -> Any:
        return self._all_rows().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _read_only.ReadOnly.over(self._all_rows(), "").numpy()

    def __dlpack__(self, **options: Any) -> Any:
        return self._all_rows().clone().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._all_rows().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._is_readable:
            return repr(self._all_rows())
        return f"<sharded tensor of shape {tuple(self.shape)}, of which {self._own.own} is here>"

    # torch.distributed.checkpoint saves and loads a rectangle for each rank, through these three.

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        own, (rows, self._to_save) = self._own, self._rows_to_save()
        chunks = self._chunks(rows) if rows or not own.rows else []
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunks
        ]

    def __create_chunk_list__(self) -> list[Any]:
        """Rows that do not follow one another are picked from the whole, as it is read."""
        self._to_save, own = None, self._own
        return self._chunks(own.own if own.own.step == 1 else range(own.rows))

    def __get_tensor_shard__(self, _: object) -> torch.Tensor:
        if self._to_save is not None:
            return self._to_save
        return self._own.local if self._own.own.step == 1 else self

    def _rows_to_save(self) -> tuple[range, torch.Tensor]:
        """Ranks whose rows do not follow one another first exchange them for ranges."""
        own, ranks = self._own, self._own.ranks
        if self._live is not None:
            self._live.table._check_whole()
        if ranks is not None and 0 < _ranks_that_are_saving() < ranks.count:
            return range(own.rows), self._all_rows()
        if own.own.step == 1:
            return own.own, own.local
        if self._live is None or ranks is None:
            raise RuntimeError(
                'torch.distributed.checkpoint cannot save a copy of a table with partition="remainder"'
                ", as async_save makes; use its save, or hostgather.torch.save"
            )
        ranges = Partition.evenly("range", own.rows, ranks.count)
        collected = [own.collect(ranges.rows_of(rank), rank) for rank in range(ranks.count)]
        return ranges.rows_of(ranks.rank), collected[ranks.rank]

    def _chunks(self, rows: range) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([rows.start] + [0] * (self.dim() - 1))
        return [ChunkStorageMetadata(offsets, torch.Size([len(rows), *self.shape[1:]]))]


def _refuse_one_ranks_rows() -> NoReturn:
    raise RuntimeError(
        "this needs all rows of a sharded table, and this rank has only its own; have every rank "
        "save it with hostgather.torch.save or torch.distributed.checkpoint, or read rows with "
        "module.table[ids]"
    )


def _ranks_that_are_saving() -> int:
    """How many take part in this call of torch.distributed.checkpoint, or 0 if that is unknown.

    With `no_dist=True` it would save one rank's rows as the whole, and it tells tensors nothing.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_save_state_dict" and "distW" in frame.f_locals:
            return int(frame.f_locals["distW"].get_world_size())
    return 0


def _for_a_saving_process(view: ShardedView) -> tuple[Any, ...]:
    """`async_save` may hand its copy to a process of its own."""
    if view._live is not None:
        return view.__reduce_ex__(2)  # type: ignore[no-any-return]
    return ShardedView, (replace(view._own, ranks=None), None, view._is_one_row)


ForkingPickler.register(ShardedView, _for_a_saving_process)
