"""JAX. It lends no allocator and no stream, so it takes the library's own arrays by DLPack."""

from typing import Any

import jax

from .._native import Array
from .base import Framework
from .numpy import dtype_named


class Jax(Framework):
    name = "jax"
    has_mutable_arrays = False

    def dtype(self, name: str) -> Any:
        return dtype_named(name)

    def device_of(self, array: Any) -> str:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "a table cannot be indexed under jax.jit; gather first and pass the rows"
            )
        return super().device_of(array)

    def adopt(self, memory: Array) -> Any:
        return jax.dlpack.from_dlpack(memory)

    def as_ids(self, key: Any) -> Any:
        return key if key.dtype.kind in "iu" else None


JAX = Jax()
