"""The settings of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass
class Layer:
    width: int | None
    """The size of its output. None stands for the number of classes."""
    activation: str = "none"
    bias: bool = True


@dataclass
class Settings:
    data: Path | None = None
    model: Path = Path("graphsage.pt")
    device: str = "auto"
    residency: Literal["auto", "map", "load", "shared", "disk"] = "auto"
    cache_all: bool = False
    """Whether every row of the features is kept in the GPU's memory."""
    sharded: bool = False
    """Whether each rank holds only its part of the features."""

    layers: list[Layer] = field(default_factory=lambda: [Layer(64, "relu"), Layer(None)])
    dropout: float = 0.5
    fanouts: list[int] = field(default_factory=lambda: [15, 10])
    evaluation_fanouts: list[int] | None = None
    method: str = "uniform"

    epochs: int = 20
    batch_size: int = 1024
    evaluation_batch_size: int | None = None
    prefetch: int = 2
    evaluation_prefetch: int | None = None
    optimizer: str = "adam"
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    reduction: str = "mean"
    seed: int = 0
