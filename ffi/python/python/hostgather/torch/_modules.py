"""`Embedding` and `EmbeddingBag`, whose tables stay on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from . import _lookup, _plain
from ._over_table import OverTable
from ._weight import Weight

if TYPE_CHECKING:
    from typing_extensions import Self


class Embedding(OverTable, nn.Embedding):
    """`torch.nn.Embedding` with its table in host memory. Rows come on the ids' device.

    `.to(device)` maps the table for that device, and `.to(dtype)` changes the type of the results;
    neither touches the table. Train it with an optimiser from `hostgather.torch.optim`.

    The arguments are torch's. The gradient is always sparse, whatever `sparse` says.

    Raises:
        ValueError: `max_norm` or `scale_grad_by_freq` is set.
    """

    __module__ = "hostgather.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        _lookup.refuse_missing_options(max_norm, scale_grad_by_freq)
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = _lookup.padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._set_up(num_embeddings, embedding_dim, _weight, _freeze, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A module over a tensor, a `UnifiedTensor` or a `ShardedTensor`, which it uses in place.

        A tensor that is on a GPU, or is not contiguous, is copied to the host.
        """
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        rows, width = _shape_of(embeddings)
        return cls(rows, width, *options, embeddings, freeze)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows that `input` names. An id outside 0 to N-1 is an `IndexError`."""
        if (rows := _plain.look_up(self, input)) is not None:
            return rows
        # `torch.func` and `torch.export` put a plain tensor in the weight's place for one call.
        if type(self.weight) is not Weight:
            return super().forward(input)
        if isinstance(input, torch.Tensor) and input.is_nested:
            rows = self.forward(input.values())
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets())  # type: ignore[attr-defined]
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return self._look_up(_lookup.of_embedding(self.weight._handle.rows, input, *options))


class EmbeddingBag(OverTable, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` with its table in host memory. `Embedding` says how it differs.

    Sums and means are pooled as they are read, and their gradients stay one row a bag.
    """

    __module__ = "hostgather.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        _freeze: bool = False,
    ) -> None:
        _lookup.refuse_missing_options(max_norm, scale_grad_by_freq)
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = _lookup.padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        self._set_up(num_embeddings, embedding_dim, _weight, _freeze, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A module over a tensor, a `UnifiedTensor` or a `ShardedTensor`, which it uses in place."""
        rows, width = _shape_of(embeddings)
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        return cls(
            rows, width, *options, embeddings, include_last_offset, padding_idx, _freeze=freeze
        )

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A row for each bag. An id outside 0 to N-1 is an `IndexError`."""
        is_plain = per_sample_weights is None and _plain.are_plain_bags(input, offsets)
        if is_plain and (rows := _plain.look_up(self, input, offsets, self.mode)) is not None:
            return rows
        if type(self.weight) is not Weight:
            return super().forward(input, offsets, per_sample_weights)
        lookup = _lookup.of_embedding_bag(
            self.weight._handle.rows,
            input,
            offsets,
            self.max_norm,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
        return self._look_up(lookup)


def _shape_of(embeddings: Any) -> tuple[int, int]:
    if len(embeddings.shape) != 2:
        raise AssertionError("Embeddings parameter is expected to be 2-dimensional")
    return embeddings.shape[0], embeddings.shape[1]
