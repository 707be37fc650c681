"""Cutting each attribute of a `Data` or a `HeteroData` down to a batch."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.typing import TensorFrame

from .._batch import RawBatch
from .._epochs import NamedTable
from .._sampling import UNTYPED
from .._tensor import UnifiedTensor
from .._torch_rows import as_table
from ..torch import as_tensor
from ._graphs import is_of_edges, misfit
from ._sampler import Sampler, seed_fields


class _Attribute(NamedTuple):
    """One with a value for each node or each edge."""

    key: str
    value: Any
    axis: int
    version: int
    # None if the loader's threads cannot gather it.
    table: UnifiedTensor | None


class _Store:
    """The plan for one of PyG's stores. `Data` has one, for both its nodes and its edges."""

    def __init__(self, store: Any, nodes: int | None, edges: int | None, known: Any) -> None:
        self.mapping = store._mapping
        self.of_nodes: list[_Attribute] = []
        self.of_edges: list[_Attribute] = []
        self.whole: list[tuple[str, torch.Tensor]] = []
        for key, value in list(self.mapping.items()):
            if key == "edge_index":
                continue
            axis = 0
            if isinstance(value, torch.Tensor | np.ndarray):
                axis = store._parent().__cat_dim__(key, value, store)
            rows = _rows_in(value, axis)
            if rows is not None and rows in (nodes, edges):
                if isinstance(value, UnifiedTensor):
                    store[key] = value = as_tensor(value)
                attribute = _describe(key, value, axis, known)
                on_edges = is_of_edges(key, rows, nodes, edges)
                (self.of_edges if on_edges else self.of_nodes).append(attribute)
            elif isinstance(value, UnifiedTensor) and (nodes, edges) != (None, None):
                raise misfit(key, len(value), "the graph has another number of nodes or edges")
            elif isinstance(value, torch.Tensor):
                self.whole.append((key, value))
        self._seen = dict(self.mapping)
        attributes = self.of_nodes + self.of_edges
        self._tensors = [one for one in attributes if isinstance(one.value, torch.Tensor)]

    def is_current(self, store: Any) -> bool:
        if store._mapping is not self.mapping or len(self.mapping) != len(self._seen):
            return False
        for key, value in self._seen.items():
            if self.mapping.get(key) is not value:
                return False
        return all(version_of(one.value) == one.version for one in self._tensors)


class Attributes:
    """What a batch does with each attribute that `data` has now."""

    def __init__(self, data: Any, sampler: Sampler, before: Attributes | None) -> None:
        self.data, self.sampler, graph = data, sampler, sampler.graph
        # Wrapping an attribute again would pin it again, and lose its cache.
        known = {id(one.value): one.table for _, one in before._all} if before else {}
        # For each store: its plan, and its places among a raw batch's nodes and edges.
        self._stores: list[tuple[_Store, int | None, int | None]] = []
        self._all: list[tuple[Any, _Attribute]] = []
        if isinstance(data, HeteroData):
            nodes: Any = graph.num_nodes
            edges: Any = graph.num_edges
            places = {kind: at for kinds in (nodes, edges) for at, kind in enumerate(kinds)}
            for store in data.stores:
                kind = store._key
                plan = _Store(store, nodes.get(kind), edges.get(kind), known)
                self._stores.append(
                    (plan, *(places[kind] if kind in kinds else None for kinds in (nodes, edges)))  # type: ignore[arg-type]
                )
                self._all += [(kind, one) for one in plan.of_nodes + plan.of_edges]
        else:
            plan = _Store(data._store, graph.num_nodes, graph.num_edges, known)  # type: ignore[arg-type]
            self._stores.append((plan, 0, 0))
            self._all += [("", one) for one in plan.of_nodes]
            self._all += [(UNTYPED, one) for one in plan.of_edges]
        self._versions = {(id(one.value), one.key): one.version for _, one in self._all}

    def is_current(self, data: Any) -> bool:
        stores = data.stores
        if data is not self.data or len(stores) != len(self._stores):
            return False
        return all(plan.is_current(s) for (plan, _, _), s in zip(self._stores, stores, strict=True))

    def tables(self) -> list[NamedTable]:
        """The attributes that the loader's threads gather."""
        sampler = self.sampler
        has_ids = not sampler.is_hetero or sampler.subgraph_type != SubgraphType.bidirectional
        return [
            NamedTable(kind, one.key, one.table._source)
            for kind, one in self._all
            if one.table is not None and (has_ids or isinstance(kind, str))
        ]

    def cut(self, raw: RawBatch, gathered: Attributes, input_type: Any) -> Any:
        """The batch as PyG gives it. The rows in `raw` are from the tables of `gathered`."""
        raw, out = self.sampler.as_pyg_has_it(raw), copy.copy(self.data)
        device = raw.input_ids.device
        is_stale = None if gathered is self else gathered._has_changed
        for (plan, of_nodes, of_edges), store in zip(self._stores, out.stores, strict=True):
            fields = store._mapping
            for key, value in plan.whole:
                fields[key] = value.to(device)
            if of_nodes is not None:
                ids, subgraph_ids, counts, rows = raw.nodes[of_nodes]
                _cut(fields, plan.of_nodes, ids, rows, is_stale)
                fields.setdefault("n_id", ids)
                if "num_nodes" in fields:
                    fields["num_nodes"] = ids.shape[0]
                if subgraph_ids is not None:
                    fields["batch"] = subgraph_ids
                _put(fields, "num_sampled_nodes", counts)
            if of_edges is not None:
                edge_index, ids, counts, rows = raw.edges[of_edges]
                _cut(fields, plan.of_edges, ids, rows, is_stale)
                if ids is not None:
                    fields.setdefault("e_id", ids)
                if "edge_index" in fields:
                    fields["edge_index"] = edge_index
                if "num_edges" in fields:
                    fields["num_edges"] = edge_index.shape[1]
                _put(fields, "num_sampled_edges", counts)
        _describe_seeds(out, raw, input_type)
        return out

    def _has_changed(self, attribute: _Attribute) -> bool:
        return self._versions.get((id(attribute.value), attribute.key)) != attribute.version


