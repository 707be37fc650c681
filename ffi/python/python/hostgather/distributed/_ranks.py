"""The ranks of a process group, and every collective that the library makes among them."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# What a rank announces in place of a size.
_FAILED, _BUSY = -1, -2
_HEARTBEAT_SECONDS = 1.0


class Call(enum.Enum):
    """What a rank is doing. Ranks that are doing different things raise, and so do not hang."""

    SHARD = "sharding a table"
    LOOK_UP = "a lookup"
    WRITE = "a write"
    ADD = "index_add_"
    STEP = "an optimiser's step"
    NORM = "taking a gradient's norm"
    UNSCALE = "GradScaler's check"
    CHANGE = "loading or changing a weight"
    SAVE = "saving a checkpoint"
    LIST = "ids()"
    TAKE = "take_changes()"


_CALLS = list(Call)


class Ranks:
    """One process group. Tensors cross on the GPU if it uses NCCL, and on the CPU otherwise."""

    def __init__(self, group: Any) -> None:
        # A weak reference: a group that outlives `destroy_process_group` can abort the process at
        # exit.
        self._group = weakref.ref(group)
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.device = torch.device("cpu")
        self.table_numbers = itertools.count()
        self.is_one_host: bool | None = None
        self.lock = threading.RLock()
        """Held while shared tables change, and by each lookup in one."""

    @staticmethod
    def of(group: Any) -> Ranks:
        """The same object for the same group. `None` stands for all ranks."""
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not in the group")
        group = dist.group.WORLD if group is None else group
        ranks = _of_group.setdefault(group, Ranks(group))
        if "cuda:nccl" in dist.get_backend_config(group) and torch.cuda.is_available():
            ranks.device = torch.device("cuda", torch.cuda.current_device())
        return ranks

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group of this sharded table has been destroyed")
        return group

    def announce(
        self, call: Call, tables: Sequence[int] = (), sizes: Sequence[int] | None = None
    ) -> list[int]:
        """Tells each rank how many bytes will follow, and returns what each has told this one.

        Every call begins with this. Its message has a fixed size, so it is safe even if the other
        ranks are in a different call. It is also a barrier.
        """
        own = [_CALLS.index(call), hash(tuple(tables))]
        words = [[*own, size] for size in sizes or [0] * self.count]
        heard = self.swap(torch.tensor(words, device=self.device)).tolist()
        for rank, (their_call, their_tables, size) in enumerate(heard):
            if size == _FAILED:
                raise RuntimeError(
                    f"rank {rank} failed in {_CALLS[their_call].value}, and has raised the cause"
                )
            if their_call != own[0]:
                raise RuntimeError(
                    f"this rank is in {call.value}, but rank {rank} is in "
                    f"{_CALLS[their_call].value}; every rank must make the same calls on a sharded table"
                )
            if their_tables != own[1]:
                raise RuntimeError(f"rank {rank} is in {call.value} too, but of other tables")
        return [size for _, _, size in heard]

    @contextlib.contextmanager
    def announcing_failure(self, call: Call) -> Iterator[None]:
        """If the block raises here, the others raise at their next `announce`."""
        try:
            yield
        except Exception:
            with contextlib.suppress(RuntimeError):
                self.announce(call, sizes=[_FAILED] * self.count)
            raise

    def swap(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends each rank its row, and returns the row that each has sent here."""
        heard = torch.empty_like(rows, memory_format=torch.contiguous_format)
        dist.all_to_all_single(heard, rows.contiguous(), group=self.group)
        return heard

    def send(
        self, sent: torch.Tensor, sent_sizes: list[int], received_sizes: list[int]
    ) -> torch.Tensor:
        """An all-to-all of bytes, since no transport takes every type."""
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.group)
        return received

    def exchange(self, call: Call, values: Sequence[Any], tables: Sequence[int] = ()) -> list[Any]:
        """Sends each rank its value, and returns the one that each has sent here. Two collectives."""
        with self.announcing_failure(call):
            messages = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
            sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(self.device)
        sizes = [len(message) for message in messages]
        their_sizes = self.announce(call, tables, sizes)
        heard = self.send(sent, sizes, their_sizes).cpu().split(their_sizes)  # type: ignore[no-untyped-call]
        return [pickle.loads(message.numpy().data) for message in heard]

    def from_each(self, call: Call, work: Callable[[], T]) -> list[T]:
        """What `work` gave on each rank. If it raises on any, all raise.

        It may take longer than the group's timeout, and must make no collective itself.
        """
        with contextlib.ExitStack() as heartbeat:
            heartbeat.enter_context(self._saying_busy(call))
            try:
                result = work()
            except Exception as error:
                heartbeat.close()
                self._tell_all(call, (None, f"{type(error).__name__}: {error}"))
                raise
        outcomes = self._tell_all(call, (result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise RuntimeError(f"rank {rank} failed in {call.value}: {failure}")
        return [result for result, _ in outcomes]

    def _tell_all(self, call: Call, value: Any) -> list[Any]:
        """Each rank's value. It makes two collectives, and one more for each heartbeat."""
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).to(self.device)
        sizes = [len(own)] * self.count
        while _BUSY in (their_sizes := self.announce(call, sizes=sizes)):
            pass
        heard = self.send(own.repeat(self.count), sizes, their_sizes).cpu().split(their_sizes)  # type: ignore[no-untyped-call]
        return [pickle.loads(message.numpy().tobytes()) for message in heard]

    @contextlib.contextmanager
    def _saying_busy(self, call: Call) -> Iterator[None]:
        has_ended = threading.Event()

        def beat() -> None:
            while not has_ended.wait(_HEARTBEAT_SECONDS):
                self.announce(call, sizes=[_BUSY] * self.count)

        with ThreadPoolExecutor(1, "hostgather-heartbeat") as thread:
            beating = thread.submit(beat)
            try:
                yield
            finally:
                has_ended.set()
        beating.result()


_of_group: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()


def _renew_locks() -> None:
    """Replaces the locks in a forked child, where the thread that held one does not exist."""
    for ranks in _of_group.values():
        ranks.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
