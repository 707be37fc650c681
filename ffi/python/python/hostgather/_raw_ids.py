"""Raw ids from lists, NumPy, pandas, Arrow and the frameworks, with no value changed."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _arrow, _frameworks
from ._arrays import deliver
from ._frameworks import NUMPY
from ._frameworks.numpy import as_array
from ._native import Array, Raw

Shape = tuple[int, ...]


class Given:
    """A caller's raw ids on the host, with their shape, framework and device for the result."""

    def __init__(self, ids: Any) -> None:
        self._framework = framework = NUMPY if _arrow.is_arrow(ids) else _frameworks.of(ids)
        self._device = framework.device_of(ids)
        if framework is NUMPY:
            self.raw, self.shape = _from_host(ids)
        else:
            memory = framework.to_host(ids)
            self.raw, self.shape = Raw.of_array(memory), memory.shape

    def like_ids(self, rows: Array) -> Any:
        """A number for each id, in the ids' shape and framework and on their device."""
        if self._framework is NUMPY:
            return NUMPY.adopt(rows).reshape(self.shape)[()]
        return deliver(rows, self._framework, self._device)


def raw_ids(ids: Any) -> Raw:
    """One id for each row of a table."""
    given = Given(ids)
    if len(given.shape) != 1:
        raise ValueError(f"the ids must be a list or 1-D, not of shape {given.shape}")
    return given.raw


def _from_host(ids: Any) -> tuple[Raw, Shape]:
    if type(ids).__module__.partition(".")[0] == "pandas":
        ids = _from_pandas(ids)
    if _arrow.is_arrow(ids) and importlib.util.find_spec("pyarrow"):
        return _from_arrow(ids)
    if isinstance(ids, range) or hasattr(ids, "__array__") or hasattr(ids, "__dlpack__"):
        array = as_array(ids)
    else:
        if isinstance(ids, Iterable) and not isinstance(ids, (str, bytes)):
            ids = ids if type(ids) is list else list(ids)
            if not ids or not isinstance(ids[0], Iterable) or isinstance(ids[0], (str, bytes)):
                return Raw.of_list(ids), (len(ids),)
        # Left to choose a type, NumPy would turn [7, "a"] into text and [-1, 2**63] into floats.
        array = np.array(ids, object)
    if np.ma.is_masked(ids):
        raise _missing(np.ma.getmaskarray(ids))
    if array.dtype.kind in "iu":
        return Raw.of_array(NUMPY.to_host(array)), array.shape
    if array.dtype.kind in "OSUT" or array.size == 0:
        return Raw.of_list(array.ravel().tolist()), array.shape
    raise TypeError(f"ids are integers or text, not {array.dtype}")


def _from_pandas(ids: Any) -> Any:
    if ids.ndim == 1 and getattr(ids, "nlevels", 1) == 1:
        if (is_missing := np.asarray(ids.isna())).any():
            raise _missing(is_missing)
        if getattr(ids.dtype, "storage", None) == "pyarrow":
            return getattr(ids, "array", ids).__arrow_array__()
    elif ids.ndim == 2 and ids.dtypes.nunique() > 1:
        return ids.to_numpy(object)
    return np.asarray(ids)


def _from_arrow(ids: Any) -> tuple[Raw, Shape]:
    import pyarrow as pa

    column = pa.chunked_array([pa.array(ids)] if hasattr(ids, "__arrow_c_array__") else ids)
    is_coded = pa.types.is_dictionary(column.type)
    kind = _plain(pa, column.type.value_type if is_coded else column.type)
    parts = [
        part.dictionary.cast(kind).take(part.indices) if is_coded else part.cast(kind)
        for part in column.chunks
    ]
    column = parts[0] if len(parts) == 1 else pa.chunked_array(parts, kind).combine_chunks()
    if column.null_count:
        raise _missing(np.asarray(column.is_null()))
    if pa.types.is_integer(column.type) or len(column) == 0:
        return _from_host(np.asarray(column))
    _, offsets, text = column.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return Raw.of_packed(offsets, np.frombuffer(text or b"", np.uint8)), (len(column),)


def _plain(pa: Any, kind: Any) -> Any:
    """The Arrow type to read ids as: their own integers, or the one layout for all text."""
    if pa.types.is_integer(kind) or pa.types.is_null(kind):
        return kind
    if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        return pa.large_binary()
    raise TypeError(f"ids are one column of integers or text, not {kind}")


def _missing(is_missing: Any) -> ValueError:
    return ValueError(f"the id at position {np.argmax(is_missing)} is missing")
