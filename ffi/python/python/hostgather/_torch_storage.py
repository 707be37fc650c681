"""Keeping torch from freeing a storage's memory while the library uses it.

torch moves a storage in two ways. Growing one cannot be seen in time, so it is forbidden once the
memory is used between calls, as `Tensor.numpy` forbids it. Sharing one always goes through two
methods of the storage's Python object, which a `Guard` stands in front of.
"""

import functools
import sys
import threading
import weakref
from typing import Any, Protocol

from . import _frameworks
from ._native import Array
from ._source import Views

_SHARE_BY_DESCRIPTOR, _SHARE_BY_NAME = _SHARING = "_share_fd_cpu_", "_share_filename_cpu_"


class InUseError(RuntimeError):
    """Something reads a tensor's memory that could not follow it to shared memory."""


class Follower(Protocol):
    def is_captured(self) -> bool: ...
    def release(self) -> None: ...


class Guard:
    """Watches one storage, for as long as the library borrows it.

    Attributes:
        followers: The tables over it, which borrow it again after a move.
        views: Those that were exported, which cannot follow.
        lock: Held during a move, and while the memory is being borrowed.
    """

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.views = Views()
        self.lock = threading.RLock()
        # Each borrowed array, with what keeps its old memory alive if the storage has moved since.
        self._loans: weakref.WeakKeyDictionary[Array, Any] = weakref.WeakKeyDictionary()
        vars(storage).setdefault("_is_torchs_own", storage.resizable())
        for name in _SHARING:
            setattr(storage, name, functools.partial(_share, weakref.ref(self), name))

    def __del__(self) -> None:
        hooks = vars(self._storage)
        for name in _SHARING:
            # Leave a newer guard's hook in place.
            if name in hooks and hooks[name].args[0]() in (None, self):
                del hooks[name]

    @property
    def is_torchs_own(self) -> bool:
        """False for the memory of a NumPy array or of a file."""
        return bool(self._storage._is_torchs_own)

    def _bytes(self) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage)

    def lend(self) -> Array:
        """Borrows the storage's whole memory, and records the loan."""
        memory = _frameworks.named("torch").borrow(self._bytes())
        self._loans[memory], _guard_of_loan[memory] = None, self
        return memory

    def forbid_growth(self) -> None:
        if self._storage.resizable():
            self._bytes().numpy()

    def _would_move(self, name: str) -> bool:
        if not self._storage.is_shared():
            return True
        try:
            self._storage._get_shared_fd()
        except RuntimeError:
            return name == _SHARE_BY_DESCRIPTOR
        return name == _SHARE_BY_NAME

    def _prepare_move(self) -> None:
        followers = list(self.followers)
        if self.views.any_alive():
            raise _in_use("a view from np.asarray or from_dlpack")
        if any(follower.is_captured() for follower in followers):
            raise _in_use("a CUDA graph")
        for follower in followers:
            follower.release()
        if open_loans := [loan for loan, keeper in self._loans.items() if keeper is None]:
            try:
                # Keep the old memory alive through a copy-on-write clone, the only way to co-own
                # it.
                keeper = self._bytes()._lazy_clone()
            except (AttributeError, RuntimeError):
                raise _in_use("a loader or an optimiser") from None
            self._loans.update(dict.fromkeys(open_loans, keeper))

    def share(self, name: str, *arguments: Any) -> Any:
        with self.lock:
            if self._would_move(name):
                self._prepare_move()
            return getattr(type(self._storage), name)(self._storage, *arguments)


_guards: "weakref.WeakValueDictionary[int, Guard]" = weakref.WeakValueDictionary()
_guard_of_loan: "weakref.WeakKeyDictionary[Array, Guard]" = weakref.WeakKeyDictionary()


def guard_of(tensor: Any) -> Guard:
    storage = tensor.untyped_storage()
    if (guard := _guards.get(storage._cdata)) is None:
        guard = _guards[storage._cdata] = Guard(storage)
    return guard


def _share(guard: "weakref.ref[Guard]", name: str, *arguments: Any) -> Any:
    alive = guard()
    assert alive is not None, "a guard takes its methods with it"
    return alive.share(name, *arguments)


def _in_use(user: str) -> InUseError:
    return InUseError(
        f"this tensor cannot move to shared memory while {user} uses it through a hostgather "
        "table; call share_memory_() before wrapping it, or wrap it with copy=True"
    )
