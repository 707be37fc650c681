"""Arrow data in memory, through Arrow's PyCapsule interface."""

from typing import Any

from . import _native
from ._native import Table


def is_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__")


def is_only_arrow(data: Any) -> bool:
    """Whether to wrap `data` as Arrow. Not for pandas, whose Arrow export would copy."""
    return is_arrow(data) and not type(data).__module__.startswith("pandas")


def is_mixed_frame(data: Any) -> bool:
    """Whether `data` is a pandas frame whose columns share no NumPy type, as numbers and booleans."""
    is_frame = is_arrow(data) and hasattr(data, "iloc") and data.ndim == 2
    # Beside numbers, times would lose their unit.
    if not is_frame or any(dtype.kind in "mM" for dtype in data.dtypes):
        return False
    return bool(data.iloc[:0].to_numpy().dtype == object)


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
