"""`UnifiedTensor`, the public face of a table. Each method hands its arguments on as they are."""

from __future__ import annotations

import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike, NDArray

from . import (
    _arrow,
    _devices,
    _forking,
    _frameworks,
    _indexing,
    _native,
    _sharing,
    _wrapping,
    _writing,
)
from ._arrays import integers
from ._frameworks import NUMPY
from ._frameworks.numpy import as_bits, from_bits
from ._ids import IdMap, native_of
from ._raw_ids import Given
from ._source import Source
from ._tracing import imported_torch, is_compiling, outside_graph

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["UnifiedTensor"]

_forking.register()
_sharing.register()


class UnifiedTensor:
    """A table in host memory whose rows can be read from the host and from any device.

    `feats[ids]` is read by the GPU that holds the ids, or by the CPU if they are on the host. Rows
    come back in the ids' framework, or in the input's for NumPy and plain Python ids.

    Args:
        input: A torch, NumPy, JAX or DLPack array on the CPU whose rows are contiguous. It is
            pinned in place, and writes go through to it. Or Arrow data, which is read-only, and is
            copied unless it is one column in one chunk.
        device: The device to map the table for now. Others get it when they first need it.
        copy: Copy the input, whatever its layout, into huge pages that the library owns and can
            hand to child processes.
        numa: The NUMA node for that copy. By default it is spread over all of them.

    Raises:
        ValueError: The input is not on the CPU, or its rows are not contiguous.
        DeviceError: The device is missing.
    """

    __module__ = "hostgather"

    def __init__(
        self, input: Any, device: Any = None, *, copy: bool = False, numa: int | None = None
    ) -> None:
        self._source = _wrapping.wrap(input, _devices.name_of(device), copy, numa)

    @classmethod
    def _over(cls, source: Source) -> Self:
        tensor = cls.__new__(cls)
        tensor._source = source
        return tensor

    def __getstate__(self) -> Source:
        return self._source

    def __setstate__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        """What the input's own framework gives for `key`, on the device where the key is."""
        if type(key) is not ndarray and is_compiling():
            from . import _compile

            return _compile.read(self._source, key)
        rows = self._source.index(key)
        return outside_graph(_indexing.read, self._source, key) if rows is None else rows

    def gather(
        self,
        ids: Any,
        *,
        out: Any = None,
        device: Any = None,
        dtype: Any = None,
        bounds: str = "raise",
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> Any:
        """The rows that `ids` name, in the ids' shape followed by a row's.

        A gather with device ids, from a table that is already mapped, can be captured in a CUDA
        graph. Keep its ids, its rows and the table until the last replay, and write only between
        replays.

        Args:
            ids: Integers of any width and shape; never a mask.
            out: An array to fill and return, on any device.
            device: Where the rows go. By default, where the ids are.
            dtype: Another float type for the rows, converted in the same pass as torch does.
            bounds: "raise" takes -N to N-1, "strict" takes 0 to N-1, "zero" gives zeros for an id
                outside 0 to N-1, and "remainder" takes each id modulo N.
            route: Demands "cpu", "direct", "split" or "staged". With "direct" a fall-back is an
                error. With "split" the CPU gathers a share of the rows beside the kernel.
            max_sms: The most multiprocessors that the kernel may occupy.
            stream: A stream or its handle, in place of the framework's current one. It first waits
                for the current one.
            check: Wait for the kernel, so that this call raises a bad device id.

        Raises:
            IndexError: An id is out of range. One on a device gives zeros and is raised once,
                later: by `check`, `synchronize`, `close`, a save, or a later call on that stream or
                on the host. If none of those comes, the program ends with it.
        """
        options = device, dtype, bounds, route, max_sms, stream, check
        if type(ids) is not ndarray and is_compiling():
            from . import _compile

            return _compile.gather(self._source, ids, out, options)
        return self._source.gather(ids, out, options)

    def gather_arrow(self, ids: Any, *, dtype: Any = None, bounds: str = "raise") -> Any:
        """Rows gathered on the host, as an Arrow array that nothing is copied into.

        Each axis after the first is a fixed-size list. It is a `pyarrow.Array` or, where pyarrow
        is not installed, an object that one Arrow consumer can take, such as `polars.Series`.
        """
        options = "cpu", dtype, bounds, None, None, None, False
        return _arrow.adopt(_native.gather_arrow(self._source, ids, options))

    def prefetch(self, ids: Any, *, bounds: str = "raise") -> None:
        """Says which ids a gather will want soon, and returns at once.

        A table on disk reads their rows into its cache in the background. Others do nothing. Bad
        ids and failed reads are left for the gather to report.
        """
        table = self._source.table()
        # Bringing device ids to the host would wait for their stream.
        if not self._source.has_views:
            table.prefetch(integers(ids), bounds)

    def gather_pooled(
        self,
        ids: Any,
        offsets: Any = None,
        *,
        mode: str = "sum",
        weights: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out: Any = None,
        device: Any = None,
        dtype: Any = None,
        bounds: str = "raise",
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> Any:
        """One row for each bag of ids, as torch's `embedding_bag` gives. No gradient is recorded.

        The bags' own rows are never stored. They are added in the order of their ids, in float32 or
        in a float64 table's own type, so every route gives the same bits. The result has the
        table's type, or float32 for a table of float8. An empty bag gives zeros.

        The options from `out` on are those of `gather`. To capture the call in a CUDA graph, have
        every array on the device.

        Args:
            ids: 1-D ids with `offsets`. Without them, 2-D ids or more, whose last axis is a bag.
            offsets: Where each bag starts among the ids. The first is 0, and they never fall.
            mode: "sum", "mean" or "max".
            weights: For "sum", a float for each id, by which its row is multiplied.
            include_last_offset: Whether `offsets` ends with the number of ids.
            padding_idx: A row that bags leave out, also from the count that a mean divides by. An
                id that `bounds="zero"` turns into zeros does count.

        Raises:
            IndexError: An id is out of range, as a negative one is.
            ValueError: The offsets fall or do not end with the ids. On a device such a bag gives
                zeros, and the error is raised later, as a bad id is.
        """
        pooling = offsets, mode, weights, include_last_offset, padding_idx
        options = device, dtype, bounds, route, max_sms, stream, check
        if is_compiling():
            from . import _compile

            return _compile.gather_pooled(self._source, ids, pooling, out, options)
        return self._source.gather_pooled(ids, pooling, out, options)

    @property
    def id_map(self) -> IdMap | None:
        """The raw ids of the rows, if the table has them. Extending it leaves the table's as it is."""
        native, _ = _native.id_maps(self._source.table())
        return None if native is None else IdMap._over(native)

    @property
    def categories(self) -> IdMap | None:
        """The labels of a table of category codes, as in `table.categories.to_ids(codes)`."""
        _, native = _native.id_maps(self._source.table())
        return None if native is None else IdMap._over(native)

    def with_id_map(self, id_map: IdMap) -> Self:
        """A table over the same bytes, whose rows `id_map` names. Its caches and plans are its own.

        Raises:
            ValueError: The map does not have an id for each row.
        """
        source = self._source.to(self._source.device)
        _, categories = _native.id_maps(source.table())
        source.attach((native_of(id_map).copy(), categories))
        return self._over(source)

    def lookup(
        self,
        raw: Any,
        *,
        missing: str = "raise",
        out: Any = None,
        device: Any = None,
        dtype: Any = None,
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> Any:
        """The rows that raw ids name: `gather`, through the table's `id_map`.

        The map is on the host, so ids on a GPU are copied there first, which waits for their stream
        and cannot be captured in a CUDA graph. The other options are those of `gather`.

        Args:
            raw: Integers or text in any shape, as `IdMap.to_rows` takes them.
            missing: "zero" gives a row of zeros for an unknown id.

        Raises:
            KeyError: An id is unknown. It is raised at once, on any device.
            ValueError: The table has no raw ids.
        """
        if missing not in ("raise", "zero"):
            raise ValueError(f'missing must be "raise" or "zero", not {missing!r}')
        options = device, dtype, missing, route, max_sms, stream, check
        return outside_graph(_lookup, self._source, raw, missing, out, options)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Writes through to the input, after queued gathers. With a bad id no row changes.

        Whole rows on a device are written from there, on the current stream. The call waits for
        that only if the table wraps an array or has a view, in which the rows could be read.
        """
        outside_graph(_writing.write, self._source, key, value)

    def index_add_(
        self,
        ids: Any,
        rows: Any,
        *,
        bounds: str = "raise",
        route: str | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> Self:
        """Adds `rows` to the rows that `ids` name. Repeated ids all count.

        `rows` has the table's type, or float32 for a table of float16 or bfloat16. An id's repeats
        are summed in at least float32. Rows on a device are added from there, in no fixed order, so
        the last bits may differ from the CPU's. The options are `gather`'s, but a negative id is a
        bad one. With a bad id no row changes, and "zero" skips it.
        """
        options = None, None, bounds, route, None, stream, check
        outside_graph(_writing.index_add, self._source, ids, rows, options)
        return self

    def _device_or_own(self, device: Any) -> str:
        """Whose cache or plan is meant. A host-only table's is the first device to have used it."""
        name = self._source.device if device is None else _devices.name_of(device)
        if device is None and name == "cpu":
            name = next(
                (entry["device"] for entry in self._source.table().info()["mappings"]), name
            )
        return _devices.mapped_for(name)

    def cache(self, nbytes: int, *, scores: Any = None, device: Any = None) -> int:
        """Keeps the rows with the highest scores in a device's memory, and returns how many.

        Calling it again replaces the cache. The library's writes and torch's in-place ones keep it
        up to date; see `refresh` for the rest. The host has no cache, nor has a device that takes
        the staged route.

        Args:
            nbytes: The budget, which includes a quarter of a byte for each row of the table.
            scores: A number for each row, such as its degree. By default the first rows are kept.
            device: By default, the table's.
        """
        if operator.index(nbytes) < 0:
            raise ValueError(f"the budget {nbytes} is negative")
        scores = None if scores is None else _frameworks.of(scores).to_host(scores)
        return self._source.cache(self._device_or_own(device), min(nbytes, sys.maxsize), scores)

    def refresh(self) -> None:
        """Reads the cached rows again, after a write that leaves no trace for the library to find.

        That is one by NumPy or another process, or by torch through `.data`, `from_dlpack` or an
        inference tensor.
        """
        self._source.refresh()

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """What gathers have brought to devices. It waits for them, and `reset` starts again at zero.

        The keys are `rows`, `merged_rows` (repeats that were read once), `cache_hits`, `hit_rate`,
        `cpu_rows` (those that the CPU read) and `link_bytes`.
        """
        self._source.table()
        return _native.stats(self._source.natives(), bool(reset))

    def quantize(self, encoding: str = "int8-rowwise") -> Self:
        """A new table of about a byte an element, each within half a step of its row's scale.

        It reports float32 and gathers as any float. It takes no writes and has no views.
        """
        source = self._source
        table = _native.quantize(source.table(), encoding)
        return self._over(Source(table, source.framework, source.device))

    def tune(
        self,
        ids: Any,
        *,
        device: Any = None,
        dtype: Any = None,
        bounds: str = "raise",
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Times plans for gathering a typical batch of `ids` to a device, and keeps the fastest.

        The options are `gather`'s, and for host ids `device` is by default the table's. The fastest
        plan may take the whole GPU; `max_sms` leaves room for training. The keys of the result are
        `plan` and `trials`, a list with the keys `plan` and `seconds`.
        """
        if device is None and _frameworks.of(ids).device_of(ids) == "cpu":
            device = self._device_or_own(None)
        options = device, dtype, bounds, route, max_sms, stream, False
        tuned_for, plan, trials = _native.tune(self._source, ids, options)
        self._source.set_plan(tuned_for, plan)
        return {"plan": plan, "trials": [{"plan": p, "seconds": seconds} for p, seconds in trials]}

    def plan(self, *, device: Any = None) -> str:
        """How gathers to `device`, by default the table's, are run: text for `set_plan`.

        It includes what has been measured for the last kind of batch.
        """
        return _native.plan(self._source.table(), self._device_or_own(device))

    def set_plan(self, plan: str, *, device: Any = None) -> None:
        """Uses a plan that `tune` found earlier, or "auto". Every plan gives the same rows."""
        self._source.set_plan(self._device_or_own(device), plan)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, followed by the shape of one."""
        source = self._source
        if not is_compiling():
            source.table()
        if source.framework.name == "torch":
            return imported_torch().Size(source.shape)  # type: ignore[no-any-return]
        return source.shape

    @property
    def dtype(self) -> Any:
        """The type of the elements, as the input's framework has it."""
        return self._source.framework.dtype(self._source.dtype)

    @property
    def device(self) -> Any:
        """The device that the table was made for: a `torch.device` for a torch input, else a name."""
        return self._source.framework.device(self._source.device)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all rows in bytes."""
        return math.prod(self.shape) * self.element_size()

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def element_size(self) -> int:
        """The size of one element in bytes."""
        return self._source.element_size

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        source = self._source
        return (
            f"UnifiedTensor(shape={source.shape}, dtype={source.dtype}, device='{source.device}')"
        )

    def info(self) -> dict[str, Any]:
        """Where the table lives and how each device reads it.

        The keys are `backing`, `writable`, `encoding`, `huge_page_bytes`, `disk` and `mappings`, a
        list with the keys `device`, `route`, `pinning`, `fallback_reason`, `declined` (operations
        left to the CPU), `cached_rows` and `cache_bytes`.
        """
        info = self._source.table().info()
        info["mappings"] += [
            {"device": device, "route": "staged", "pinning": None, "fallback_reason": reason}
            | {"declined": [], "cached_rows": 0, "cache_bytes": 0}
            for device, reason in self._source.staged_through_torch.items()
        ]
        return info

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An operator would turn a TypeError into "unsupported operand".
        raise RuntimeError(
            "a UnifiedTensor is not a torch.Tensor: take its rows first, as in feats[ids], or, for "
            "Data(x=...) and g.ndata, wrap it with hostgather.torch.as_tensor"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A view of the table, once devices have finished with it."""
        view: NDArray[Any] = NUMPY.adopt(self._source.export())
        converts = dtype is not None and np.dtype(dtype) != view.dtype
        if converts and copy is False:
            raise ValueError(f"a table of {view.dtype} cannot become {dtype} without a copy")
        return np.array(view, dtype) if converts or copy else view

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The table as a host array. A read-only one is exported only with `copy=True`."""
        try:
            memory = self._source.export()
        except ValueError as no_views:
            if self._source.has_views:
                raise
            raise BufferError(str(no_views)) from None
        if copy:
            memory = from_bits(np.ascontiguousarray(as_bits(memory)), memory.dtype)
        return memory.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        """The host, even when pinned, since torch cannot import DLPack's pinned kind."""
        return 1, 0

    def __copy__(self) -> UnifiedTensor:
        return self._over(self._source.to(self._source.device))

    def to(self, device: Any, *, non_blocking: bool = False) -> UnifiedTensor:
        """The same bytes, mapped for `device`. Nothing is copied, so `non_blocking` is unused."""
        name = _devices.name_of(device)
        return self if name == self._source.device else self._over(self._source.to(name))

    def synchronize(self) -> None:
        """Waits until no device is using the table, and raises a bad id that one has met."""
        self._source.synchronize()

    def flush(self) -> None:
        """Synchronises, and waits until the writes to a file opened with `writable=True` are on disk."""
        self._source.table().flush()

    def close(self) -> None:
        """Waits for devices, unpins the table, and raises any pending bad id."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()


def _lookup(source: Source, raw: Any, missing: str, out: Any, options: tuple[Any, ...]) -> Any:
    given = Given(raw)
    rows = given.like_ids(_native.rows_of(source.table(), given.raw, missing))
    return source.gather(rows, out, options)
