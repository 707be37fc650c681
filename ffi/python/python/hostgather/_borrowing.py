"""Borrowing an array's memory, and following a torch tensor when it moves."""

import os
from typing import Any

from . import _devices, _frameworks, _native
from ._errors import warn_of_fallback
from ._native import Array, Table
from ._source import Source
from ._torch_storage import InUseError, guard_of

REMEDY = "pass copy=True to make a contiguous table that the library owns"


class TorchSource(Source):
    """A wrapped torch tensor, which may have other memory or another shape at the next call."""

    def __init__(self, tensor: Any, device: str) -> None:
        self.tensor = tensor
        self._process = os.getpid()
        # The caches and plans by device, to restore after torch moves the tensor.
        self._caches: dict[str, tuple[int, Array | None]] = {}
        self._plans: dict[str, str] = {}
        super().__init__(self._borrow(device), _frameworks.of(tensor), device)

    def _borrow(self, device: str) -> Table:
        tensor = self.tensor
        if not tensor.is_cpu:
            raise ValueError(f"the wrapped tensor has moved to {tensor.device}")
        self._guard = guard = guard_of(tensor)
        with guard.lock:
            if _devices.mapped_for(device) != "cpu":
                guard.forbid_growth()
            table = borrow(_frameworks.of(tensor).borrow(tensor), guard.lend(), device)
            self._place: object = _place_of(tensor)
            guard.followers.add(self)
        return table

    def _fix_in_place(self) -> None:
        if self.tensor is not None:
            self._guard.forbid_growth()

    def export(self) -> Array:
        memory = super().export()
        self._guard.views.add(memory)
        return memory

    def tell_autograd(self) -> None:
        if self.tensor is not None:
            self._count_own_write(self.tensor, list(self._guard.followers))  # type: ignore[arg-type]

    def is_captured(self) -> bool:
        return any(not table.is_closed() and table.is_captured() for table in self.natives())

    def release(self) -> None:
        """Waits for devices, unpins, and raises any pending bad id. The next call borrows again."""
        self._place = None
        self._guard.followers.discard(self)
        super().close()

    def table(self) -> Table:
        if self.tensor is not None and _place_of(self.tensor) != self._place:
            self.release()
            # A forked child cannot use the driver.
            is_own = os.getpid() == self._process
            self._use(self._borrow(self.device if is_own else "cpu"))
            if is_own:
                self._restore_settings()
        return self.native

    def _restore_settings(self) -> None:
        for device, plan in self._plans.items():
            _native.set_plan(self.native, device, plan)
        for device, (nbytes, scores) in list(self._caches.items()):
            if scores is None or scores.shape[:1] == self.shape[:1]:
                super().cache(device, nbytes, scores)
                continue
            del self._caches[device]
            warn_of_fallback(
                f"the cache on {device} is gone: its scores are for {scores.shape[0]} rows, and the "
                f"wrapped tensor now has {self.shape[0]}; call cache() again"
            )

    def cache(self, device: str, nbytes: int, scores: Array | None) -> int:
        rows = super().cache(device, nbytes, scores)
        self._caches.pop(device, None)
        if rows:
            self._caches[device] = nbytes, scores and scores.copy_to("cpu")
        return rows

    def set_plan(self, device: str, plan: str) -> None:
        super().set_plan(device, plan)
        self._plans[device] = plan

    def to(self, device: str) -> Source:
        self.table().layout()  # refuses if closed
        source = TorchSource(self.tensor, device)
        source.attach(self._id_maps)
        return source

    def close(self) -> None:
        if self.tensor is None:
            return
        self.tensor = None
        self.bind(self.native, self.framework, None)
        try:
            self.release()
        finally:
            del self._guard

    def share(self) -> bool:
        """Moves the tensor to shared memory unless it is in use. Returns whether it is shared."""
        if self.tensor.is_shared():
            return True
        try:
            self.tensor.share_memory_()
        except InUseError:
            return False
        if not self._guard.is_torchs_own:
            warn_of_fallback(
                "the wrapped tensor is copied to shared memory for the other process, which parts it "
                "from any NumPy array or file that it has memory in common with; call "
                "share_memory_() first"
            )
        return True


def _place_of(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.shape, tensor.stride()


def borrow(array: Array, storage: Array, device: str) -> Table:
    if array.shape and not array.has_contiguous_rows():
        raise ValueError(f"the input's rows are not contiguous; {REMEDY}")
    return _native.borrow(array, storage, _devices.mapped_for(device))
