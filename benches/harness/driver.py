"""The few CUDA driver calls that the baselines need, on the first GPU's default stream."""

import contextlib
import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from .inputs import Rows


class Driver(contextlib.ExitStack[None]):
    """Frees what it has allocated when its `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        try:
            self._library = ctypes.CDLL("libcuda.so")
        except OSError:
            self._library = ctypes.CDLL("libcuda.so.1")
        self.is_simulated = hasattr(self._library, "cudaSimCounter")
        self._call("cuInit", 0)
        self._call("cuCtxSetCurrent", self._make("cuDevicePrimaryCtxRetain", 0))
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), 0)
        self.name = name.value.decode()

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with code {code}")

    def _make(self, function: str, *arguments: Any) -> c_uint64:
        made = c_uint64()
        self._call(function, byref(made), *arguments)
        return made

    def allocate(self, size: int) -> int:
        address = self._make("cuMemAlloc_v2", c_size_t(size))
        self.callback(self._call, "cuMemFree_v2", address)
        return address.value

    def allocate_pinned(self, size: int) -> Rows:
        address = self._make("cuMemHostAlloc", c_size_t(size), 0)
        self.callback(self._call, "cuMemFreeHost", address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address.value))

    def address_of_pinned(self, array: Rows) -> int:
        return self._make("cuMemHostGetDevicePointer_v2", c_void_p(array.ctypes.data), 0).value

    def upload(self, address: int, array: Rows) -> None:
        source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self._call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, None)
        self.wait()

    def download(self, array: Rows, address: int) -> Rows:
        target, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, None)
        self.wait()
        return array

    def load(self, ptx: Path, kernel: str) -> c_uint64:
        module = self._make("cuModuleLoadDataEx", ptx.read_bytes(), 0, None, None)
        self.callback(self._call, "cuModuleUnload", module)
        return self._make("cuModuleGetFunction", module, kernel.encode())

    def launch(self, kernel: c_uint64, blocks: int, threads: int, fields: Sequence[int]) -> None:
        """Runs a kernel whose one parameter is a struct of 64-bit fields."""
        struct = (c_uint64 * len(fields))(*fields)
        parameters = (c_void_p * 1)(ctypes.addressof(struct))
        self._call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, parameters, None)
        self.wait()

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def host_requests(self) -> Rows:
        """The lines and the sectors of host memory that kernels on the simulator have asked for."""
        counter = self._library.cudaSimCounter
        counter.restype = c_uint64
        return np.array([counter(b"host_lines"), counter(b"host_sectors")])
