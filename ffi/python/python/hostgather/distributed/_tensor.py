"""`ShardedTensor`, and the rule that no rank reads a table while another changes it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from .. import _frameworks, _native
from .._arguments import plain_ids
from .._arrays import integers
from .._frameworks import NUMPY
from .._frameworks.torch import TORCH
from .._tensor import UnifiedTensor
from .._torch_rows import torch_device
from . import _files
from ._owners import Delivered, Request, deliver, fetch, requests_for
from ._partition import Partition, as_slice
from ._ranks import Call, Ranks

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# torch cannot add these, or loses too much in a long sum of them.
_SUMMED_AS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


class ShardedTensor:
    """A table of which each rank holds one shard.

    Making one, gathering and writing are collectives: every rank of the group makes the same calls
    in the same order, each with any number of ids, or none. A rank whose arguments are wrong takes
    part with no ids and then raises, so the others go on. Tensors cross on the GPU if the group
    uses NCCL, and on the CPU otherwise.

    `hostgather.torch.shard` makes these too. If its ranks are all on one host they share one copy of
    the table, and gathering is then no collective.

    Args:
        local_rows: This rank's shard: a `UnifiedTensor`, or anything that one wraps in place.
        group: The process group. By default, all ranks.
        partition: With "range" the table is the shards end to end, and they may have any lengths.
            With "remainder" row `i` is row `i // ranks` of rank `i % ranks`.

    Raises:
        ValueError: The shards do not fit together.
        RuntimeError: Another rank could not make its shard.
    """

    __module__ = "hostgather.distributed"

    def __init__(self, local_rows: Any, group: Any = None, partition: str = "range") -> None:
        is_table = isinstance(local_rows, UnifiedTensor)
        self._join(lambda: local_rows if is_table else UnifiedTensor(local_rows), group, partition)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        group: Any = None,
        partition: str = "range",
        *,
        device: Any = None,
        numa: int | None = None,
        **options: Any,
    ) -> ShardedTensor:
        """Has each rank read its own part of a file into memory. Writes never reach the file.

        `device`, `numa` and `options`, such as `key`, are as for `hostgather.open`.
        """

        def read() -> UnifiedTensor:
            with _files.open_to_read_part(path, options) as whole:
                ranks = Ranks.of(group)
                rows = Partition.evenly(partition, len(whole), ranks.count).rows_of(ranks.rank)
                return _files.copy_of_rows(whole, rows, device, numa)

        return cls._made_by(read, group, partition)

    @classmethod
    def _made_by(
        cls, make_shard: Callable[[], UnifiedTensor], group: Any, partition: str
    ) -> ShardedTensor:
        table = cls.__new__(cls)
        table._join(make_shard, group, partition)
        return table

    def _join(self, make_shard: Callable[[], UnifiedTensor], group: Any, partition: str) -> None:
        def describe() -> tuple[int, Any]:
            self._held = shard = make_shard()
            return len(shard), (str(partition), shard._source.dtype, tuple(shard.shape[1:]))

        ranks = Ranks.of(group)
        lengths, kinds = zip(*ranks.from_each(Call.SHARD, describe), strict=True)
        for rank, theirs in enumerate(kinds):
            if theirs != kinds[ranks.rank]:
                raise ValueError(
                    "every rank needs the same partition, dtype and row shape, "
                    f"but rank {rank} has {theirs} and rank {ranks.rank} has {kinds[ranks.rank]}"
                )
        self._set_up(ranks, Partition(partition, list(lengths)), self._held, is_shared=False)

    @classmethod
    def _shared(cls, ranks: Ranks, whole: UnifiedTensor) -> ShardedTensor:
        """Wraps a table that every rank has mapped. Each rank owns a range of it."""
        table = cls.__new__(cls)
        partition = Partition.evenly("range", len(whole), ranks.count)
        table._set_up(ranks, partition, whole, is_shared=True)
        return table

    def _set_up(
        self, ranks: Ranks, partition: Partition, held: UnifiedTensor, is_shared: bool
    ) -> None:
        self._ranks, self._partition, self._is_shared = ranks, partition, is_shared
        self._number, self._own_rows = next(ranks.table_numbers), partition.rows_of(ranks.rank)
        self._steps = _Steps()
        self._hold(held)

    def _hold(self, held: UnifiedTensor) -> None:
        self._held = held
        """What this process can reach: the whole table if it is shared, or else its shard."""
        self._local: UnifiedTensor | None = None if self._is_shared else held
        self._row_shape: tuple[int, ...] = tuple(held.shape[1:])
        self._row_dtype: torch.dtype = TORCH.dtype(held._source.dtype)
        self._bytes_sent = self._bytes_received = 0

    def _beside(self, held: UnifiedTensor) -> ShardedTensor:
        """A table that is divided and stepped as this one is, such as its optimiser's state."""
        table = ShardedTensor.__new__(ShardedTensor)
        table.__dict__.update(self.__dict__)
        table._hold(held)
        return table

    @property
    def local(self) -> UnifiedTensor:
        """This rank's shard."""
        if self._local is None:
            self._local = UnifiedTensor(torch.from_dlpack(self._held)[as_slice(self._own_rows)])  # type: ignore[attr-defined]
        return self._local

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows in all shards, followed by the shape of one."""
        return (len(self), *self._row_shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements, as the shard has it."""
        return self._held.dtype

    def __len__(self) -> int:
        return self._partition.rows

    def __repr__(self) -> str:
        kind, ranks = self._partition.kind, self._ranks.count
        return f"ShardedTensor(shape={self.shape}, dtype={self.dtype}, by {kind} on {ranks} ranks)"

    # Python would otherwise iterate by indexing, with a collective for each row.
    __iter__ = None

    def __reduce__(self) -> Any:
        raise TypeError(
            "a ShardedTensor belongs to its process group; save its module's state_dict instead, "
            "or pickle .local on every rank"
        )

    def __getitem__(self, ids: Any) -> Any:
        return self.gather(ids)

    def __setitem__(self, ids: Any, rows: Any) -> None:
        """Writes rows, visible to all ranks on return. The highest rank's last repeat wins."""
        self._write(Call.WRITE, ids, rows)

    def index_add_(self, ids: Any, rows: Any) -> ShardedTensor:
        """Adds `rows` to those that `ids` name. Each rank first sums its own repeated ids."""
        self._write(Call.ADD, ids, rows)
        return self

    def gather(self, ids: Any, *, device: Any = None, bounds: str = "raise") -> Any:
        """The rows that `ids` name, as `UnifiedTensor.gather` gives them.

        Raises:
            IndexError: One of this rank's ids is out of range, wherever the ids are.
            RuntimeError: Another rank has died, made a different call, or failed to read its shard.
        """
        if self._is_shared:
            with reading([self]):
                return self._held.gather(ids, device=device, bounds=bounds)
        try:
            given, device = _as_ids(ids), torch_device(device)
            requests = self._request(given, bounds)
        except Exception:
            fetch(self._request(_as_ids([]), "raise"))
            raise
        self._check_whole()
        (found,) = fetch(requests)
        rows = found.rows.index_select(0, found.places).reshape(given.shape + self._row_shape)
        rows = rows.to(given.device if device is None else device)
        framework = _frameworks.of(ids)
        framework = self._held._source.framework if framework is NUMPY else framework
        if framework is TORCH or not rows.is_cpu:
            return rows
        return framework.adopt(TORCH.borrow(rows))

    def stats(self) -> dict[str, int]:
        """The ids and rows that have crossed between ranks: `bytes_sent` and `bytes_received`."""
        return {"bytes_sent": self._bytes_sent, "bytes_received": self._bytes_received}

    def close(self) -> None:
        """Closes this rank's shard. It is not a collective."""
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _owners(self, ids: torch.Tensor) -> torch.Tensor:
        return self._partition.owners(ids)

    def _read_own(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        self._held.gather(self._within_held(ids), out=out)

    def _within_held(self, own_ids: torch.Tensor) -> torch.Tensor:
        if self._is_shared:
            return own_ids
        return self._partition.within_shard(own_ids, self._ranks.rank)

    def _check_whole(self) -> None:
        if self._steps.is_half_way:
            raise RuntimeError(
                "this sharded table may hold half a step, which not every rank has finished; "
                "load a checkpoint into it"
            )

    def _request(self, ids: torch.Tensor, bounds: str) -> list[Request]:
        """Ids are checked on the host, so a bad one raises at once."""
        rows = TORCH.adopt(_native.resolve_ids(integers(ids), len(self), bounds))
        return requests_for([self], [rows])

    def _write(self, call: Call, ids: Any, rows: Any) -> None:
        try:
            given = _as_ids(ids)
            requests = self._request(given, "strict" if call is Call.ADD else "raise")
            merged = _merge(call, requests[0], self._as_rows(rows, given.shape))
        except Exception:
            none = torch.empty(
                0, *self._row_shape, dtype=self._row_dtype, device=self._ranks.device
            )
            self._send(call, self._request(_as_ids([]), "raise"), none)
            raise
        self._send(call, requests, merged)

    def _send(self, call: Call, requests: list[Request], rows: torch.Tensor) -> None:
        apply = self._held.index_add_ if call is Call.ADD else self._held.__setitem__
        with updating(call, [self], requests, [rows]) as (delivered,):
            apply(delivered.ids, delivered.rows)

    def _as_rows(self, rows: Any, ids_shape: torch.Size) -> torch.Tensor:
        if isinstance(rows, bool | int | float | complex | list | tuple):
            rows = torch.tensor(rows, dtype=self._row_dtype)
        elif not isinstance(rows, torch.Tensor):
            rows = TORCH.adopt(UnifiedTensor(rows[None], copy=True)._source.table().memory())[0]
        if rows.dtype != self._row_dtype:
            raise TypeError(f"the rows must be {self._row_dtype}, not {rows.dtype}")
        shape = ids_shape + self._row_shape
        try:
            rows = rows.detach().expand(shape)
        except RuntimeError:
            raise ValueError(
                f"the rows must have shape {(*shape,)}, not {(*rows.shape,)}"
            ) from None
        return rows.to(self._ranks.device).reshape(ids_shape.numel(), *self._row_shape)  # type: ignore[no-any-return]


class _Steps:
    """Whether a step is unfinished. A table shares this with its optimiser's state."""

    is_half_way = False


def by_ranks(items: Iterable[T], table_of: Callable[[T], object]) -> dict[Ranks | None, list[T]]:
    """Groups the items by their tables' `Ranks`, with None for tables that are not sharded."""
    groups: dict[Ranks | None, list[T]] = {}
    for item in items:
        groups.setdefault(getattr(table_of(item), "_ranks", None), []).append(item)
    return groups


@contextlib.contextmanager
def reading(tables: Sequence[ShardedTensor]) -> Iterator[None]:
    """Locks shared tables for reading in place: no rank changes them until the block ends."""
    with tables[0]._ranks.lock:
        for table in tables:
            table._check_whole()
        yield


@contextlib.contextmanager
def updating(
    call: Call, tables: Sequence[ShardedTensor], requests: list[Request], rows: list[torch.Tensor]
) -> Iterator[list[Delivered]]:
    """Gives the block what the ranks sent for each table, with ids that are rows of `_held`.

    It makes three collectives. The first tells that all ranks have stopped reading, and the last
    that all have finished writing. If the block raises on any rank, it raises on all.
    """
    ranks, shared = tables[0]._ranks, [table._held for table in tables if table._is_shared]
    with ranks.lock:
        with ranks.announcing_failure(call):
            for table in tables:
                table._check_whole()
            for held in shared:
                held.synchronize()
        delivered = deliver(call, requests, rows)
        for table in tables:
            table._steps.is_half_way = call is Call.STEP
        with ranks.announcing_failure(call):
            yield [
                each._replace(ids=table._within_held(each.ids))
                for table, each in zip(tables, delivered, strict=True)
            ]
            for held in shared:
                held.synchronize()
        ranks.announce(call)
        for table in tables:
            table._steps.is_half_way = False
        for held in shared:
            held.refresh()


def change_in_place(table: ShardedTensor, write_own_rows: Callable[[], object]) -> None:
    """Has this rank write to its own rows through a view. For a shared table it is a collective."""
    ranks, held = table._ranks, table._held
    with ranks.lock:
        try:
            if table._is_shared:
                with ranks.announcing_failure(Call.CHANGE):
                    held.synchronize()
                ranks.announce(Call.CHANGE, [table._number])
                ranks.from_each(Call.CHANGE, write_own_rows)
            else:
                held.synchronize()
                write_own_rows()
        finally:
            held.refresh()


def _as_ids(ids: Any) -> torch.Tensor:
    """Integers from any framework, where they are."""
    if not isinstance(ids, torch.Tensor):
        # Refuse a tuple, or `table[a, b]` would be read as two ids.
        array = np.array(None if isinstance(ids, tuple) else plain_ids(ids))
        if array.dtype.kind not in "iu":
            found = type(ids).__name__ if array.dtype == object else array.dtype
            raise TypeError(f"ids must be integers, not {found}")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    return ids


def _merge(call: Call, request: Request, rows: torch.Tensor) -> torch.Tensor:
    """One row for each distinct id."""
    places, count = request.places, len(request.ids)
    if call is Call.ADD:
        wide = rows.to(_SUMMED_AS.get(rows.dtype, rows.dtype))
        return wide.new_zeros(count, *rows.shape[1:]).index_add_(0, places, wide).to(rows.dtype)
    positions = torch.arange(len(places), device=places.device)
    return rows.index_select(
        0, places.new_zeros(count).scatter_reduce_(0, places, positions, "amax")
    )
