"""`EmbeddingBagCollection` and `EmbeddingCollection`, with TorchRec's interface."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._arrays import count
from .._devices import name_of
from .._tracing import outside_graph
from . import _joint_lookup
from ._configs import EmbeddingBagConfig, EmbeddingConfig, dtype_in, initialise, mode_in
from ._jagged import JaggedTensor, KeyedTensor
from ._joint import Batch, JointTables, Member, collections, naming
from ._lookup import needs_gradient, pool
from ._modules import Embedding, EmbeddingBag
from ._weight import Weight

# A program may shuffle its keys in every batch.
_MOST_KEY_ORDERS = 64
_PLAIN_FORWARDS = Embedding.forward, EmbeddingBag.forward
_numbers = itertools.count()


class _Table(nn.Module):
    """One table's module. It draws its rows as its config says, also when it leaves `meta`."""

    _config: EmbeddingConfig | None = None
    weight: Any

    def reset_parameters(self) -> None:
        if self._config is None:
            # TorchRec draws these first too, so a seed gives the same model.
            super().reset_parameters()  # type: ignore[misc]
        elif not self.weight.is_meta:
            initialise(self.weight, self._config)

    def configure(self, config: EmbeddingConfig) -> None:
        self._config = config
        self.reset_parameters()


class _BagTable(_Table, EmbeddingBag):
    pass


class _RowTable(_Table, Embedding):
    pass


