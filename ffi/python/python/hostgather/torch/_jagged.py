"""The batches that collections take and the results that they give, with TorchRec's interface."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

InverseIndices = tuple[list[str], Tensor]


class _Jagged:
    """Values that are divided into bags, by the bags' lengths or by their offsets."""

    def __init__(
        self, values: Tensor, weights: Tensor | None, lengths: Tensor | None, offsets: Tensor | None
    ) -> None:
        if lengths is None and offsets is None:
            raise ValueError("give the bags' lengths or their offsets")
        self._values, self._weights, self._lengths, self._offsets = (
            values,
            weights,
            lengths,
            offsets,
        )

    def values(self) -> Tensor:
        return self._values

    def weights(self) -> Tensor:
        if self._weights is None:
            raise ValueError(f"this {type(self).__name__} has no weights")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def lengths(self) -> Tensor:
        if self._lengths is None:
            self._lengths = self.offsets().diff()
        return self._lengths

    def lengths_or_none(self) -> Tensor | None:
        return self._lengths

    def offsets(self) -> Tensor:
        """Where each bag starts, and where the last one ends."""
        if self._offsets is None:
            self._offsets = F.pad(self.lengths().reshape(-1).cumsum(0), (1, 0))
        return self._offsets

    def offsets_or_none(self) -> Tensor | None:
        return self._offsets

    def device(self) -> torch.device:
        return self._values.device

    def record_stream(self, stream: Any) -> None:
        for tensor in pytree.tree_leaves(self):
            if tensor is not None:
                tensor.record_stream(stream)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Any:
        return pytree.tree_map_only(Tensor, change, self)


class JaggedTensor(_Jagged):
    """One feature's bags: their values in one tensor, and their lengths or offsets."""

    __module__ = "hostgather.torch"

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)

    @staticmethod
    def from_dense(values: list[Tensor], weights: list[Tensor] | None = None) -> JaggedTensor:
        """From a tensor for each bag."""
        lengths = torch.tensor([len(bag) for bag in values], device=values[0].device)
        return JaggedTensor(torch.cat(values), torch.cat(weights) if weights else None, lengths)

    @staticmethod
    def from_dense_lengths(
        values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> JaggedTensor:
        """From a row for each bag, of which the first `lengths` values count."""
        kept = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        return JaggedTensor(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[Tensor]:
        """A tensor for each bag."""
        return list(self._values.split(self.lengths().tolist()))  # type: ignore[no-untyped-call]

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor:
        """A row for each bag, cut or padded to `desired_length`: by default the longest bag's."""
        lengths, values = self.lengths(), self._values
        if desired_length is None:
            desired_length = int(lengths.max()) if len(lengths) else 0
        places = torch.arange(desired_length, device=values.device)
        positions = (self.offsets()[:-1, None] + places).where(
            places < lengths[:, None], len(values)
        )
        return torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])[
            positions
        ]

    def to(self, device: Any, non_blocking: bool = False) -> JaggedTensor:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"JaggedTensor({len(self.lengths())} bags, values={self._values!r})"


