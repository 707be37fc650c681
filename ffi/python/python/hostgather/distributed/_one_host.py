"""One writable copy of some tables, for ranks that all run on one host.

The first rank allocates them, and the others open its descriptors through /proc. The memory has no
name, so it is freed with its last user, however that ends.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .. import _create, _sharing
from .._errors import warn_of_fallback
from .._tensor import UnifiedTensor
from ._ranks import Call, Ranks


def is_one_host(ranks: Ranks) -> bool:
    """Whether every rank can map the first one's memory. The first call is a collective."""
    if ranks.is_one_host is None:
        hosts = set(ranks.from_each(Call.SHARD, _this_host))
        ranks.is_one_host = len(hosts) == 1 and _can_share(ranks)
    return ranks.is_one_host


def share(ranks: Ranks, make: Callable[[], list[UnifiedTensor]]) -> list[UnifiedTensor]:
    """Runs `make` on the first rank only, and maps its tables on every rank. A collective."""
    tables: list[UnifiedTensor] = []

    def offer() -> list[_Offer]:
        if ranks.rank == 0:
            tables.extend(map(_in_own_memory, make()))
        return [_Offer.of(table) for table in tables]

    offers = ranks.from_each(Call.SHARD, offer)[0]
    with ranks.announcing_failure(Call.SHARD):
        tables.extend(each.take() for each in offers if ranks.rank > 0)
    ranks.announce(Call.SHARD)
    return tables


class _Offer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    framework: str
    place: tuple[str, int, int] | None
    """A path to the descriptor, the offset and the row stride. An empty table has none."""

    @classmethod
    def of(cls, table: UnifiedTensor) -> _Offer:
        kind = tuple(table.shape), table._source.dtype, table._source.framework.name
        if 0 in table.shape:
            return cls(*kind, None)
        if (described := table._source.table().descriptor()) is None:
            raise OSError("the table cannot be shared, since descriptors are short; see ulimit -n")
        number, offset, row_stride = described
        return cls(*kind, (f"/proc/{os.getpid()}/fd/{number}", offset, row_stride))

    def take(self) -> UnifiedTensor:
        if self.place is None:
            return _create.zeros(self.shape, self.dtype)
        path, offset, row_stride = self.place
        with open(path, "r+b", buffering=0) as memory:
            layout = offset, row_stride, self.shape, self.dtype, True
            descriptor = _sharing._Descriptor(memory.fileno())
            source = _sharing.from_descriptor(descriptor, layout, self.framework, "cpu")
        return UnifiedTensor._over(source)


def _in_own_memory(table: UnifiedTensor) -> UnifiedTensor:
    """Copies a table that wraps an array, since another process cannot map that."""
    return UnifiedTensor(table, copy=True) if table.info()["backing"] == "borrowed" else table


def _this_host() -> tuple[object, ...]:
    """Identifies the host. Containers with separate PID namespaces count as different hosts."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return socket.gethostname(), boot, os.readlink("/proc/self/ns/pid"), os.geteuid()
    except OSError:
        return (os.urandom(16),)


def _can_share(ranks: Ranks) -> bool:
    """Tests sharing, since a security policy may hide one process's descriptors from another."""
    probe = _create.zeros(1)
    offer = ranks.from_each(Call.SHARD, lambda: _Offer.of(probe))[0]

    def refusal() -> str | None:
        try:
            offer.take()
        except OSError as error:
            return str(error)
        return None

    refusals = [reason for reason in ranks.from_each(Call.SHARD, refusal) if reason]
    if refusals:
        warn_of_fallback(
            "the ranks are on one host but cannot map each other's memory, so they exchange rows "
            f"as if they were on several: {refusals[0]}"
        )
    return not refusals
