"""Making a source from an input: in place, or as a copy that the library owns."""

import contextlib
from typing import Any

import numpy as np

from . import _arrow, _devices, _frameworks, _native, _options
from ._borrowing import REMEDY, TorchSource, borrow
from ._column_names import with_names_of
from ._errors import warn_of_fallback
from ._frameworks import NUMPY, Framework
from ._frameworks.numpy import as_array, as_bits, name_of
from ._native import Array, Table
from ._source import Source, pieces_of


def _storage_of(array: Any) -> Array:
    """The widest array known to contain `array`. CUDA cannot copy one that is partly pinned."""
    widest = base = array
    while isinstance(base := base.base, np.ndarray):
        if base.flags.forc and not base.dtype.hasobject:
            widest = base
    if widest.flags.forc:
        widest = np.asarray(widest).ravel(order="K").view(np.uint8)
    return NUMPY.borrow(widest)


def _view_of(input: Any) -> Any:
    """`input` as a NumPy array over its own memory, or None if it can only be copied."""
    if isinstance(input, np.ndarray) or not hasattr(input, "__array__"):
        view = as_array(input)
        return None if view.flags.owndata and not isinstance(input, np.ndarray) else view
    try:
        # The protocol had no way to refuse a copy before NumPy 2.
        with contextlib.suppress(TypeError):
            input.__array__(copy=False)
    except ValueError:
        return None
    view = as_array(input)
    return view if view.size == 0 or np.may_share_memory(view, as_array(input)) else None


def wrap(input: Any, device: str, copy: bool, numa: int | None) -> Source:
    """A source over `input` itself, or over a copy that the library owns."""
    if numa is not None and not copy:
        raise ValueError("numa= places new memory, so it needs copy=True")
    if _arrow.is_only_arrow(input):
        residency = "load" if copy else "auto"
        options = _options.for_opening(_devices.mapped_for(device), residency=residency, numa=numa)
        return Source(_arrow.table_of(input, options), NUMPY, device)
    framework, given = _frameworks.of(input), input
    if framework is NUMPY and not copy and isinstance(input, list | tuple | range):
        raise TypeError(f"a {type(input).__name__} cannot be wrapped in place; {REMEDY}")
    if (where := framework.device_of(input)) != "cpu":
        raise ValueError(f"the input must be on the CPU, not on {where}")
    if copy:
        table = with_names_of(input, copy_of(input, framework, numa))
        return Source(table, framework, "cpu").to(device)
    if framework is NUMPY:
        if (view := _view_of(input)) is None:
            warn_of_fallback(
                f"a {type(input).__name__} has no memory to wrap in place, so the table is a "
                "read-only copy; pass copy=True for one that takes writes"
            )
            table = _native.as_stored(copy_of(input, framework, None))
            return Source(with_names_of(input, table), framework, "cpu").to(device)
        input = view
    if framework.name == "torch":
        if input.is_conj() or input.is_neg():
            raise ValueError(f"the input is a conjugate or negated view; {REMEDY}")
        return TorchSource(input, device)
    if framework is NUMPY and not input.dtype.isnative:
        raise ValueError(f"the input is not in the host's byte order; {REMEDY}")
    array = framework.borrow(input)
    storage = _storage_of(input) if framework is NUMPY else array
    array = array.reinterpret(array.dtype, framework.has_mutable_arrays)
    return Source(with_names_of(given, borrow(array, storage, device)), framework, device)


def allocate(shape: tuple[int, ...], dtype: str, numa: int | None) -> Table:
    """A table of zeros that the library owns."""
    if any(length < 0 for length in shape):
        raise ValueError(f"the shape {shape} has a negative length")
    return _native.zeros(shape, dtype, numa)


def _can_be_read_in_pieces(input: Any) -> bool:
    """Whether `input` is sliced as an array is, like an h5py or a Zarr data set."""
    has_layout = isinstance(getattr(input, "dtype", None), np.dtype) and hasattr(input, "ndim")
    return has_layout and hasattr(input, "chunks") and hasattr(input, "__getitem__")


def copy_of(input: Any, framework: Framework, numa: int | None) -> Table:
    """A contiguous copy that the library owns, made a piece at a time."""
    if isinstance(source := getattr(input, "_source", None), Source):
        _native.verify_checksums(source.table())
    if framework is NUMPY and not _can_be_read_in_pieces(input):
        input = as_array(input)
    if input.ndim == 0:
        raise ValueError("a table needs at least one axis, to count its rows")
    dtype = name_of(input.dtype) if framework is NUMPY else framework.to_host(input[:0]).dtype
    table = allocate(tuple(input.shape), dtype, numa)
    rows = as_bits(table.memory())
    for piece in pieces_of(len(rows), rows[:1].nbytes):
        rows[piece] = as_bits(framework.to_host(input[piece]))
    return table