class KeyedJaggedTensor(_Jagged):
    """A batch of several features: every bag of the first key, then every bag of the second.

    Args:
        keys: The features' names.
        values: All the ids.
        weights: A factor for each id.
        lengths: The number of ids in each bag.
        offsets: In place of `lengths`: where each bag starts, and where the last one ends.
        stride: The number of bags of each key. By default it follows from the lengths.
        stride_per_key_per_rank: In place of `stride`, where keys have different numbers of bags.
        length_per_key: The number of ids of each key, if it is known. Finding it waits for a GPU.
        inverse_indices: Some keys, and for each the bag that each sample of the batch takes.
    """

    __module__ = "hostgather.torch"

    def __init__(
        self,
        keys: list[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: list[list[int]] | Tensor | None = None,
        *,
        length_per_key: list[int] | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)
        self._keys, self._length_per_key = keys, length_per_key
        self._inverse_indices = inverse_indices
        bags = len(self.offsets()) - 1 if lengths is None else lengths.numel()
        if isinstance(stride_per_key_per_rank, Tensor):
            stride_per_key_per_rank = stride_per_key_per_rank.tolist()
        self._strides_per_rank = stride_per_key_per_rank
        if stride_per_key_per_rank is not None:
            self._strides = [sum(ranks) for ranks in stride_per_key_per_rank]
        else:
            self._strides = [bags // max(len(keys), 1) if stride is None else stride] * len(keys)
        if len(self._strides) != len(keys) or sum(self._strides) != bags:
            raise ValueError(f"{bags} bags cannot be divided among {len(keys)} keys as was said")

    @staticmethod
    def from_lengths_sync(
        keys: list[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        *others: Any,
        **options: Any,
    ) -> KeyedJaggedTensor:
        """A batch that knows how many ids each key has, wherever it is moved."""
        return KeyedJaggedTensor(keys, values, weights, lengths, None, *others, **options).sync()

    @staticmethod
    def from_offsets_sync(
        keys: list[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        *others: Any,
        **options: Any,
    ) -> KeyedJaggedTensor:
        """Like `from_lengths_sync`."""
        return KeyedJaggedTensor(keys, values, weights, None, offsets, *others, **options).sync()

    @staticmethod
    def from_jt_dict(jt_dict: dict[str, JaggedTensor]) -> KeyedJaggedTensor:
        """The opposite of `to_dict`."""
        return _joined(list(jt_dict.items()), None)

    @staticmethod
    def concat(kjt_list: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """The keys of each in turn."""
        return _joined([item for batch in kjt_list for item in batch._items()], None)

    def sync(self) -> KeyedJaggedTensor:
        """Finds how many ids each key has, and where each bag starts. Returns this batch."""
        self.length_per_key()
        return self

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """The size of the batch."""
        if self._inverse_indices is not None:
            return self._inverse_indices[1].shape[-1]
        return max(self._strides, default=0)

    def stride_per_key(self) -> list[int]:
        return self._strides

    def variable_stride_per_key(self) -> bool:
        return self._strides_per_rank is not None

    def inverse_indices_or_none(self) -> InverseIndices | None:
        return self._inverse_indices

    def length_per_key(self) -> list[int]:
        """The number of ids of each key. The first call waits for the batch's device."""
        if self._length_per_key is None:
            self._length_per_key = self.offsets()[_starts(self._strides)].diff().tolist()
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return _starts(self.length_per_key())

    def __getitem__(self, key: str) -> JaggedTensor:
        return self.to_dict()[key]

    def to_dict(self) -> dict[str, JaggedTensor]:
        return dict(self._items())

    def _items(self) -> Iterator[tuple[str, JaggedTensor]]:
        counts = self.length_per_key()
        values = self._values.split_with_sizes(counts)
        weights = None if self._weights is None else self._weights.split_with_sizes(counts)
        lengths = self.lengths().reshape(-1).split_with_sizes(self._strides)
        for index, key in enumerate(self._keys):
            yield (
                key,
                JaggedTensor(values[index], weights[index] if weights else None, lengths[index]),
            )

    def permute(self, indices: list[int]) -> KeyedJaggedTensor:
        """The keys at these places, in this order."""
        items = list(self._items())
        if not indices:
            return KeyedJaggedTensor([], self._values[:0], lengths=self.lengths()[:0])
        return _joined([items[index] for index in indices], self._inverse_indices)

    def split(self, segments: list[int]) -> list[KeyedJaggedTensor]:
        """Batches with these numbers of keys."""
        ranges = itertools.pairwise(_starts(segments))
        return [self.permute(list(range(start, end))) for start, end in ranges]

    def to(self, device: Any, non_blocking: bool = False) -> KeyedJaggedTensor:
        return self._keeping_counts(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> KeyedJaggedTensor:
        return self._keeping_counts(Tensor.pin_memory)

    def _keeping_counts(self, change: Callable[[Tensor], Tensor]) -> KeyedJaggedTensor:
        changed: KeyedJaggedTensor = self._map(change)
        changed._length_per_key = self._length_per_key
        return changed

    def __repr__(self) -> str:
        return (
            f"KeyedJaggedTensor(keys={self._keys}, stride={self.stride()}, values={self._values!r})"
        )


class KeyedTensor:
    """Several features' pooled rows, side by side in one tensor."""

    __module__ = "hostgather.torch"

    def __init__(
        self, keys: list[str], length_per_key: list[int], values: Tensor, key_dim: int = 1
    ) -> None:
        self._keys, self._length_per_key = keys, length_per_key
        self._values, self._key_dim = values, key_dim

    @staticmethod
    def from_tensor_list(
        keys: list[str], tensors: list[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> KeyedTensor:
        widths = [tensor.shape[key_dim] for tensor in tensors]
        return KeyedTensor(keys, widths, torch.cat(tensors, cat_dim), key_dim)

    @staticmethod
    def regroup(keyed_tensors: list[KeyedTensor], groups: list[list[str]]) -> list[Tensor]:
        """For each group of keys, their columns side by side."""
        columns = {key: rows for each in keyed_tensors for key, rows in each.to_dict().items()}
        axis = keyed_tensors[0].key_dim()
        return [torch.cat([columns[key] for key in group], axis) for group in groups]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: list[KeyedTensor], groups: list[list[str]], keys: list[str]
    ) -> dict[str, Tensor]:
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def key_dim(self) -> int:
        return self._key_dim

    def device(self) -> torch.device:
        return self._values.device

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return _starts(self._length_per_key)

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        index = self._keys.index(key)
        start = sum(self._length_per_key[:index])
        return self._values.narrow(self._key_dim, start, self._length_per_key[index])

    def to_dict(self) -> dict[str, Tensor]:
        columns = self._values.split_with_sizes(self._length_per_key, self._key_dim)
        return dict(zip(self._keys, columns, strict=True))

    def to(self, device: Any, non_blocking: bool = False) -> KeyedTensor:
        values = self._values.to(device, non_blocking=non_blocking)
        return KeyedTensor(self._keys, self._length_per_key, values, self._key_dim)

    def record_stream(self, stream: Any) -> None:
        self._values.record_stream(stream)

    def __repr__(self) -> str:
        return f"KeyedTensor(keys={self._keys}, values={self._values!r})"


def _starts(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def _joined(
    features: list[tuple[str, JaggedTensor]], inverse_indices: InverseIndices | None
) -> KeyedJaggedTensor:
    bags = [feature for _, feature in features]
    is_weighted = any(feature.weights_or_none() is not None for feature in bags)
    strides = [len(feature.lengths()) for feature in bags]
    return KeyedJaggedTensor(
        [key for key, _ in features],
        torch.cat([feature.values() for feature in bags]),
        torch.cat([feature.weights() for feature in bags]) if is_weighted else None,
        torch.cat([feature.lengths() for feature in bags]),
        stride_per_key_per_rank=[[each] for each in strides] if len(set(strides)) > 1 else None,
        length_per_key=[len(feature.values()) for feature in bags],
        inverse_indices=inverse_indices,
    )


def _flatten_batch(batch: KeyedJaggedTensor) -> tuple[list[Any], Any]:
    inverse_keys, inverse = batch._inverse_indices or (None, None)
    tensors = [batch._values, batch._weights, batch._lengths, batch._offsets, inverse]
    return tensors, (batch._keys, batch._strides_per_rank, inverse_keys)


def _unflatten_batch(tensors: Any, context: Any) -> KeyedJaggedTensor:
    (values, weights, lengths, offsets, inverse), (keys, strides, inverse_keys) = tensors, context
    inverse_indices = None if inverse is None else (inverse_keys, inverse)
    return KeyedJaggedTensor(
        keys, values, weights, lengths, offsets, None, strides, inverse_indices=inverse_indices
    )


# So that DDP, and whatever else looks for the tensors in a module's arguments, finds them.
pytree.register_pytree_node(KeyedJaggedTensor, _flatten_batch, _unflatten_batch)
pytree.register_pytree_node(
    JaggedTensor,
    lambda bags: ([bags._values, bags._weights, bags._lengths, bags._offsets], None),
    lambda tensors, _: JaggedTensor(*tensors),
)
pytree.register_pytree_node(
    KeyedTensor,
    lambda rows: ([rows._values], (rows._keys, rows._length_per_key, rows._key_dim)),
    lambda tensors, context: KeyedTensor(context[0], context[1], *tensors, context[2]),  # type: ignore[call-arg]
)
