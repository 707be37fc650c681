"""hostgather for DGL. The three functions need only torch; the two classes import DGL."""

from typing import TYPE_CHECKING, Any

from ._pinned import gather_pinned_tensor_rows, pin_memory_inplace, scatter_pinned_tensor_rows

__all__ = [
    "Feature",
    "FeatureStorage",
    "gather_pinned_tensor_rows",
    "pin_memory_inplace",
    "scatter_pinned_tensor_rows",
]

if TYPE_CHECKING:
    from ._feature import Feature
    from ._storage import FeatureStorage
else:

    def __getattr__(name: str) -> Any:
        # GraphBolt loads only beside the torch that it was built for, so each is imported alone.
        if name == "Feature":
            from ._feature import Feature

            return Feature
        if name == "FeatureStorage":
            from ._storage import FeatureStorage

            return FeatureStorage
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
