"""Arrow data in memory, through Arrow's PyCapsule interface."""

from typing import Any

import numpy as np

from . import _native
from ._native import Table


def is_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__")


def is_only_arrow(data: Any) -> bool:
    """Whether to wrap `data` as Arrow. Not for pandas, whose Arrow export would copy."""
    return is_arrow(data) and not type(data).__module__.startswith("pandas")


def with_names_of(data: Any, table: Table) -> Table:
    """`table`, which has the values of `data`, with its columns' names if that is a pandas frame."""
    if not (is_arrow(data) and hasattr(data, "columns")) or is_only_arrow(data):
        return table
    _refuse_rounded_integers(data, table.layout()[1])
    return _native.with_column_names(table, [str(name) for name in data.columns])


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


def table_of(data: Any, options: dict[str, Any]) -> Table:
    # pandas exports NaN as null. A frame's metadata says that it is from pandas, but a series has none.
    is_series = type(data).__module__.startswith("pandas") and hasattr(data, "dtype")
    if is_series and data.dtype.kind == "f" and "fill_integer" not in options:
        options = {"fill": float("nan"), **options}
    if hasattr(data, "__arrow_c_array__"):
        schema, array = data.__arrow_c_array__()
        return _native.from_arrow(schema, array, options)
    return _native.from_arrow_stream(data.__arrow_c_stream__(), options)


class ArrowRows:
    """Gathered rows, which one Arrow consumer can take."""

    def __init__(self, capsules: tuple[object, object]) -> None:
        self._capsules = [capsules]

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        if not self._capsules:
            raise ValueError("these rows have been taken by another Arrow consumer")
        return self._capsules.pop()


def adopt(capsules: tuple[object, object]) -> Any:
    """The rows as pyarrow's array, where that is installed."""
    try:
        import pyarrow
    except ImportError:
        return ArrowRows(capsules)
    return pyarrow.array(ArrowRows(capsules))
