"""What a case is given: the device, the sizes, and tables and ids to match."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from unittest import SkipTest

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import hostgather as hg

from .driver import Driver
from .inputs import GIB, fill, power_law

T = TypeVar("T")


class Bench:
    def __init__(self, device: str = "cpu", *, is_tiny: bool = False) -> None:
        self.device = device
        self.driver = None if device == "cpu" else Driver()
        self.is_simulated = bool(self.driver and self.driver.is_simulated)
        self.is_tiny = is_tiny or self.is_simulated
        self.torch_has_device = (
            not self.driver or not self.is_simulated and torch.cuda.is_available()
        )
        self.random = np.random.default_rng(0)
        # Closed when the case has been timed.
        self.cleanup = contextlib.ExitStack()
        self._kept: tuple[object, Any] = (None, None)
        self._matrix = torch.randn(256, 256, device=device if self.torch_has_device else "cpu")

    def size(self, full: int, tiny: int = 100) -> int:
        return min(full, tiny) if self.is_tiny else full

    def kept(self, make: Callable[..., T], *arguments: object) -> T:
        """`make(*arguments)`, which the next case shares if it asks for the same."""
        if self._kept[0] != (make, arguments):
            self.forget()
            self._kept = (make, arguments), make(*arguments)
        kept: T = self._kept[1]
        return kept

    def forget(self) -> None:
        self._kept = (None, None)

    def table(
        self, width: int, dtype: str = "float32", memory: str = "owned", gib: float = 1
    ) -> tuple[hg.UnifiedTensor, torch.Tensor]:
        """Random rows, as a table on the device and as a tensor over the same memory.

        An "owned" table is the library's, on huge pages. A "borrowed" one is torch's, on small pages.
        """
        rows = self.size(int(gib * GIB) // (width * getattr(torch, dtype).itemsize), 1000)
        return self.kept(self._new_table, (rows, width), getattr(torch, dtype), memory)

    def _new_table(
        self, shape: tuple[int, int], dtype: torch.dtype, memory: str
    ) -> tuple[hg.UnifiedTensor, torch.Tensor]:
        if memory == "owned":
            feats = hg.zeros(shape, dtype, device=self.device)
            return feats, fill(from_dlpack(feats.to("cpu")))
        tensor = fill(torch.empty(shape, dtype=dtype))
        return hg.UnifiedTensor(tensor, self.device), tensor

    def ids(self, rows: int, count: int, pattern: str = "uniform") -> Callable[[], torch.Tensor]:
        """Inputs: batches of `size(count)` ids, "uniform" or "power-law"."""
        count = self.size(count)
        if pattern == "power-law":
            return lambda: torch.from_numpy(power_law(self.random, rows, count))
        return lambda: torch.from_numpy(self.random.integers(rows, size=count))

    def folder(self) -> Path:
        """An empty folder under TMPDIR, which should be on a disk."""
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))

    def use_torch_threads(self, count: int) -> None:
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)

    def need_torch_on_device(self) -> None:
        if not self.torch_has_device:
            raise SkipTest("torch cannot use this device")

    def place(self, value: Any) -> Any:
        """A tensor on the device: torch's if torch can use it, and otherwise the library's."""
        if not self.driver or not isinstance(value, torch.Tensor):
            return value
        if self.torch_has_device:
            return value.to(self.device)
        with hg.UnifiedTensor(value.numpy()) as whole:
            return whole.gather(np.arange(len(value)), device=self.device, route="staged")

    def wait(self) -> None:
        if self.driver:
            self.driver.wait()

    def do_framework_work(self) -> None:
        """Leaves the caches and torch's threads as the layers of a model do."""
        for _ in range(0 if self.is_tiny else 8):
            torch.mm(self._matrix, self._matrix)
