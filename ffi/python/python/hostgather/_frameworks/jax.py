"""JAX. It lends no allocator and no stream, so it takes the library's own arrays by DLPack."""

from typing import Any

import jax

from .._errors import warn
from .._native import Array
from . import NUMPY
from .base import Framework
from .numpy import dtype_named

_NARROWED = ("int64", "uint64", "float64", "complex128")


def _check_narrowing(memory: Array) -> None:
    """JAX halves 64-bit types without a word. Only integers that fit pass in silence."""
    problem = f"JAX narrows {memory.dtype} to half its width; set jax_enable_x64 to keep the values"
    if "int" not in memory.dtype:
        warn(problem)
        return
    values = NUMPY.adopt(memory if memory.device == "cpu" else memory.copy_to("cpu"))
    if (values.astype(memory.dtype.replace("64", "32")) != values).any():
        raise OverflowError(problem)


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
