"""What a collection is told of each of its tables, with TorchRec's names."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


class PoolingType(enum.Enum):
    """How a bag's rows become one."""

    __module__ = "hostgather.torch"

    SUM = "SUM"
    MEAN = "MEAN"


class DataType(enum.Enum):
    """How a table's rows are stored. Results are `float32` whatever this is."""

    __module__ = "hostgather.torch"

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"


@dataclass
class EmbeddingConfig:
    """One table of an `EmbeddingCollection`.

    Args:
        num_embeddings: Its number of rows, N.
        embedding_dim: The length of a row.
        name: Its name in the state's keys.
        data_type: How its rows are stored.
        feature_names: The keys of a batch that it serves. The default is its own name.
        weight_init_max: Rows start uniform up to this. The default is √(1/N).
        weight_init_min: And down to this. The default is -√(1/N).
        init_fn: In place of that, fills the weight that it is given.
    """

    __module__ = "hostgather.torch"

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    init_fn: Callable[[torch.Tensor], Any] | None = field(default=None, kw_only=True)

    def get_weight_init_max(self) -> float:
        return self._bound() if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        return -self._bound() if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names)

    def _bound(self) -> float:
        return math.sqrt(1 / max(self.num_embeddings, 1))


@dataclass
class EmbeddingBagConfig(EmbeddingConfig):
    """One table of an `EmbeddingBagCollection`: an `EmbeddingConfig`, and its `pooling`."""

    __module__ = "hostgather.torch"

    pooling: PoolingType = field(default=PoolingType.SUM, kw_only=True)


# These go by an enum's value, so that TorchRec's own configs serve too.
_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


def dtype_in(config: EmbeddingConfig) -> torch.dtype:
    if (dtype := _DTYPES.get(getattr(config.data_type, "value", ""))) is None:
        raise ValueError(
            f"the table {config.name!r} needs the data_type DataType.FP32, FP16 or BF16, "
            f"not {config.data_type!r}"
        )
    return dtype


def mode_in(config: EmbeddingBagConfig) -> str:
    if (mode := getattr(config.pooling, "value", None)) not in ("SUM", "MEAN"):
        raise ValueError(
            f"the table {config.name!r} needs the pooling PoolingType.SUM or MEAN, "
            f"not {config.pooling!r}"
        )
    return str(mode).lower()


def initialise(weight: torch.Tensor, config: EmbeddingConfig) -> None:
    with torch.no_grad():
        if config.init_fn is not None:
            config.init_fn(weight)
        else:
            weight.uniform_(config.get_weight_init_min(), config.get_weight_init_max())
