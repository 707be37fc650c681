"""What a `UnifiedTensor` reads from: a native table, and what is known of its memory."""

import atexit
import contextlib
import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from . import _devices, _frameworks, _native
from ._errors import DeviceError, OffsetError
from ._frameworks import DLPACK, Framework
from ._native import Array, Table

_MOST_COLUMN_VIEWS = 16
# Python sees Ctrl-C between pieces.
_PIECE_BYTES = 64 << 20

# A compiled graph can hold a number, but not a table.
by_number: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Views:
    """The arrays over a table's memory that the program has been given."""

    # Made by the first view, since most tables have none and a store may open thousands.
    _alive: "weakref.WeakValueDictionary[int, Any] | None" = None
    # An empty tensor that shares its version counter with every torch view that we hand out.
    counter: Any = None

    def add(self, view: Any) -> None:
        alive = self._alive
        if alive is None:
            alive = vars(self).setdefault("_alive", weakref.WeakValueDictionary())
        alive[id(view)] = view

    def any_alive(self) -> bool:
        return bool(self._alive)


class Source(_native.Source):
    """A native table, with the facts about it that are needed on every call.

    Its base class has the operations.
    """

    native: Table
    # What `attach` gave. It outlasts a move.
    _id_maps: tuple[Any, ...] | None = None
    # The torch tensor that the table wraps.
    tensor: Any = None
    # Added to `write_version`, so that a move leaves it unchanged. None until that is first called.
    _earlier_writes: int | None = None
    # In a forked child, another handle on the table, and its `write_version` at the fork.
    _since_fork: tuple[Table, int] | None = None

    def __init__(
        self, table: Table, framework: Framework, device: str, views: Views | None = None
    ) -> None:
        self.framework = framework
        self.device = device
        self.staged_through_torch: dict[str, str] = {}
        self.number = next(_numbers)
        by_number[self.number] = self
        self._views = views or Views()
        self._use(table)
        self._version_seen = self.torch_version()

    def attach(self, id_maps: tuple[Any, ...] | None) -> None:
        """Gives a source that is not yet in use the maps of its rows and of its categories.

        The names of its columns and its unit of time may follow them.
        """
        if id_maps is not None:
            table, self._id_maps = self.table(), id_maps
            self._use(table)

    __setstate__ = attach

    def _use(self, table: Table) -> None:
        if self._id_maps is not None:
            table = _native.with_id_maps(table, *self._id_maps[:2])
            if names_and_unit := self._id_maps[2:]:
                table = _native.with_names_and_unit(table, *names_and_unit)
        if self._earlier_writes is not None:
            self._earlier_writes += self._writes_to(self.native) - table.write_version()
            self._since_fork = None
        shape, self.dtype, self.element_size, self.encoding = table.layout()
        self.native, self.shape, self.has_views = table, tuple(shape), table.has_views()
        self.column_views: dict[tuple[int, int], Source] = {}
        self.bind(table, self.framework, self.tensor)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.element_size

    def rows(self, ids: Any) -> Array:
        """Gathers on the CPU, by NumPy ids."""
        rows: Array = _native.gather_each([self], DLPACK, ids)[0]
        return rows

    def table(self) -> Table:
        """The native table, brought up to date, for work on the host that ends with the call."""
        return self.native

    def lasting_table(self) -> Table:
        """Like `table`, for a device or a loader, which may keep or cache the memory."""
        table = self.table()
        self._fix_in_place()
        if self.torch_version() != self._version_seen:
            self.refresh()
        return table

    def write_version(self) -> int:
        """A number that rises with each write that the library makes or can see, through any table."""
        table = self.table()
        if self.torch_version() != self._version_seen:
            self.refresh()
        self._earlier_writes = self._earlier_writes or 0
        return self._earlier_writes + self._writes_to(table)

    def _writes_to(self, table: Table) -> int:
        handle, at_fork = self._since_fork or (None, 0)
        return table.write_version() + (0 if handle is None else handle.write_version() - at_fork)

    def watch_in_child(self) -> None:
        """A count that began in the parent misses a forked child's writes through other tables."""
        if self._earlier_writes is not None and self.has_views and not self.native.is_closed():
            self._earlier_writes += self._writes_to(self.native) - self.native.write_version()
            handle = self.native.to("cpu")
            self._since_fork = handle, handle.write_version()

    def _fix_in_place(self) -> None:
        """Keeps the memory from being freed under a pin, a loader or a view."""

    def torch_version(self) -> int:
        """A counter that torch increments at each in-place write to the tensor or to a view."""
        tensor = self._views.counter if self.tensor is None else self.tensor
        return 0 if tensor is None or tensor.is_inference() else int(tensor._version)

    def tell_autograd(self) -> None:
        """After the library's own write, has autograd refuse any of the memory that it had saved."""
        if self._views.any_alive():
            self._count_own_write(self._views.counter, [self])

    @staticmethod
    def _count_own_write(tensor: Any, readers: "Sequence[Source]") -> None:
        """Raises the tensor's version. The readers' caches have the write, and are not read again."""
        if tensor is None or tensor.is_inference():
            return
        before = [reader.torch_version() for reader in readers]
        sys.modules["torch"].autograd.graph.increment_version(tensor)
        for reader, version in zip(readers, before, strict=True):
            # Any more than 1 is another thread's write, which the caches lack.
            reader._version_seen += reader.torch_version() != version

    def refresh(self) -> None:
        version = self.torch_version()
        _native.refresh(self.table())
        self._version_seen = version

    def is_exposed(self) -> bool:
        """Whether the program can read the memory without asking the library."""
        return self.native.is_borrowed or self._views.any_alive()

    def expose(self, view: Any) -> Any:
        """Notes that the program is given `view`, and returns it."""
        self._views.add(view)
        return view

    def export(self) -> Array:
        """The memory, for a view that the program keeps, once devices have finished with it."""
        self.synchronize()
        self._fix_in_place()
        memory: Array = self.expose(self.table().memory())
        _native.count_rows_read(self.table(), self.shape[0])
        return memory

    def torch_view(self) -> Any:
        """A writable table as a tensor, whose in-place writes the caches notice."""
        torch, memory, views = sys.modules["torch"], self.table().memory(), self._views
        # A tensor that is made in inference mode has no version.
        with torch.inference_mode(False):
            if self.tensor is not None:
                # A view of the wrapped tensor itself follows its storage when torch moves that.
                return self.tensor.detach()
            if views.counter is None:
                views.counter = torch.empty(0, device="cpu")
            view = views.counter.detach()
            view.data = _frameworks.named("torch").adopt(memory)
        return view

    def columns(self, start: int, stop: int) -> "Source | None":
        """A table of those columns alone. It is cached, since mapping one calls the driver."""
        table, views = self.table(), self.column_views
        if (start, stop) == (0, self.shape[1]):
            return self
        if self.has_views and (start, stop) not in views and len(views) < _MOST_COLUMN_VIEWS:
            views.setdefault((start, stop), _Columns(self, table.columns(start, stop)))
        return views.get((start, stop))

    def cache(self, device: str, nbytes: int, scores: Array | None) -> int:
        table = self.table() if device == "cpu" else self.lasting_table()
        return _native.cache(table, device, nbytes, scores)

    def set_plan(self, device: str, plan: str) -> None:
        _native.set_plan(self.table(), device, plan)

    def to(self, device: str) -> "Source":
        table = self.table().to(_devices.mapped_for(device))
        return Source(table, self.framework, device, self._views)

    def natives(self) -> list[Table]:
        """The table as it was last used, and those of its columns."""
        return [self.native, *(columns.native for columns in self.column_views.values())]

    def synchronize(self) -> None:
        self.table()
        _for_all(Table.synchronize, *self.natives())

    def close(self) -> None:
        if self._since_fork is not None:
            self._since_fork[0].close()
        _for_all(Table.close, *self.natives())


