"""PyG's `NeighborLoader`, on our sampler and threads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from .._batch import Batch
from .._graph import Graph, NeighborSampler
from .._loader import Loader
from .._tensor import UnifiedTensor
from .._torch_rows import as_table, to_torch, torch_device
from ..torch import _TableTensor, as_tensor


class NeighborLoader:
    """PyG's `NeighborLoader` for homogeneous `Data`. It needs neither pyg-lib nor workers.

    Batches are `Data` with the rows of every node and edge attribute, and with `n_id`, `e_id`,
    `input_id`, `batch_size`, `num_sampled_nodes` and `num_sampled_edges`. An attribute may be a
    `UnifiedTensor`. Temporal, weighted, disjoint, induced and bidirectional sampling are refused.

    Args:
        num_workers: How many batches are made at once, on threads. 0 leaves that to the library.
        prefetch_factor: How many batches each of them runs ahead.
        device: Where the batches go. The default is where `data.x` says that it is.
        seed: Picks the shuffles and samples. The default is drawn from `generator` or from torch's
            own, or is 0 with several ranks, which must agree on it.
        rank, world_size: As for `hostgather.Loader`.

    `is_sorted`, `filter_per_worker`, `persistent_workers` and `pin_memory` change nothing here.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: Any = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        batch_size: int = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        generator: torch.Generator | None = None,
        device: Any = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        unsupported = {
            f"{type(data).__name__} as data": not isinstance(data, Data),
            "input_time": input_time is not None,
            f"subgraph_type={subgraph_type}": getattr(subgraph_type, "value", subgraph_type)
            != "directional",
            "disjoint": disjoint,
            "time_attr": time_attr is not None,
            "weight_attr": weight_attr is not None,
            "transform_sampler_output": transform_sampler_output is not None,
            "neighbor_sampler": neighbor_sampler is not None,
            "directed=False": not directed,
        }
        for what in (what for what, asked in unsupported.items() if asked):
            raise NotImplementedError(
                f"hostgather's NeighborLoader does not take {what}; use PyG's own, with "
                "hostgather.torch.as_tensor or hostgather.pyg.FeatureStore"
            )
        if data.edge_index is None:
            raise ValueError("the data needs an edge_index")
        self.data, self.transform = copy.copy(data), transform
        for key, value in data:
            if isinstance(value, UnifiedTensor):
                self.data[key] = as_tensor(value)
        self._device = torch_device(device) or getattr(self.data.x, "device", None) or "cpu"

        store, nodes = self.data._store, self.data.num_nodes
        keys = [key for key, _ in self.data if key not in ("edge_index", "num_nodes")]
        self._node_keys = [key for key in keys if store.is_node_attr(key)]
        self._edge_keys = [k for k in keys if k not in self._node_keys and store.is_edge_attr(k)]
        seeds = torch.arange(nodes) if input_nodes is None else to_torch(input_nodes).cpu()
        self._is_mask = seeds.dtype == torch.bool
        if self._is_mask and seeds.shape != (nodes,):
            raise ValueError(f"a mask of shape {tuple(seeds.shape)} does not fit {nodes} nodes")
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=generator)) if world_size == 1 else 0
        sources, targets = data.edge_index
        graph = Graph.from_edges(sources, targets, nodes)
        self._loader = Loader(
            self._tables(self._node_keys),
            seeds.nonzero().view(-1) if self._is_mask else seeds,
            edge_tables=self._tables(self._edge_keys),
            sampler=NeighborSampler(graph, num_neighbors, replace=replace),
            batch_size=batch_size,
            shuffle=bool(shuffle),
            drop_last=drop_last,
            device=self._device,
            prefetch=max(num_workers, 1) * (2 if prefetch_factor is None else prefetch_factor),
            threads=num_workers or None,
            seed=seed,
            rank=rank,
            world_size=world_size,
        )
        self.batch_size = batch_size

    def _tables(self, keys: list[str]) -> dict[str, UnifiedTensor]:
        """The attributes that can be gathered in place. `_select` serves the others."""

        def is_table(key: str, value: Any) -> bool:
            if isinstance(value, np.ndarray):
                return value.flags.c_contiguous and value.dtype.kind in "biufc"
            return isinstance(value, _TableTensor) or (
                isinstance(value, torch.Tensor)
                and value.is_cpu
                and value.layout == torch.strided
                and value.is_contiguous()
                and not value.requires_grad
                and self.data.__cat_dim__(key, value) in (0, -value.dim())
            )

        return {key: as_table(self.data[key]) for key in keys if is_table(key, self.data[key])}

    def _select(self, key: str, ids: torch.Tensor) -> Any:
        value = self.data[key]
        if not isinstance(value, torch.Tensor):
            if isinstance(value, list | tuple):
                return [value[at] for at in ids.tolist()]
            return value[ids.cpu().numpy() if isinstance(value, np.ndarray) else ids.cpu()]
        axis = self.data.__cat_dim__(key, value)
        return value.index_select(axis, ids.to(value.device)).to(ids.device)

    def _as_data(self, batch: Batch) -> Any:
        out = copy.copy(self.data)
        for key, value in self.data:
            if key in batch:
                out[key] = batch[key]
            elif key in self._node_keys or key in self._edge_keys:
                out[key] = self._select(
                    key, batch.ids if key in self._node_keys else batch.edge_ids
                )
            elif key == "num_nodes":
                out.num_nodes = len(batch.ids)
            elif key != "edge_index" and isinstance(value, torch.Tensor):
                out[key] = value.to(batch.ids.device)
        out.edge_index = batch.edge_index
        for key, ids in (("n_id", batch.ids), ("e_id", batch.edge_ids)):
            if key not in out:
                out[key] = ids
        out.num_sampled_nodes = batch.num_sampled_nodes
        out.num_sampled_edges = batch.num_sampled_edges
        out.input_id = batch.ids[: batch.batch_size] if self._is_mask else batch.input_ids
        out.batch_size = batch.batch_size
        return out if self.transform is None else self.transform(out)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch. Each pass otherwise follows the one before."""
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return map(self._as_data, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __repr__(self) -> str:
        return "NeighborLoader()"