def version_of(tensor: Any) -> int:
    """A number that each of torch's in-place operations on `tensor` raises."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _rows_in(value: Any, axis: Any) -> int | None:
    if isinstance(value, list | tuple | TensorFrame):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[axis] if isinstance(shape, tuple) and shape and isinstance(axis, int) else None


def _describe(key: str, value: Any, axis: int, known: Any) -> _Attribute:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        is_plain = is_plain and value.is_contiguous() and not (value.is_conj() or value.is_neg())
        is_stand_in = isinstance(getattr(value, "_table", None), UnifiedTensor)
        is_table = (is_plain or is_stand_in) and not value.requires_grad
    elif isinstance(value, np.ndarray):
        is_table = value.flags.c_contiguous and value.dtype.kind in "biufc" and value.dtype.isnative
    elif isinstance(value, list | tuple | TensorFrame):
        return _Attribute(key, value, 0, 0, None)
    else:
        raise TypeError(
            f"{key!r} has a row for each node or edge, but a {type(value).__name__} cannot be cut to "
            "a batch; make it a tensor, or take it out of the data"
        )
    table = None
    if is_table and axis in (0, -value.ndim):
        table = as_table(value) if known.get(id(value)) is None else known[id(value)]
    version = version_of(value) if isinstance(value, torch.Tensor) else 0
    return _Attribute(key, value, axis, version, table)


def _cut(fields: Any, attributes: list[_Attribute], ids: Any, rows: Any, is_stale: Any) -> None:
    for attribute in attributes:
        key = attribute.key
        if ids is None:
            del fields[key]
        elif key in rows and not (is_stale and is_stale(attribute)):
            fields[key] = rows[key]
        else:
            fields[key] = _select(attribute, ids)


def _select(attribute: _Attribute, ids: torch.Tensor) -> Any:
    value = attribute.value
    if isinstance(value, list | tuple):
        return [value[at] for at in ids.tolist()]
    if isinstance(value, np.ndarray):
        rows = value[(slice(None),) * (attribute.axis % value.ndim) + (ids.cpu().numpy(),)]
        if rows.dtype.kind not in "biufc":
            return rows
        return torch.from_numpy(np.ascontiguousarray(rows, rows.dtype.newbyteorder("="))).to(
            ids.device
        )
    if isinstance(value, torch.Tensor):
        return value.index_select(attribute.axis, ids.to(value.device)).to(ids.device)
    return value[ids.to(value.device)].to(ids.device)


def _put(fields: dict[str, Any], key: str, value: Any) -> None:
    """As in PyG's stores, None removes."""
    if value is None:
        fields.pop(key, None)
    else:
        fields[key] = value


def _describe_seeds(out: Any, raw: RawBatch, input_type: Any) -> None:
    def fields_of(kind: Any) -> Any:
        return (out._store if input_type is None else out[kind])._mapping

    own, described = fields_of(input_type), seed_fields(raw)
    own["input_id"] = raw.input_ids
    if raw.link_index is None:
        own["batch_size"] = raw.batch_size
    if raw.negative_index is None:
        for key, value in described.items():
            _put(own, key, value)
        return
    own.pop("edge_label_index", None)
    own.pop("edge_label_time", None)
    source, *_, target = input_type or (None, None)
    for key, value in described.items():
        if key != "src_index":
            _put(fields_of(target), key, value)
        if not key.startswith("dst"):
            _put(fields_of(source), key, value)
