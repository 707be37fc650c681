"""hostgather for PyTorch Geometric: its neighbour loaders without pyg-lib, and stores for them."""

from typing import TYPE_CHECKING, Any

from . import _oldest_pyg  # noqa: F401  (It must refuse an old PyG before the others import from it.)
from ._feature_store import FeatureStore
from ._graph_store import GraphStore
from ._link_loader import LinkNeighborLoader
from ._neighbor_loader import NeighborLoader

__all__ = [
    "FeatureStore",
    "GraphStore",
    "LightningLinkData",
    "LightningNodeData",
    "LinkNeighborLoader",
    "NeighborLoader",
]

if TYPE_CHECKING:
    from ._lightning import LightningLinkData, LightningNodeData
else:

    def __getattr__(name: str) -> Any:
        # They import Lightning, which takes seconds.
        if name in ("LightningLinkData", "LightningNodeData"):
            from . import _lightning

            return getattr(_lightning, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
