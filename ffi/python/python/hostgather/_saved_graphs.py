"""Sending a graph that was loaded from a store to another process, which maps the same files."""

from __future__ import annotations

from typing import Any, NamedTuple

from ._errors import FormatError
from ._store import FeatureStore


class Origin(NamedTuple):
    """The entry that a graph was loaded from."""

    path: str
    name: str
    revision: str | None

    @classmethod
    def of(cls, store: FeatureStore, name: str) -> Origin:
        return cls(store.path, name, store._revisions_of([name])[name][0])

    def open(self) -> FeatureStore | None:
        """Its store, unless the entry has since been replaced or removed."""
        try:
            store = FeatureStore.open(self.path, device="cpu")
        except (OSError, FormatError):
            return None
        return store if Origin.of(store, self.name) == self else None


def for_other_process(graph: Any) -> Any:
    """What `multiprocessing` pickles. `pickle` itself stores the edges."""
    if graph._origin is None or graph._origin.open() is None:
        return graph.__reduce__()
    return _load_again, (type(graph), graph._origin)


def _load_again(kind: Any, origin: Origin) -> Any:
    if (store := origin.open()) is None:
        raise RuntimeError(
            f"the graph {origin.name!r} in {origin.path!r} was replaced or removed while it was on "
            "its way to this process"
        )
    return kind.load(store, origin.name)