class _Collection(nn.Module):
    """What the two collections share. Stored pickles name them and their tables' classes."""

    _tables_name: str

    def _set_up(self, configs: Sequence[EmbeddingConfig], modes: Sequence[str | None]) -> None:
        if not configs:
            raise ValueError("a collection needs at least one table")
        for name, uses in Counter(config.name for config in configs).items():
            if uses > 1:
                raise ValueError(f"Duplicate table name {name}")
            if not name or "." in name or hasattr(nn.ModuleDict(), name):
                raise ValueError(
                    f"a table cannot be named {name!r}: its name is a key of a ModuleDict, so it "
                    "must not be empty, hold a dot, or be one of that class's attributes"
                )
        for config in configs:
            if isinstance(config.feature_names, str):
                raise TypeError(f"the feature_names of {config.name!r} must be a list of names")
            config.feature_names = config.feature_names or [config.name]
        self._members = [
            Member(list(config.feature_names), mode)
            for config, mode in zip(configs, modes, strict=True)
        ]
        uses_of = Counter(name for config in configs for name in config.feature_names)
        self._names_by_table = [
            [
                name if uses_of[name] == 1 else f"{name}@{config.name}"
                for name in config.feature_names
            ]
            for config in configs
        ]
        self._names = [name for names in self._names_by_table for name in names]
        self._features = [name for config in configs for name in config.feature_names]
        self._widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        self._start()

    def _start(self) -> None:
        self._joints: dict[tuple[str, ...], JointTables] = {}
        self._number = next(_numbers)
        collections[self._number] = self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_joints": None}  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start()

    def _table_modules(self) -> Any:
        return self._modules[self._tables_name]._modules.values()  # type: ignore[union-attr]

    def _weights(self) -> list[Any]:
        return [module._parameters.get("weight") for module in self._table_modules()]

    def _has_altered_table(self) -> bool:
        """Whether calling a table's module would do more, or other, than its config says."""
        for module, member in zip(self._table_modules(), self._members, strict=True):
            # `getattr` is slow on a module, above all for a name that it lacks.
            own = module.__dict__
            if (
                own["_forward_hooks"]
                or own["_forward_pre_hooks"]
                or own["_backward_hooks"]
                or own["_backward_pre_hooks"]
                or own.get("padding_idx") is not None
                or own.get("mode") != member.mode
                or "forward" in own
                or type(module).forward not in _PLAIN_FORWARDS
            ):
                return True
        return False

    def _check_widths(self, weights: list[Any]) -> None:
        """Results are divided among the features by the widths in the configs."""
        widths = dict(zip(self._names, self._widths, strict=True))
        for names, weight in zip(self._names_by_table, weights, strict=True):
            if weight is not None and weight.shape[1] != widths[names[0]]:
                raise ValueError(
                    f"the table of {names[0]!r} now has {weight.shape[1]} columns, but its config "
                    f"says {widths[names[0]]}; make a new collection for another width"
                )

    def _joint_tables(self, weights: list[Any], keys: tuple[str, ...]) -> JointTables | None:
        """None unless every weight stands for a table."""
        tables = [getattr(weight, "_table", None) for weight in weights]
        joint = self._joints.get(keys)
        if joint is not None and all(map(operator.is_, tables, joint.tables)):
            return joint
        if any(table is None for table in tables):
            return None
        self._check_widths(weights)
        # Those for other orders of keys would keep a table that has been replaced alive.
        any_joint = next(iter(self._joints.values()), None)
        is_stale = any_joint is not None and any(map(operator.is_not, tables, any_joint.tables))
        if is_stale or len(self._joints) >= _MOST_KEY_ORDERS:
            self._joints.clear()
        joint = self._joints[keys] = JointTables(tables, self._members, keys)  # type: ignore[arg-type]
        return joint

    def _look_up(self, keys: Sequence[str], batch: Batch) -> torch.Tensor:
        """As `JointTables.read`, with gradients."""
        weights, keys = self._weights(), tuple(keys)
        if self._has_altered_table():
            return self._look_up_in_turn(keys, batch)
        # A per-id weight's gradient needs its row, which pooling never stores.
        if needs_gradient(batch.weights):
            return self._pool_in_torch(keys, batch)
        if torch.compiler.is_compiling():
            return self._trace(weights, keys, batch)
        if (joint := self._joint_tables(weights, keys)) is None:
            return self._look_up_in_turn(keys, batch)
        if torch._C._get_tracing_state():
            raise RuntimeError("torch.jit cannot trace a hostgather table; use torch.compile")
        return _joint_lookup.look_up(joint, weights, batch)

    def _trace(self, weights: list[Any], keys: tuple[str, ...], batch: Batch) -> torch.Tensor:
        from . import _compiled_joint

        if any(type(weight) is not Weight for weight in weights):
            return outside_graph(_Collection._look_up, self, keys, batch)  # type: ignore[no-any-return]
        with torch._C.DisableTorchFunctionSubclass():
            anchors = [weight._handle.anchor for weight in weights if needs_gradient(weight)]
        if any(anchor is None for anchor in anchors):
            return outside_graph(_Collection._look_up, self, keys, batch)  # type: ignore[no-any-return]
        if batch.offsets is not None:
            shape = [(batch.offsets.shape[0] - 1) // len(keys), sum(self._widths)]
        else:
            shape = [sum(self._sizes(keys, batch.ids_per_key or []))]
        return _compiled_joint.look_up(self._number, keys, anchors, shape, batch)

    def _sizes(self, keys: Sequence[str], ids_per_key: list[int]) -> list[int]:
        """The elements of each feature's rows."""
        counts = dict(zip(keys, ids_per_key, strict=True))
        return [
            counts.get(name, 0) * width
            for name, width in zip(self._features, self._widths, strict=True)
        ]

    def _pool_in_torch(self, keys: tuple[str, ...], batch: Batch) -> torch.Tensor:
        """Gathers every feature's rows in one call, and has torch pool them."""
        ends = batch.ends(len(keys))
        ids_per_key = [end - start for start, end in itertools.pairwise(ends)]
        rows = self._look_up(keys, Batch(batch.ids, None, None, ids_per_key))
        each = rows.split_with_sizes(self._sizes(keys, ids_per_key))
        features = zip(batch.lookups(self._members, keys), each, self._widths, strict=True)
        return torch.cat(
            [pool(own.view(-1, width), lookup) for (*_, lookup), own, width in features], 1
        )

    def _look_up_in_turn(self, keys: tuple[str, ...], batch: Batch) -> torch.Tensor:
        """The same by each table's own module, for altered ones and weights that are plain tensors."""
        modules, results = list(self._table_modules()), []
        self._check_widths(self._weights())
        for index, name, lookup in batch.lookups(self._members, keys):
            with naming(name):
                if lookup.mode is not None:
                    results.append(modules[index](*lookup[:3]))
                elif self._members[index].mode is None:
                    results.append(modules[index](lookup.ids).flatten())
                else:
                    results.append(
                        nn.functional.embedding(lookup.ids, modules[index].weight).flatten()
                    )
        return torch.cat([result.float() for result in results], -1)

    @property
    def device(self) -> torch.device:
        """Where the collection was last moved."""
        return next(iter(self._table_modules())).weight.device  # type: ignore[no-any-return]

    def reset_parameters(self) -> None:
        """Draws every table's rows again."""
        for module in self._table_modules():
            module.reset_parameters()

    def cache(self, nbytes: int, *, device: Any = None) -> dict[str, int]:
        """Keeps rows in a GPU's memory, within `nbytes` for all the tables together.

        Tables are cached whole from the smallest up, while they fit. The others share the rest
        equally, for their first rows. Training keeps the caches up to date. To choose a table's
        rows by their scores, call `cache` on its own module's `.table`.

        Args:
            nbytes: The budget. 0 removes the caches.
            device: By default, where the collection was last moved.

        Returns:
            How many rows of each table are cached.
        """
        tables = [module.table for module in self._table_modules()]
        native = JointTables(tables, self._members, None).native
        rows = native.cache(name_of(device or self.device), count(nbytes, "nbytes"))
        return dict(zip(self._modules[self._tables_name]._modules, rows, strict=True))  # type: ignore[union-attr]


class EmbeddingBagCollection(_Collection):
    """TorchRec's `EmbeddingBagCollection`, with its tables in host memory.

    One native call pools every feature, and one applies a step of an optimiser from
    `hostgather.torch.optim`. Each table is an `EmbeddingBag` in `embedding_bags`, under its name.

    Args:
        tables: An `EmbeddingBagConfig` for each table: ours, or TorchRec's.
        is_weighted: Whether each id's row is multiplied by the batch's weight for it.
        device: Where the results will be wanted, or "meta" to allocate nothing yet.
    """

    __module__ = "hostgather.torch"
    _tables_name = "embedding_bags"

    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], is_weighted: bool = False, device: Any = None
    ) -> None:
        super().__init__()
        self._configs, self._is_weighted = list(tables), is_weighted
        modes = [mode_in(config) for config in self._configs]
        if is_weighted and "mean" in modes:
            raise ValueError("a weighted collection needs PoolingType.SUM in every table")
        self._set_up(self._configs, modes)
        self.embedding_bags = nn.ModuleDict()
        for config, mode in zip(self._configs, modes, strict=True):
            shape, dtype = (config.num_embeddings, config.embedding_dim), dtype_in(config)
            self.embedding_bags[config.name] = _BagTable(
                *shape, mode=mode, include_last_offset=True, device=device, dtype=dtype
            )
        for config, module in zip(self._configs, self._table_modules(), strict=True):
            module.configure(config)

    def forward(self, features: Any) -> KeyedTensor:
        """Pools a `KeyedJaggedTensor`, ours or TorchRec's. Keys that no table names are passed over.

        Returns:
            A float32 row for each sample, on the batch's device. It has the tables' features in
            order. One that several tables serve is named `feature@table`.

        Raises:
            IndexError: An id is outside 0 to N-1. The message names its feature.
        """
        offsets, inverse = features.offsets(), features.inverse_indices_or_none()
        if features.variable_stride_per_key():
            offsets = _with_even_strides(offsets, features.stride_per_key(), inverse is not None)
        batch = Batch(
            features.values(), offsets, features.weights() if self._is_weighted else None, None
        )
        rows = self._look_up(features.keys(), batch)
        if inverse is not None:
            columns = zip(self._features, rows.split_with_sizes(self._widths, 1), strict=True)
            rows = torch.cat([own[inverse[1][inverse[0].index(name)]] for name, own in columns], 1)
        return KeyedTensor(self._names, self._widths, rows)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs


