from collections.abc import Sequence
from typing import Any

from .entry import Options, Pooling, Source
from .table import Table

class Optimizer:
    steps: int
    def __init__(
        self, table: Table, algorithm: str, settings: dict[str, Any], state: list[Table] | None
    ) -> None: ...
    def state(self) -> list[Table]: ...
    def configure(self, settings: dict[str, Any]) -> None: ...
    def step(
        self,
        sources: Sequence[Source],
        ids: Any,
        grads: Any,
        pooling: Pooling,
        options: Options | None,
    ) -> None: ...
    def flush(self) -> None: ...

def state_names(algorithm: str) -> list[str]: ...
