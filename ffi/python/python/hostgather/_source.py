"""What a `UnifiedTensor` reads from: a native table, and the tensor that it must keep up with."""

import contextlib
import math
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _arrow, _devices, _frameworks, _native, _options
from ._errors import warn_of_fallback
from ._frameworks import NUMPY, Framework
from ._frameworks.numpy import as_array, as_bits, dtype_named, name_of
from ._native import Array, Table

_MOST_COLUMN_VIEWS = 16
# Python sees Ctrl-C between pieces.
_PIECE_BYTES = 64 << 20
_REMEDY = "pass copy=True to make a contiguous table that the library owns"


class Source:
    """A native table, with the facts about it that are needed on every call."""

    def __init__(self, table: Table, framework: Framework, device: str) -> None:
        self.framework = framework
        self.device = device
        self.staged_through_torch: dict[str, str] = {}
        self._use(table)

    def _use(self, table: Table) -> None:
        shape, self.dtype, self.element_size, self.encoding = table.layout()
        self.native, self.shape, self.has_views = table, tuple(shape), table.has_views()
        self.column_views: dict[tuple[int, int], Table] = {}
        # Set if `Table.take` alone can serve NumPy ids.
        self.plain_dtype: np.dtype[Any] | None = None
        if self.framework is NUMPY and 0 not in self.shape:
            with contextlib.suppress(ImportError):
                self.plain_dtype = dtype_named(self.dtype)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.element_size

    def rows(self, ids: Any) -> Array:
        """Gathers on the CPU, by NumPy ids."""
        request = "cpu", "raise", None, None, None, 0, False
        rows = self.table().gather(NUMPY.to_host(ids), request)
        assert rows is not None
        return rows

    def table(self) -> Table:
        """The native table, brought up to date. Every call starts here."""
        return self.native

    def columns(self, start: int, stop: int) -> Table | None:
        """A table of those columns alone. Each is kept, since mapping one calls the driver."""
        table, views = self.table(), self.column_views
        if (start, stop) == (0, self.shape[1]):
            return table
        if self.has_views and (start, stop) not in views and len(views) < _MOST_COLUMN_VIEWS:
            views.setdefault((start, stop), table.columns(start, stop))
        return views.get((start, stop))

    def cache(self, device: str, nbytes: int, scores: Array | None) -> int:
        return _native.cache(self.table(), device, nbytes, scores)

    def set_plan(self, device: str, plan: str) -> None:
        _native.set_plan(self.table(), device, plan)

    def to(self, device: str) -> "Source":
        return Source(self.table().to(_devices.mapped_for(device)), self.framework, device)

    def synchronize(self) -> None:
        _for_all(Table.synchronize, self.table(), *self.column_views.values())

    def close(self) -> None:
        _for_all(Table.close, self.native, *self.column_views.values())


def _for_all(action: Callable[[Table], None], first: Table, *rest: Table) -> None:
    """Goes on after an error. `ExitStack` would leave a cycle that keeps the table pinned."""
    try:
        action(first)
    finally:
        if rest:
            _for_all(action, *rest)


class TorchSource(Source):
    """A wrapped torch tensor, whose storage torch may move at any time between calls."""

    def __init__(self, tensor: Any, device: str) -> None:
        self.tensor = tensor
        self._process = os.getpid()
        self._unraised: Exception | None = None
        # By device, to be set again after a move.
        self._caches: dict[str, tuple[int, Array | None]] = {}
        self._plans: dict[str, str] = {}
        self._place: object = _place_of(tensor)
        super().__init__(_borrow_torch(tensor, device), _frameworks.of(tensor), device)
        _followers.add(self)

    def has_moved(self) -> bool:
        return self.tensor is not None and _place_of(self.tensor) != self._place

    def release(self) -> None:
        """Drains and unpins. The next call pins again, and raises what this found."""
        self._place = None
        try:
            super().close()
        except IndexError as bad_id:
            self._unraised = bad_id

    def _raise_unraised(self) -> None:
        error, self._unraised = self._unraised, None
        if error is not None:
            raise error

    def table(self) -> Table:
        if self.has_moved():
            self.release()
            place = _place_of(self.tensor)
            # A forked child cannot use the driver.
            is_own = os.getpid() == self._process
            self._use(_borrow_torch(self.tensor, self.device if is_own else "cpu"))
            self._place = place
            if is_own:
                self._restore_settings()
            self._raise_unraised()
        return self.native

    def _restore_settings(self) -> None:
        for device, plan in self._plans.items():
            _native.set_plan(self.native, device, plan)
        for device, (nbytes, scores) in list(self._caches.items()):
            if scores is None or scores.shape[:1] == self.shape[:1]:
                _native.cache(self.native, device, nbytes, scores)
                continue
            del self._caches[device]
            warn_of_fallback(
                f"the cache on {device} is gone: its scores are for {scores.shape[0]} rows, and the "
                f"wrapped tensor now has {self.shape[0]}; call cache() again"
            )

    def cache(self, device: str, nbytes: int, scores: Array | None) -> int:
        rows = super().cache(device, nbytes, scores)
        self._caches.pop(device, None)
        if rows:
            self._caches[device] = nbytes, scores and scores.copy_to("cpu")
        return rows

    def set_plan(self, device: str, plan: str) -> None:
        super().set_plan(device, plan)
        self._plans[device] = plan

    def to(self, device: str) -> Source:
        self.table().layout()  # refuses if closed
        return TorchSource(self.tensor, device)

    def close(self) -> None:
        self.release()
        self.tensor = None
        self._raise_unraised()


