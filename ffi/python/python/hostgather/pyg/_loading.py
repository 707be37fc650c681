"""What our two loaders do in place of PyG's and torch's: they make batches on the core's threads."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data, HeteroData

from .._arrays import count
from .._batch import RawBatch
from .._epochs import Epochs, RawBatches
from .._frameworks.torch import TORCH
from .._loader import Loader
from .._native import destination
from .._sampling import Seeds
from .._torch_rows import torch_device
from ._attributes import Attributes
from ._dtypes import Dtypes
from ._feature_store import FeatureStore
from ._graphs import node_stores, refuse_bare_tables
from ._plain_filter import restore_adjacency, with_edge_index
from ._ranks import Share, settle_samplers
from ._sampler import Sampler, seed_from


class _State:
    """A loader's mutable state.

    It is a separate object because Lightning replays every attribute assignment on its copy of a
    loader.
    """

    def __init__(self) -> None:
        self.epoch = self.calls = 0
        # What picks the order and the samples of the pass that began last.
        self.epoch_key = 0
        self.sampler: Any = None
        self.epochs: dict[str, Epochs] = {}
        self.attributes: Attributes | None = None
        # The seeds' own `input_id`, by device.
        self.input_ids: dict[torch.device, torch.Tensor] = {}

    def __getstate__(self) -> tuple[int, int]:
        return self.epoch, self.calls

    def __setstate__(self, counts: tuple[int, int]) -> None:
        _State.__init__(self)
        self.epoch, self.calls = counts


class Loading:
    """The methods that `NeighborLoader` and `LinkNeighborLoader` share."""

    # Attributes of PyG's and torch's loaders, which are the subclasses' other bases.
    data: Any
    input_data: Any
    dataset: Any
    sampler: Any
    batch_sampler: Any
    batch_size: Any
    drop_last: bool
    num_workers: int
    generator: Any
    transform: Any
    transform_sampler_output: Any

    dtype: Any = None
    max_edges: int | None = None
    _recorder: Any = None

    @property
    def _sampler(self) -> Any:
        raise NotImplementedError

    def _seeds(self) -> Seeds:
        raise NotImplementedError

    def _prepare(
        self,
        data: Any,
        seeds: torch.Tensor,
        options: dict[str, Any],
        device: Any,
        seed: int | None,
        rank: int,
        world_size: int,
        dtype: Any,
        max_edges: int | None = None,
    ) -> dict[str, Any]:
        """Keeps our own arguments, and returns those for torch's `DataLoader`."""
        share = Share(count(rank, "rank"), count(world_size, "world_size"))
        share = settle_samplers(options, seeds, share, max_edges is not None)
        self.rank, self.world_size, self._recorder = share
        self._state, self._shuffles = _State(), bool(options.get("shuffle"))
        if seed is None and self.world_size > 1 and self._shuffles:
            # Comparing the ranks' generators would hang if only some of them made this loader.
            if options.get("generator") is not None:
                raise ValueError(
                    "ranks whose generators differ would train on some seeds twice and on others "
                    "never; give every rank the same seed= in place of generator="
                )
            seed = 0
        self.seed = None if seed is None else count(seed, "seed")
        self.device = torch_device(device) or _device_of(data)
        self.dtype, self.max_edges = dtype, max_edges
        self._has_order = any(
            options.get(name) is not None for name in ("sampler", "batch_sampler")
        )
        workers, factor = options.get("num_workers", 0), options.get("prefetch_factor")
        self._prefetch = max(workers, 1) * (2 if factor is None else factor)
        self._has_worker_code = workers > 0 and options.get("worker_init_fn") is not None
        # torch refuses these options without workers or without seeds, but our loop can honour
        # them.
        if not workers:
            options |= {"prefetch_factor": None, "persistent_workers": False}
        if options.get("batch_sampler") is None:
            options["batch_size"] = count(options.get("batch_size", 1), "batch_size")
        shuffle = self._shuffles and seeds.numel() > 0
        return options | {"shuffle": shuffle, "drop_last": bool(options.get("drop_last"))}

    def _finish(self, **arguments: Any) -> None:
        """Stores the arguments as attributes, from which Lightning rebuilds a loader."""
        vars(self).update(arguments, neighbor_sampler=self._sampler)
        if self._recorder is not None:
            vars(self).update(batch_sampler=self._recorder)
        if self.max_edges is not None and self._needs_torchs_loop():
            raise ValueError(
                "max_edges needs the loader's own loop, which a worker_init_fn, a neighbor_sampler, "
                "a collate_fn or a filter_fn replaces"
            )
        if isinstance(self._sampler, Sampler):
            self._epochs(self._attributes())

    def check_worker_number_rationality(self) -> None:
        """Gives torch's warning of too many worker processes only if the workers are processes."""
        if self._needs_torchs_loop():
            super().check_worker_number_rationality()  # type: ignore[misc]

    def set_epoch(self, epoch: int) -> None:
        """Sets the number of the next epoch, for the loader's `seed` and its `sampler`."""
        self._state.epoch = count(epoch, "epoch")
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def cache(self, nbytes: int) -> dict[Any, int]:
        """Keeps the rows that will be visited most in the device's memory, as `Loader.cache` does.

        Returns:
            The number of rows cached of each attribute, by name or by `(type, name)`.
        """
        attributes = self._attributes() if isinstance(self._sampler, Sampler) else None
        if attributes is None:
            raise ValueError("only a loader that samples and gathers by itself can fill a cache")
        tables = attributes.tables
        names = (attributes.name_of(table.owner, table.name) for table in tables)
        return dict(zip(names, self._epochs(attributes).cache(tables, nbytes), strict=True))

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Where the time has gone, as from `Loader.stats`. What torch does for a batch is not in it."""
        if self._needs_torchs_loop():
            raise ValueError("only a loader that runs on our own threads has statistics")
        return self._epochs(self._attributes()).stats(reset)

    def __len__(self) -> int:
        if self.max_edges is not None:
            return len(self._epochs(self._attributes()))
        if self.world_size == 1:
            return len(self.batch_sampler)
        return len(next(iter(self._state.epochs.values()), None) or self._shares())

    def __iter__(self) -> Iterator[Any]:
        state = self._state
        state.epoch_key = seed_from(self.generator) if self.seed is None else state.epoch
        if self._recorder is not None:
            self._recorder.seen_batch_indices = []
        if self._needs_torchs_loop():
            batches: Iterator[Any] = super().__iter__()  # type: ignore[misc]
        else:
            attributes, order = self._attributes(), self.batch_sampler if self._has_order else None
            tables = attributes.tables if attributes else []
            raw = self._epochs(attributes).start(tables, state.epoch_key, order)
            batches = _Batches(self, attributes, raw)
        state.epoch += 1
        return batches

    def __call__(self, index: Any) -> Any:
        """The batch of the seeds at these positions."""
        if self._needs_torchs_loop():
            return super().__call__(index)  # type: ignore[misc]
        self._state.calls += 1
        if self.seed is None:
            seed = seed_from(self.generator)
        else:
            seed = (self.seed + (self._state.calls << 32)) % 2**64
        attributes, positions = self._attributes(), torch.as_tensor(index)
        if positions.dtype == torch.bool:
            positions = positions.nonzero()
        tables = attributes.tables if attributes else []
        raw = self._epochs(attributes).make_batch(tables, positions.view(-1).tolist(), seed)
        return self._as_data(attributes, raw)

    def filter_fn(self, out: Any) -> Any:
        """PyG's own way from a sampler's output to a batch, which then goes to the loader's device."""
        refuse_bare_tables(self.data)
        plain = copy.copy(self)
        plain.transform, plain.data = None, with_edge_index(self.data, self._sampler)
        batch = super(Loading, plain).filter_fn(out)  # type: ignore[misc]
        if plain.data is not self.data:
            restore_adjacency(batch, self.data)
        Dtypes(self.dtype).convert(batch)
        if self.device.type != "cpu":
            batch = batch.to(self.device)
        return batch if self.transform is None else self.transform(batch)

    def _needs_torchs_loop(self) -> bool:
        """Whether the user's own code, such as a `collate_fn`, needs torch's `DataLoader` loop."""
        own = [
            kind for kind in type(self).__mro__ if issubclass(kind, Loading) and kind is not Loading
        ]
        is_overridden = any({"collate_fn", "filter_fn"} & vars(kind).keys() for kind in own)
        return is_overridden or self._has_worker_code or not isinstance(self._sampler, Sampler)

    @property
    def _index_sampler(self) -> Any:
        """Where torch's loop gets its batches of positions."""
        return self.batch_sampler if self._has_order else _Positions(self)

    def _shares(self) -> Loader:
        """This rank's positions, in the batches that our own loop would make of them."""
        return Loader(
            {},
            range(len(self.dataset)),
            batch_size=self.batch_size,
            shuffle=self._shuffles,
            seed=self.seed or 0,
            drop_last=self.drop_last,
            rank=self.rank,
            world_size=self.world_size,
            prefetch=0,
        )

    def _attributes(self) -> Attributes | None:
        """The plan for the data as it is now, or None if PyG's `filter_fn` must make the batches."""
        state, data = self._state, self.data
        if not isinstance(data, Data | HeteroData):
            data = data[0]._as_data(self._sampler.graph) if type(data[0]) is FeatureStore else None
        if data is None:
            return None
        if state.attributes is None or not state.attributes.is_current(data):
            state.attributes = Attributes(data, self._sampler, self.dtype, state.attributes)
        is_pygs = self.transform_sampler_output or getattr(self, "custom_cls", None)
        return None if is_pygs else state.attributes

    def _epochs(self, attributes: Attributes | None) -> Epochs:
        state, sampler = self._state, self._sampler.sampler
        if state.sampler is not sampler:
            state.sampler, state.epochs = sampler, {}
        on_host = attributes is None or self._needs_torchs_loop()
        _, device = destination(TORCH, TORCH, "cpu", "cpu" if on_host else self.device)
        if device not in state.epochs:
            rank, world_size = self.rank, self.world_size
            if isinstance(self.sampler, DistributedSampler):
                # So that ranks with the same seed draw differently.
                rank, world_size = self.sampler.rank, self.sampler.num_replicas
            state.epochs[device] = Epochs(
                attributes.tables if attributes else [],
                self._seeds(),
                sampler,
                TORCH,
                device,
                batch_size=self.batch_size or getattr(self.batch_sampler, "batch_size", 1),
                shuffle=self._shuffles or self._has_order,
                seed=self.seed or 0,
                drop_last=self.drop_last,
                rank=rank,
                world_size=world_size,
                prefetch=self._prefetch,
                threads=self.num_workers or None,
                max_edges=self.max_edges,
            )
        return state.epochs[device]

    def _as_data(self, attributes: Attributes | None, raw: RawBatch) -> Any:
        """Turns `raw`, which has the rows of `attributes.tables`, into PyG's batch."""
        if (given_ids := self.input_data.input_id) is not None:
            copies, device = self._state.input_ids, raw.input_ids.device
            if device not in copies:
                copies[device] = given_ids.to(device)
            raw = raw._replace(input_ids=copies[device][raw.input_ids])
        if attributes is None:
            return self.filter_fn(self._sampler.output_of(raw))
        batch = attributes.cut(raw, self.input_data.input_type)
        return batch if self.transform is None else self.transform(batch)