class EmbeddingCollection(_Collection):
    """TorchRec's `EmbeddingCollection`: an `EmbeddingBagCollection` that does not pool.

    Each table is an `Embedding` in `embeddings`, under its name. Their widths may differ.

    Args:
        tables: An `EmbeddingConfig` for each table: ours, or TorchRec's.
        device: Where the results will be wanted, or "meta" to allocate nothing yet.
        need_indices: Whether each result carries its ids, as its weights.
    """

    __module__ = "hostgather.torch"
    _tables_name = "embeddings"

    def __init__(
        self, tables: Sequence[EmbeddingConfig], device: Any = None, need_indices: bool = False
    ) -> None:
        super().__init__()
        self._configs, self._need_indices = list(tables), need_indices
        self._set_up(self._configs, [None] * len(self._configs))
        self.embeddings = nn.ModuleDict()
        for config in self._configs:
            shape = config.num_embeddings, config.embedding_dim
            self.embeddings[config.name] = table = _RowTable(
                *shape, device=device, dtype=dtype_in(config)
            )
            table.configure(config)

    def forward(self, features: Any) -> dict[str, JaggedTensor]:
        """The float32 rows of each feature's ids, in its bags.

        The results' shapes depend on how many ids each key has. A batch that was made by
        `from_lengths_sync` or `from_offsets_sync` knows that, and any other waits for its device.
        """
        keys, ids, ids_per_key = features.keys(), features.values(), features.length_per_key()
        rows = self._look_up(keys, Batch(ids, None, None, ids_per_key))
        lengths = features.lengths().reshape(-1).split_with_sizes(features.stride_per_key())
        ids_of = ids.split_with_sizes(ids_per_key) if self._need_indices else [None] * len(keys)
        places = {name: key for key, name in enumerate(keys)}
        each = rows.split_with_sizes(self._sizes(keys, ids_per_key))
        return {
            name: JaggedTensor(own.view(ids_per_key[key], width), ids_of[key], lengths[key])
            for name, key, width, own in zip(
                self._names,
                [places[name] for name in self._features],
                self._widths,
                each,
                strict=True,
            )
        }

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        if len(set(self._widths)) > 1:
            raise ValueError("the tables have different widths; embedding_configs() gives each")
        return self._widths[0]

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table


def _with_even_strides(offsets: torch.Tensor, strides: list[int], may_differ: bool) -> torch.Tensor:
    """Gives every key as many bags as the longest has, by adding empty ones."""
    if len(set(strides)) < 2:
        return offsets
    if not may_differ:
        raise ValueError("keys with different numbers of bags need inverse_indices")
    ends = torch.tensor(strides, device="cpu").cumsum(0)[:, None]
    places = (
        ends
        - torch.tensor(strides, device="cpu")[:, None]
        + torch.arange(max(strides), device="cpu")
    )
    return offsets[torch.cat([places.minimum(ends).flatten(), ends[-1]])]
