from collections.abc import Callable, Sequence
from typing import Any

from .entry import Options, Pooling, Source
from .table import Table

class Optimizer:
    steps: int
    settings: dict[str, Any]
    def __init__(
        self, table: Source, algorithm: str, settings: dict[str, Any], state: Sequence[Source]
    ) -> None: ...
    @staticmethod
    def start(
        table: Source,
        algorithm: str,
        settings: dict[str, Any],
        source_of: Callable[[Table], Source],
    ) -> Optimizer: ...
    def state(self) -> list[Any]: ...
    def step(self, ids: Any, grads: Any, pooling: Pooling, options: Options | None) -> None: ...
    def flush(self) -> None: ...

def prepare_steps(
    optimizers: Sequence[Optimizer], counts: Sequence[int], settings: dict[int, dict[str, Any]]
) -> None: ...
def state_names(algorithm: str) -> list[str]: ...
