"""Tables in torch models: embeddings that train on the host, and a tensor that stands for a table.

embedding = hostgather.torch.Embedding(100_000_000, 128).to("cuda")  # the table stays on the host
optimizer = hostgather.torch.optim.RowwiseAdagrad(embedding.parameters(), lr=0.1)
"""

from . import _oldest_torch  # noqa: F401  (It must refuse an old torch before the others use it.)

# isort: split
from . import optim
from ._checkpoint import load, save
from ._collections import EmbeddingBagCollection, EmbeddingCollection
from ._configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from ._dynamic import DynamicEmbedding, DynamicEmbeddingBag
from ._jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from ._modules import Embedding, EmbeddingBag
from ._offload import offload
from ._shard import exclude_from_ddp, shard
from ._stand_in import StandIn, as_tensor

# Stored pickles know the class by this name.
_TableTensor = StandIn

__all__ = [
    "DataType",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "PoolingType",
    "as_tensor",
    "exclude_from_ddp",
    "load",
    "offload",
    "optim",
    "save",
    "shard",
]
