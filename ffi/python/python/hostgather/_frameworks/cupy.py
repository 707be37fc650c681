"""CuPy. Results come from its allocator, and work goes on its current stream."""

from typing import Any

import cupy

from .._native import Array
from .base import Framework, import_dlpack
from .numpy import NUMPY, dtype_named


def _device(name: str) -> Any:
    return cupy.cuda.Device(int(name.partition(":")[2]))


class CuPy(Framework):
    name = "cupy"

    def current_stream(self, device: str) -> int:
        with _device(device):
            return int(cupy.cuda.get_current_stream().ptr)

    def borrow(self, array: Any, stream: int = 0) -> Array:
        with array.device:
            is_current = stream == cupy.cuda.get_current_stream().ptr
            return import_dlpack(array, -1 if is_current else stream or 1)

    def contiguous(self, array: Any) -> Any:
        with array.device:
            return cupy.asarray(array, order="C")

    def lend(self, array: Any, stream: int) -> Array:
        with array.device:
            # The copy goes on the current stream, and `stream` may still be making the values.
            current = cupy.cuda.get_current_stream()
            if not array.flags.c_contiguous and stream != current.ptr:
                current.wait_event(cupy.cuda.ExternalStream(stream).record())
        return super().lend(array, stream)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> Any:
        with _device(device):
            return cupy.empty(shape, dtype_named(dtype))

    def adopt(self, memory: Array) -> Any:
        return NUMPY.adopt(memory) if memory.device == "cpu" else cupy.from_dlpack(memory)

    def as_ids(self, key: Any) -> Any:
        return key if key.dtype.kind in "iu" else None


CUPY = CuPy()
