"""Raw ids, and the rows that they name."""

from __future__ import annotations

import copyreg
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import integers
from ._frameworks import NUMPY
from ._raw_ids import Given, raw_ids

if TYPE_CHECKING:
    from ._store import FeatureStore

__all__ = ["IdMap"]


class IdMap:
    """A map from raw ids to the rows of a table, and back.

    Its ids are all text or all 64-bit integers, and no value is reserved. Text stays text: "007" is
    neither "7" nor 7. Ids come as a list, or from NumPy, pandas, Arrow, torch or JAX. The map is on
    the host, so ids on a GPU are copied there first, which waits for their stream.

    Args:
        raw: The id of each row.

    Raises:
        ValueError: An id is missing, or is repeated; the message names it and both rows.
        TypeError: The ids are floats, or are text and integers mixed.
    """

    __module__ = "hostgather"

    def __init__(self, raw: Any = ()) -> None:
        self._native = _native.IdMap(raw_ids(raw))

    @classmethod
    def _over(cls, native: _native.IdMap) -> IdMap:
        id_map = cls.__new__(cls)
        id_map._native = native
        return id_map

    @classmethod
    def from_values(cls, values: Any) -> IdMap:
        """The map of each distinct value, in order of first appearance."""
        return cls._over(_native.IdMap.from_values(Given(values).raw))

    @classmethod
    def load(cls, store: FeatureStore, name: str) -> IdMap:
        """The map that `save` wrote, or that of the table of this name.

        It is mapped and not read, so it opens at once, and a host's processes share one copy.
        """
        return cls._over(_native.IdMap.load(_native_store(store), name))

    @staticmethod
    def names(store: FeatureStore) -> list[str]:
        """The keys of `store` that are id maps."""
        return _native.IdMap.names(_native_store(store))

    def save(self, store: FeatureStore, name: str) -> None:
        """Saves a copy in `store`, in place of any entry of that name."""
        self._native.save(_native_store(store), name)

    def to_rows(self, raw: Any, default: int | None = None) -> Any:
        """The row of each id, as int64 in the ids' shape, framework and device.

        Args:
            raw: Ids in any shape.
            default: The row of an unknown id. With -1, gather with `bounds="zero"`, or it reads
                the last row.

        Raises:
            KeyError: There is no default and an id is unknown; the message names it.
            TypeError: The ids are text and the map's are integers, or the reverse.
        """
        given = Given(raw)
        default = None if default is None else operator.index(default)
        return given.like_ids(self._native.to_rows(given.raw, default))

    def to_ids(self, rows: Any) -> NDArray[Any]:
        """The id of each row, as a NumPy array of `dtype` in the shape of `rows`.

        Raises:
            IndexError: A row is outside the map, or is negative.
        """
        rows = integers(rows)
        ids = self._native.to_ids(rows)
        array = np.array(ids, object) if isinstance(ids, list) else NUMPY.adopt(ids)
        return array.reshape(rows.shape)[()]

    def extend(self, raw: Any) -> None:
        """Gives the next rows to `raw`, in order.

        Raises:
            ValueError: An id is repeated, or is in the map already. The map is then as it was.
        """
        self._native.extend(raw_ids(raw))

    def add_values(self, values: Any) -> Any:
        """The row of each value, once the new ones have been given the next rows.

        Use it to number a log or a list of edges a batch at a time.
        """
        given = Given(values)
        return given.like_ids(self._native.add_values(given.raw))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the ids in `to_ids`: int64, uint64, or object for text."""
        return np.dtype(self._native.describe()[1] or object)

    @property
    def nbytes(self) -> int:
        """The size of the ids and their index: about 22 bytes an id, plus any text."""
        return self._native.describe()[2]

    def __len__(self) -> int:
        return self._native.describe()[0]

    def __contains__(self, raw_id: object) -> bool:
        try:
            return bool(self.to_rows([raw_id], default=-1) >= 0)
        except (TypeError, ValueError):
            return False

    def __copy__(self) -> IdMap:
        return self._over(self._native.copy())

    def __deepcopy__(self, memo: object) -> IdMap:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_ids(range(len(self))),)

    def __repr__(self) -> str:
        length, dtype, _ = self._native.describe()
        return f"IdMap({length} ids, {dtype or 'text'})"


def _native_store(store: FeatureStore) -> _native.Store:
    native = getattr(store, "_native", None)
    if not isinstance(native, _native.Store):
        raise TypeError(f"store must be a hostgather.FeatureStore, not {type(store).__name__}")
    return native


def native_of(id_map: IdMap) -> _native.IdMap:
    """Stored pickles of tables name this function, so it must keep its name."""
    if not isinstance(id_map, IdMap):
        raise TypeError(f"id_map must be a hostgather.IdMap, not {type(id_map).__name__}")
    return id_map._native


copyreg.pickle(_native.IdMap, lambda native: (native_of, (IdMap._over(native),)))
