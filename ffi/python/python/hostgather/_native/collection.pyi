from collections.abc import Sequence
from typing import Any

from .entry import Options, Pooling, Source
from .training import Optimizer

class Collection:
    def __init__(
        self, tables: Sequence[tuple[Source, Sequence[str], str]], keys: Sequence[str] | None
    ) -> None: ...
    def gather_pooled(
        self, ids: Any, pooling: Pooling, options: Options | None = None, /
    ) -> Any: ...
    def gather(
        self, ids: Any, ids_per_key: Sequence[int], options: Options | None = None, /
    ) -> Any: ...
    def step(
        self,
        optimizers: Sequence[Optimizer | None],
        ids: Any,
        pooling: Pooling,
        ids_per_key: Sequence[int] | None,
        gradients: Any,
    ) -> None: ...
    def cache(self, device: str, nbytes: int) -> list[int]: ...
