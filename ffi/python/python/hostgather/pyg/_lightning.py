"""PyG's data modules for Lightning, over our loaders."""

from __future__ import annotations

import inspect
from typing import Any

from torch_geometric.data import lightning as pyg

from ._link_loader import LinkNeighborLoader
from ._neighbor_loader import NeighborLoader


class _NoSampler:
    """A placeholder that keeps PyG from building a sampler of its own.

    It takes no arguments, so PyG passes every option on to the loaders.
    """


class _DataModule:
    trainer: Any

    def _start(self, base: Any, sampler_name: str, args: Any, kwargs: dict[str, Any]) -> None:
        given = inspect.signature(base.__init__).bind(self, *args, **kwargs)
        given.apply_defaults()
        loader = given.arguments["loader"]
        is_ours = loader in ("neighbor", "link_neighbor") and given.arguments[sampler_name] is None
        if is_ours:
            given.arguments[sampler_name] = _NoSampler()
        base.__init__(*given.args, **given.kwargs)
        if is_ours:
            self.loader = loader

    def _loader_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Batches go straight to the trainer's GPU, which can then read the tables in place."""
        options.pop("share_memory", None)
        device = self.trainer and self.trainer.strategy.root_device
        return ({"device": device} if device and device.type == "cuda" else {}) | options


class LightningNodeData(_DataModule, pyg.LightningNodeData):  # type: ignore[misc]
    """PyG's `LightningNodeData`, with its arguments, and also those of our `NeighborLoader`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._start(pyg.LightningNodeData, "node_sampler", args, kwargs)

    def dataloader(
        self,
        input_nodes: Any,
        input_time: Any = None,
        input_id: Any = None,
        node_sampler: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The loader of one split."""
        if not isinstance(node_sampler, _NoSampler):
            return super().dataloader(input_nodes, input_time, input_id, node_sampler, **kwargs)
        return NeighborLoader(
            self.data,
            input_nodes=input_nodes,
            input_time=input_time,
            input_id=input_id,
            **self._loader_options(kwargs),
        )


class LightningLinkData(_DataModule, pyg.LightningLinkData):  # type: ignore[misc]
    """PyG's `LightningLinkData`, with its arguments, and also those of our `LinkNeighborLoader`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._start(pyg.LightningLinkData, "link_sampler", args, kwargs)

    def dataloader(
        self,
        input_edges: Any,
        input_labels: Any = None,
        input_time: Any = None,
        input_id: Any = None,
        link_sampler: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The loader of one split."""
        if not isinstance(link_sampler, _NoSampler):
            splits = input_edges, input_labels, input_time, input_id
            return super().dataloader(*splits, link_sampler, **kwargs)
        return LinkNeighborLoader(
            self.data,
            edge_label_index=input_edges,
            edge_label=input_labels,
            edge_label_time=input_time,
            input_id=input_id,
            **self._loader_options(kwargs),
        )
