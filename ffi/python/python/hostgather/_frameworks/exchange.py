"""Frameworks whose arrays have DLPack's C exchange table."""

from typing import Any

from .._native import Array, Exchange
from .base import Framework

# By the exact type of their arrays. The native entry looks here first.
EXCHANGING: dict[type, Framework] = {}


class Exchanging(Framework):
    """A producer of device arrays that lends its allocator and its current stream by that table."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange: Exchange = exchange
        self.use_exchange(exchange)

    def current_stream(self, device: str) -> int:
        return self.exchange.current_stream(device)

    def borrow(self, array: Any, stream: int = 0) -> Array:
        memory = self.exchange.borrow(array)
        is_ready = memory.device == "cpu" or stream == self.current_stream(memory.device)
        # Only `__dlpack__` makes another stream wait for the values.
        return memory if is_ready else super().borrow(array, stream)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> Any:
        return self.exchange.empty(shape, dtype, device)

    def adopt(self, memory: Array) -> Any:
        return self.exchange.adopt(memory)