_followers: "weakref.WeakSet[TorchSource]" = weakref.WeakSet()
# The address of each torch storage that a native table, or a view of one, still points into.
_borrowed: "weakref.WeakKeyDictionary[Array, int]" = weakref.WeakKeyDictionary()


def release_stale_pins() -> None:
    """Must precede each new table. Pins are shared by address, and torch reuses addresses."""
    for source in list(_followers):
        if source.has_moved():
            source.release()


def share(tensor: Any) -> bool:
    """Moves `tensor` to shared memory, unless something could not follow. Returns whether it is there.

    No pin and no kernel is left on the old pages. A loader or an exported view would go on reading
    them.
    """
    if tensor.is_shared():
        return True
    address = tensor.untyped_storage().data_ptr()
    for source in list(_followers):
        if source.tensor is not None and source.tensor.untyped_storage().data_ptr() == address:
            source.release()
    if address in _borrowed.values():
        return False
    if not tensor.untyped_storage().resizable():
        warn_of_fallback(
            "the wrapped tensor is copied to shared memory for the other process, which parts it from "
            "any NumPy array or file that it has memory in common with; call share_memory_() first"
        )
    tensor.share_memory_()
    return True


def _place_of(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.shape, tensor.stride()


def _borrow(array: Array, storage: Array, device: str) -> Table:
    if array.shape and not array.has_contiguous_rows():
        raise ValueError(f"the input's rows are not contiguous; {_REMEDY}")
    release_stale_pins()
    return _native.borrow(array, storage, _devices.mapped_for(device))


def _borrow_torch(tensor: Any, device: str) -> Table:
    torch, framework = sys.modules["torch"], _frameworks.of(tensor)
    if not tensor.is_cpu:
        raise ValueError(f"the wrapped tensor has moved to {tensor.device}")
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    whole = framework.borrow(storage)
    _borrowed[whole] = storage.data_ptr()
    return _borrow(framework.borrow(tensor), whole, device)


def _storage_of(array: Any) -> Array:
    """The widest array known to contain `array`. A pin on less would break copies of the rest."""
    widest = base = array
    while isinstance(base := base.base, np.ndarray):
        if base.flags.forc and not base.dtype.hasobject:
            widest = base
    if widest.flags.forc:
        widest = np.asarray(widest).ravel(order="K").view(np.uint8)
    return NUMPY.borrow(widest)


def wrap(input: Any, device: str, copy: bool, numa: int | None) -> Source:
    """A source over `input` itself, or over a copy that the library owns."""
    if numa is not None and not copy:
        raise ValueError("numa= places new memory, so it needs copy=True")
    if _arrow.is_only_arrow(input):
        residency = "load" if copy else "auto"
        options = _options.for_opening(_devices.mapped_for(device), residency=residency, numa=numa)
        release_stale_pins()
        return Source(_arrow.table_of(input, options), NUMPY, device)
    framework = _frameworks.of(input)
    if framework is NUMPY and not copy and isinstance(input, list | tuple | range):
        raise TypeError(f"a {type(input).__name__} cannot be wrapped in place; {_REMEDY}")
    if (where := framework.device_of(input)) != "cpu":
        raise ValueError(f"the input must be on the CPU, not on {where}")
    if framework is NUMPY:
        input = as_array(input)
    if copy:
        return Source(copy_of(input, framework, numa), framework, "cpu").to(device)
    if framework.name == "torch":
        if input.is_conj() or input.is_neg():
            raise ValueError(f"the input is a conjugate or negated view; {_REMEDY}")
        return TorchSource(input, device)
    if framework is NUMPY and not input.dtype.isnative:
        raise ValueError(f"the input is not in the host's byte order; {_REMEDY}")
    array = framework.borrow(input)
    storage = _storage_of(input) if framework is NUMPY else array
    array = array.reinterpret(array.dtype, framework.has_mutable_arrays)
    return Source(_borrow(array, storage, device), framework, device)


def allocate(shape: tuple[int, ...], dtype: str, numa: int | None) -> Table:
    """A table of zeros that the library owns."""
    if any(length < 0 for length in shape):
        raise ValueError(f"the shape {shape} has a negative length")
    release_stale_pins()
    return _native.zeros(shape, dtype, numa)


def pieces_of(rows: int, row_bytes: int) -> list[slice]:
    """Ranges of that many rows, each quick to copy."""
    step = max(1, _PIECE_BYTES // row_bytes if row_bytes else rows)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def copy_of(input: Any, framework: Framework, numa: int | None) -> Table:
    """A contiguous copy that the library owns, made a piece at a time."""
    if input.ndim == 0:
        raise ValueError("a table needs at least one axis, to count its rows")
    dtype = name_of(input.dtype) if framework is NUMPY else framework.to_host(input[:0]).dtype
    table = allocate(tuple(input.shape), dtype, numa)
    rows = as_bits(table.memory())
    for piece in pieces_of(len(rows), rows[:1].nbytes):
        rows[piece] = as_bits(framework.to_host(input[piece]))
    return table
