"""The settings of a run. The defaults are Marius's recipe for FB15k-237."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


@dataclass
class Recipe:
    """All that decides the result of an epoch. A run resumes only from the same recipe."""

    decoder: str = "distmult"
    dimensions: int = 50
    batch_size: int = 1000
    chunks: int = 10
    """A batch is cut into this many parts, and the triples of a part share their negatives."""
    negatives: int = 500
    degree_fraction: float = 0.0
    """The share of the negatives that is drawn from the batch's own entities."""
    reduction: str = "sum"
    optimizer: str = "adagrad"
    learning_rate: float = 0.1
    relation_optimizer: str = "adam"
    relation_learning_rate: float = 0.1
    seed: int = 0

    def recipe(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Recipe)}


@dataclass
class Settings(Recipe):
    data: Path | None = None
    model: Path = Path("links_model")
    device: str = "auto"
    table: str = "memory"
    """Where the entities and their optimiser's state live: "memory" or "file"."""
    epochs: int = 10
    restart: bool = False
    checkpoint_every: int = 1
    """In epochs. With 0, only after the last."""
    validate_every: int = 1
    """In epochs. With 0, never."""
    evaluation_batch_size: int = 1000

    def check(self) -> None:
        counts = ["dimensions", "batch_size", "chunks", "negatives", "epochs"]
        for name in [*counts, "evaluation_batch_size"]:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= self.degree_fraction <= 1:
            raise ValueError(f"degree_fraction must be from 0 to 1, not {self.degree_fraction}")
        if self.decoder == "complex" and self.dimensions % 2:
            raise ValueError(f"ComplEx needs an even number of dimensions, not {self.dimensions}")
