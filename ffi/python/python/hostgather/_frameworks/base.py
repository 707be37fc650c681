"""What the package needs of a framework, and how any DLPack producer provides it."""

from typing import Any

from .. import _native
from .._native import Array, Exchange

_HOST_TYPES, _CUDA_TYPES = (1, 3, 11), (2, 13)


def import_dlpack(array: Any, stream: int | None) -> Array:
    """Takes `array` by the versioned protocol, or by the legacy one if that is all it speaks."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    return Array.from_capsule(capsule)


class Framework(_native.Framework):
    """A producer that is known only by DLPack. Its rows come back as the library's own arrays."""

    name = "dlpack"
    has_mutable_arrays = True
    exchange: Exchange | None = None

    def dtype(self, name: str) -> Any:
        """The framework's object for an element type."""
        return name

    def device(self, name: str) -> Any:
        """The framework's object for a device."""
        return name

    def device_of(self, array: Any) -> str:
        """The name of the device that holds `array`."""
        kind, index = array.__dlpack_device__()
        if kind not in _HOST_TYPES + _CUDA_TYPES:
            raise BufferError(f"arrays on DLPack device type {int(kind)} are not supported")
        return "cpu" if kind in _HOST_TYPES else f"cuda:{index}"

    def current_stream(self, device: str) -> int:
        """The handle of the stream that the framework would put work on."""
        return 0

    def borrow(self, array: Any, stream: int = 0) -> Array:
        """The memory of `array`, ready for work on `stream` if it is on a device."""
        return import_dlpack(array, None if self.device_of(array) == "cpu" else stream or 1)

    def contiguous(self, array: Any) -> Any:
        """`array` without gaps, where the framework can make it so."""
        return array

    def lend(self, array: Any, stream: int) -> Array:
        """The values of `array` without gaps, for queued work on `stream` to read."""
        return self.borrow(self.contiguous(array), stream)

    def to_host(self, array: Any) -> Array:
        """The values of `array` in host memory, once they are ready."""
        memory = self.borrow(self.contiguous(array))
        return memory if memory.device == "cpu" else memory.copy_to("cpu")

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> Any:
        """An array from the framework's allocator for its current stream, or None."""
        return None

    def adopt(self, memory: Array) -> Any:
        """`memory` as one of the framework's arrays, without a copy."""
        return memory

    def send(self, memory: Array, device: str) -> Any:
        """Contiguous host `memory` as one of the framework's arrays on `device`."""
        return self.adopt(memory if device == "cpu" else memory.copy_to(device))

    def as_ids(self, key: Any) -> Any:
        """The ids that `key` stands for in `[]`, or None if it must be read on the host."""
        return key if self.borrow(key).dtype.startswith(("int", "uint")) else None


DLPACK = Framework()
