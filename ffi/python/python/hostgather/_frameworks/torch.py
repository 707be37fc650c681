"""PyTorch. Device results come from its allocator, and work goes on its current stream."""

import operator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from .. import _devices
from .._native import Array, Exchange
from .base import Framework
from .exchange import EXCHANGING
from .numpy import as_bits, from_bits

# Older releases hold these types but cannot pass them by DLPack, so they cross as bytes.
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_ID_TYPES = (torch.int64, torch.int32)
# What `from_dlpack` calls for a capsule. Calling it directly skips checks as slow as a small
# gather.
_from_capsule = getattr(torch._C, "_from_dlpack", from_dlpack)


def _stream(handle: int, device: Any) -> Any:
    external: Any = torch.cuda.ExternalStream
    return external(handle, device) if handle else torch.cuda.default_stream(device)


def _by_capsule(tensor: Any) -> Array:
    """For releases that have no exchange table."""
    # Unlike `__dlpack__`, `to_dlpack` takes a tensor that is not on the current device.
    if tensor.element_size() == 1 and (name := str(tensor.dtype).removeprefix("torch.")) in _FLOAT8:
        return Array.from_capsule(to_dlpack(tensor.detach().view(torch.uint8))).reinterpret(name)
    return Array.from_capsule(to_dlpack(tensor))


def _has_no_memory(tensor: Any) -> bool:
    """Whether `tensor` is a wrapper subclass, for which DLPack would give an invalid address."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


class Torch(Framework):
    name = "torch"

    def __init__(self) -> None:
        self.exchange = Exchange.of(
            torch.Tensor,
            serves_host=True,
            # Allocate through torch. It treats the exchange table's memory as foreign, so
            # `record_stream` would not keep that from being reused under a side stream's work.
            empty=self.empty,
            unreadable=[torch.Tensor.is_neg],
            unwritable=[operator.attrgetter("requires_grad")],
        )
        self.use_write_counter(torch.autograd.graph.increment_version)
        if self.exchange:
            self.use_exchange(self.exchange)
            EXCHANGING[torch.Tensor] = self

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, name: str) -> Any:
        return torch.device(str(name))

    def device_of(self, array: Any) -> str:
        return "cpu" if array.is_cpu else _devices.name_of(array.device)

    def current_stream(self, device: str) -> int:
        if self.exchange:
            return self.exchange.current_stream(device)
        return int(torch.cuda.current_stream(device).cuda_stream)

    def borrow(self, array: Any, stream: int = 0) -> Array:
        if array.layout != torch.strided or array.is_conj() or array.is_neg():
            raise ValueError("a sparse, conjugate or negated tensor does not hold its own values")
        if type(array) is not torch.Tensor and _has_no_memory(array):
            raise TypeError(
                f"a {type(array).__name__} has no memory of its own to use in place; for an "
                "embedding's weight use the module's .table, or else pass a plain tensor"
            )
        memory = self.exchange.borrow(array) if self.exchange else _by_capsule(array)
        if array.is_cuda and stream != self.current_stream(memory.device):
            _stream(stream, array.device).wait_stream(torch.cuda.current_stream(array.device))
        return memory

    def contiguous(self, array: Any) -> Any:
        if type(array) is not torch.Tensor:
            # Unwrap a subclass that only wraps a tensor, such as PyG's `Index`.
            array = array._in_memory() if hasattr(array, "_in_memory") else array.detach()
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        return array.contiguous()

    def lend(self, array: Any, stream: int) -> Array:
        if array.is_cuda and (not array.is_contiguous() or array.is_conj() or array.is_neg()):
            # The copy goes on the current stream, and `stream` may still be making the values.
            current = torch.cuda.current_stream(array.device)
            if stream != current.cuda_stream:
                current.wait_stream(_stream(stream, array.device))
        return super().lend(array, stream)

    def to_host(self, array: Any) -> Array:
        return self.borrow(self.contiguous(array if array.is_cpu else array.detach().cpu()))

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> Any:
        return torch.empty(shape, dtype=self.dtype(dtype), device=device)

    def adopt(self, memory: Array) -> Any:
        if self.exchange:
            return self.exchange.adopt(memory)
        if memory.device != "cpu":
            return from_dlpack(memory.__dlpack__(stream=self.current_stream(memory.device) or 1))
        if memory.dtype in _FLOAT8:
            return self.adopt(from_bits(as_bits(memory), "uint8")).view(self.dtype(memory.dtype))
        return _from_capsule(memory.__dlpack__())

    def send(self, memory: Array, device: str) -> Any:
        return self.adopt(memory).to(self.device(device))

    def as_ids(self, key: Any) -> Any:
        return key if key.dtype in _ID_TYPES else None


TORCH = Torch()
