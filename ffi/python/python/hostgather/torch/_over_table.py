"""How a module keeps a table as its weight: through moves and checkpoints."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._create import zeros
from .._torch_rows import torch_device
from ..distributed import ShardedTensor
from . import _views
from ._anchor import Hold
from ._lookup import Lookup, Table, local_part
from ._sharded_checkpoint import with_shard_as
from ._weight import Weight, parameter
from ._whole_table import table_for, whole, whole_of

if TYPE_CHECKING:
    from typing_extensions import Self

_CPU = torch.device("cpu")


class OverTable(nn.Module):
    """What the modules share: a weight that is moved, saved and loaded without a copy.

    On the meta device there is no table yet, and the weight is torch's own `Parameter`.
    """

    # A `state_dict` of version 1 leaves out a table that takes no writes.
    _version = 2

    weight: Any
    padding_idx: int | None

    def _set_up(
        self, rows: int, width: int, given: Any, freeze: bool, device: Any, dtype: Any
    ) -> None:
        if given is None:
            # Before torch 2.8, `get_default_device` overlooks `with torch.device(...)`.
            device = torch.empty(0).device if device is None else device
            dtype = dtype or torch.get_default_dtype()
        elif tuple(given.shape) != (rows, width):
            raise AssertionError("Shape of weight does not match num_embeddings and embedding_dim")
        else:
            device = getattr(given, "device", "cpu") if device is None else device
            dtype = given.dtype
        if str(device) == "meta":
            self._become_meta(torch.Size((rows, width)), dtype, not freeze)
            return
        table = zeros((rows, width), dtype) if given is None else table_for(given)
        if not freeze and not _views.is_writable(local_part(table)):
            raise ValueError(
                "a read-only, quantised or disk table cannot be trained; pass freeze=True, or open "
                "its file with writable=True"
            )
        self.weight = parameter(table, _CPU, None, not freeze)
        if given is None:
            self.reset_parameters()
        self.weight.move(torch_device(device), self.weight.dtype)

    def _become_meta(self, shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> None:
        empty = torch.empty(shape, dtype=dtype, device="meta")
        self._parameters["weight"] = nn.Parameter(empty, requires_grad)
        self._hold_weight()

    @property
    def table(self) -> Table:
        """The table under the weight."""
        if type(self.weight) is not Weight:
            raise RuntimeError("a module on the meta device has no table; call to_empty first")
        return self.weight._table  # type: ignore[no-any-return]

    def reset_parameters(self) -> None:
        """Draws the rows from a normal distribution, as torch does from the same seed."""
        if self.weight.is_meta:
            return
        with torch.no_grad():
            self.weight.normal_()
            if self.padding_idx is not None:
                self.weight[self.padding_idx] = 0

    def _look_up(self, lookup: Lookup) -> torch.Tensor:
        weight: Weight = self.weight
        # Each of the weight's attributes would otherwise be read through `__torch_function__`.
        with torch._C.DisableTorchFunctionSubclass():
            return weight.look_up(lookup)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and not isinstance(param, Weight):
            if not (param is not None and getattr(self._parameters.get(name), "is_meta", False)):
                raise TypeError(
                    "this weight stands for a hostgather table, so it cannot be tied to a dense "
                    "layer or replaced by a tensor; to set its rows, use from_pretrained, "
                    "weight.data.copy_(rows) or weight.data = rows"
                )
            param = param if param.is_meta else weight_over(param)
        super().register_parameter(name, param)
        if name == "weight":
            self._hold_weight()

    def _hold_weight(self) -> None:
        weight = self._parameters["weight"]
        self._hold = Hold(weight) if isinstance(weight, Weight) else None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hold": None}  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold_weight()

    @contextlib.contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Hides the weight, so that torch's own method handles only a subclass's other state."""
        weight, self._parameters["weight"] = self.weight, None
        try:
            yield
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda`, `half` and the like, by seeing what `fn` does to a tiny tensor."""
        weight = self.weight
        sample = fn(torch.zeros(1, dtype=weight.dtype, device=weight.device))
        if sample.is_meta:
            if not weight.is_meta or sample.dtype != weight.dtype:
                self._become_meta(weight.shape, sample.dtype, weight.requires_grad)
        else:
            if weight.is_meta:
                table = zeros(tuple(weight.shape), sample.dtype)
                weight = self.weight = parameter(table, _CPU, None, weight.requires_grad)
            weight.move(torch_device(sample.device), sample.dtype)
            if sample.is_cpu and sample.is_shared():  # type: ignore[no-untyped-call]
                weight.share_memory_()
        with self._without_weight():
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if keep_vars or not isinstance(self.weight, Weight):
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = whole_of(self.weight)
        with self._without_weight():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        arguments = prefix, metadata, strict, missing, unexpected, errors
        if not isinstance(self.weight, Weight):
            return super()._load_from_state_dict(state, *arguments)
        # The hooks must see the weight and its key, which torch's own method then must not.
        hooks = self._load_state_dict_pre_hooks
        for hook in list(hooks.values()):
            hook(state, *arguments)
        key = f"{prefix}weight"
        if key not in state and isinstance(self.table, ShardedTensor):
            state = with_shard_as(key, state, self.table)
        rest = {name: value for name, value in state.items() if name != key}
        self._load_state_dict_pre_hooks = OrderedDict()
        try:
            with self._without_weight():
                super()._load_from_state_dict(rest, *arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks
        if key in state:
            assigns = metadata.get("assign_to_params_buffers", False)
            if problem := self._load_rows(key, state[key], assigns):
                errors.append(problem)
        elif _views.is_writable(local_part(self.table)) or metadata.get("version", 1) > 1:
            missing.append(key)

    def _load_rows(self, key: str, rows: Any, assigns: bool) -> str | None:
        """Returns what is wrong with them, if anything."""
        table, shape = self.table, tuple(self.table.shape)
        if not isinstance(rows, torch.Tensor):
            return f"{key} must be a tensor, not {type(rows).__name__}"
        if tuple(rows.shape) != shape:
            return (
                f"size mismatch for {key}: the checkpoint has shape {tuple(rows.shape)}, "
                f"and the table has {shape}"
            )
        if isinstance(table, ShardedTensor):
            with torch.no_grad():
                whole(table).copy_(rows)
            table._steps.is_half_way = False
        elif assigns and not _views.is_in_a_file(table):
            # As in torch, whoever else has the old rows keeps them as they are.
            self.weight.take_rows(rows, must_take_writes=_views.is_writable(table))
        elif _views.is_writable(table):
            _views.copy_rows(table, rows)
        elif not _views.has_rows(table, rows):
            return (
                f"{key} has other rows than the module's table, which is read-only, quantised or on "
                "disk; pass assign=True to use the checkpoint's in its place"
            )
        return None


def weight_over(dense: torch.Tensor, table: Table | None = None) -> Weight:
    """A weight in the place of torch's parameter: over `table`, or else over its memory."""
    table = table_for(dense, dense.requires_grad) if table is None else table
    weight = parameter(table, _CPU, None, dense.requires_grad)
    weight.move(torch_device(dense.device) or _CPU, dense.dtype)
    return weight