class _Batches(Iterator[Any]):
    """An epoch. Unlike a generator, it goes on after an error, and threads can share it."""

    def __init__(self, loader: Loading, attributes: Attributes | None, raw: RawBatches) -> None:
        self._loader, self._attributes, self._raw = loader, attributes, raw

    def __next__(self) -> Any:
        loader, before = self._loader, self._attributes
        attributes = before and loader._attributes()
        if attributes and before and attributes is not before:
            if attributes.tables != before.tables:
                self._raw.set_tables(attributes.tables)
            self._attributes = attributes
        raw = next(self._raw)
        if loader._recorder is not None:
            loader._recorder.seen_batch_indices.append(raw.input_ids.tolist())
        return loader._as_data(attributes, raw)

    def __len__(self) -> int:
        return len(self._loader)


class _Positions:
    """A batch sampler that follows the loader's epoch, since persistent workers reuse it."""

    def __init__(self, loader: Loading) -> None:
        self._shares, self._state = loader._shares(), loader._state
        self._recorder = loader._recorder

    def __iter__(self) -> Iterator[list[int]]:
        self._shares.set_epoch(self._state.epoch_key)
        for batch in self._shares:
            positions = batch.input_ids.tolist()
            if self._recorder is not None:
                self._recorder.seen_batch_indices.append(positions)
            yield positions

    def __len__(self) -> int:
        return len(self._shares)


def _device_of(data: Any) -> torch.device:
    """Where the data's features say that they are."""
    if isinstance(data, Data | HeteroData):
        features = (store["x"] for store in node_stores(data).values() if "x" in store)
        device = getattr(next(features, None), "device", None)
    else:
        device = data[0]._device if isinstance(data[0], FeatureStore) else None
    return torch.device(device or "cpu")