class _Columns(Source):
    def __init__(self, whole: Source, table: Table) -> None:
        super().__init__(table, whole.framework, whole.device)
        self.staged_through_torch = whole.staged_through_torch
        self._whole = weakref.proxy(whole)

    def _fix_in_place(self) -> None:
        self._whole._fix_in_place()


def _for_all(action: Callable[[Table], None], first: Table, *rest: Table) -> None:
    """Calls `action` on every table, even after an error.

    `ExitStack` would leave a reference cycle that keeps the table pinned.
    """
    try:
        action(first)
    finally:
        if rest:
            _for_all(action, *rest)


def _watch_all_in_child() -> None:
    for source in list(by_number.values()):
        source.watch_in_child()


os.register_at_fork(after_in_child=_watch_all_in_child)


@atexit.register
def _find_unseen_bad_ids() -> None:
    """Makes the program exit with a failure if a device met a bad id that was never raised."""
    for source in list(by_number.values()):
        try:
            with contextlib.suppress(DeviceError):
                if hasattr(source, "native") and not source.native.is_closed():
                    source.native.synchronize()
        except (IndexError, OffsetError) as unseen:
            _native.fail_at_exit(str(unseen))


def pieces_of(rows: int, row_bytes: int) -> list[slice]:
    """Cuts `range(rows)` into slices that are each quick to copy."""
    step = max(1, _PIECE_BYTES // row_bytes if row_bytes else rows)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
