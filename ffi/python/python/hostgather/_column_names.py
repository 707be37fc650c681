"""The names of columns, which keep the values of a data frame from going to the wrong ones."""

from typing import Any

import numpy as np

from . import _native
from ._arrow import is_arrow
from ._native import Table
from ._source import Source


def _names_and_unit(data: Any) -> tuple[list[str], str | None]:
    if isinstance(source := getattr(data, "_source", None), Source):
        return _native.names_and_unit(source.table())
    if not is_arrow(data):
        return [], None
    # pyarrow's `columns` are arrays, and those of pandas and Polars are names.
    for attribute in ("column_names", "columns"):
        if hasattr(type(data), attribute):
            return [str(name) for name in getattr(data, attribute)], None
    return [], None


def with_names_of(data: Any, table: Table) -> Table:
    """`table`, which has the values of `data`, with the names that a frame or a table gives them."""
    names, unit = _names_and_unit(data)
    if names and hasattr(data, "iloc"):
        _refuse_rounded_integers(data, table.layout()[1])
    return _native.with_names_and_unit(table, names, unit) if names or unit else table


def _refuse_rounded_integers(frame: Any, dtype: str) -> None:
    """pandas makes floats of a frame's integers if its columns share no integer type."""
    if dtype != "float64":
        return
    for at, own in enumerate(frame.dtypes):
        if own.kind in "iu":
            values = np.asarray(frame.iloc[:, at])
            large = values[np.abs(values.astype(np.float64)) >= 2**53].tolist()
            if rounded := next((value for value in large if float(value) != value), None):
                raise ValueError(
                    f"column {frame.columns[at]!r} has {rounded}, which float64 would round; "
                    "make that column a table of its own"
                )


def check_written(source: Source, key: Any, value: Any) -> None:
    """Raises if `value` names other columns than those that `key` picks, or another unit of time."""
    if not (is_arrow(value) or hasattr(value, "_source")):
        return
    own, own_unit = _native.names_and_unit(source.table())
    names, unit = _names_and_unit(value)
    if isinstance(key, tuple) and len(key) > 1 and key[-1] is not Ellipsis:
        is_plain = len(key) == 2 and key[1] is not None and source.shape[1:] == (len(own),)
        own = np.ravel(np.array(own)[key[1]]).tolist() if is_plain else []
    # A pandas series is one row of a frame if its labels are the columns' names.
    if not names and hasattr(value, "iloc") and len(value) == len(own):
        labels = [str(label) for label in value.index]
        names = labels if value.index.dtype.kind == "O" and set(labels) == set(own) else []
    # A single column cannot be out of order.
    _native.check_same_meaning((own, own_unit), (names if len(names) > 1 else [], unit))
