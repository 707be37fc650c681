"""What `state_dict` gives for a table that grows: copies, where torch gives the tensors themselves.

A write to one would miss the table, so it is an error. The exception is torch.distributed.checkpoint,
which loads by writing in place. What it has written is loaded when the table is next used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, final

import torch

from ._read_only import Copied

Tensors = dict[str, torch.Tensor]

_IS_A_COPY = (
    "the state_dict of a DynamicEmbedding or DynamicEmbeddingBag, and of its optimiser, has copies, "
    "so writing to them, as weight averaging does, would not reach the table. Leave that module out "
    "and copy it with load_state_dict, or with take_changes and apply_changes; to edit a checkpoint, "
    "clone() its tensors"
)


class Loan:
    """The tensors of one `state_dict`, from the moment that a loader may start to write them."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self._versions = tensors, _versions_of(tensors)

    def was_written(self) -> bool:
        return _versions_of(self.tensors) != self._versions


@final
class SavedCopy(Copied):
    """One value of such a `state_dict`."""

    _all: Tensors | None = None
    """The plain tensors of all its values. A view of a value has none."""
    _lend: weakref.WeakMethod[Callable[[Tensors], None]]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """torch.distributed.checkpoint asks for this just before it reads or writes a tensor."""
        if self._all is None:
            return self
        if (lend := self._lend()) is not None:
            lend(self._all)
        return self._plain()


def guarded(values: dict[str, Any], lend: Callable[[Tensors], None]) -> dict[str, Any]:
    """`values` for a `state_dict`. The method `lend` is given them before they may be written."""

    def guard(tensor: torch.Tensor) -> torch.Tensor:
        copy: Any = SavedCopy.of(tensor, _IS_A_COPY)
        copy._all, copy._lend = values, weakref.WeakMethod(lend)
        return copy  # type: ignore[no-any-return]

    # The parts of a sharded table are not tensors, and take no writes.
    return {name: guard(x) if isinstance(x, torch.Tensor) else x for name, x in values.items()}


def _versions_of(tensors: Tensors) -> list[int]:
    return [tensor._version for tensor in tensors.values()]
