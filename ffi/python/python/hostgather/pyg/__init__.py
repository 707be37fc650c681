"""hostgather for PyTorch Geometric: stores for PyG's own loaders, and a loader of ours."""

from ._feature_store import FeatureStore
from ._graph_store import GraphStore
from ._neighbor_loader import NeighborLoader

__all__ = ["FeatureStore", "GraphStore", "NeighborLoader"]
