"""JAX. It lends no allocator and no stream, so it takes the library's own arrays by DLPack."""

from typing import Any

import jax
import numpy as np

from .._native import Array
from . import NUMPY
from .base import Framework
from .numpy import dtype_named

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def _check_narrowing(memory: Array) -> None:
    """Raises if JAX's silent narrowing of 64-bit types would change a value."""
    values = NUMPY.adopt(memory if memory.device == "cpu" else memory.copy_to("cpu"))
    with np.errstate(over="ignore"):
        narrowed = values.astype(_NARROWED[memory.dtype])
    if not np.array_equal(narrowed, values, equal_nan=True):
        to_round = ', or ask for dtype="float32" to round them' * (memory.dtype == "float64")
        raise OverflowError(
            f"JAX would narrow these values from {memory.dtype} to {narrowed.dtype}, which changes "
            f"them; set jax_enable_x64 to keep them{to_round}"
        )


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

    def lend(self, array: Any, stream: int) -> Array:
        # We hold a device array past the call, and JAX cannot donate one that is held.
        is_held = self.device_of(array) != "cpu"
        return self.borrow(jax.numpy.copy(array) if is_held else array, stream)

    def adopt(self, memory: Array) -> Any:
        if memory.dtype in _NARROWED and not jax.config.read("jax_enable_x64"):
            _check_narrowing(memory)
        return jax.dlpack.from_dlpack(memory)

    def as_ids(self, key: Any) -> Any:
        return key if key.dtype.kind in "iu" else None


JAX = Jax()
