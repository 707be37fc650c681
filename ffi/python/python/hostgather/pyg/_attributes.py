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
from .._epochs import NamedTable, dtypes_by_name
from .._options import dtype_name
from .._sampling import UNTYPED
from .._tensor import UnifiedTensor
from .._torch_rows import as_table
from . import _adjacency
from ._dtypes import Dtypes
from ._graphs import counts_of, ends_of, fingerprint, is_of_edges, refuse_bare_tables
from ._sampler import Sampler, seed_fields

_EDGE_KEYS = ("adj_t", "edge_index")


class _Attribute(NamedTuple):
    """An attribute with a value for each node or each edge."""

    key: str
    value: Any
    axis: int
    # None if the loader's threads cannot gather it.
    table: UnifiedTensor | None


class _Store:
    """The attributes in one of PyG's stores, by kind. `Data` has one store for nodes and edges."""

    def __init__(self, store: Any, nodes: int | None, edges: int | None, known: Any) -> None:
        self.kind, self.mapping = store._key, store._mapping
        self.of_nodes: list[_Attribute] = []
        self.of_edges: list[_Attribute] = []
        self.whole: list[tuple[str, torch.Tensor]] = []
        for key, value in self.mapping.items():
            if key in _EDGE_KEYS:
                continue
            axis = 0
            if isinstance(value, torch.Tensor | np.ndarray):
                axis = store._parent().__cat_dim__(key, value, store)
            rows = _rows_in(value, axis)
            if rows is not None and rows in (nodes, edges):
                attribute = _describe(key, value, axis, known)
                on_edges = is_of_edges(key, rows, nodes, edges)
                (self.of_edges if on_edges else self.of_nodes).append(attribute)
            elif isinstance(value, torch.Tensor):
                self.whole.append((key, value))
        self._seen = dict(self.mapping)
        self._gathered = [
            one.value
            for one in self.of_nodes + self.of_edges
            if one.table is not None and type(one.value) is torch.Tensor
        ]
        self.edges = next((self.mapping[key] for key in _EDGE_KEYS if key in self.mapping), None)
        self.edges_version = _version_of(self.edges)

    def is_current(self, store: Any) -> bool:
        if store._mapping is not self.mapping or len(self.mapping) != len(self._seen):
            return False
        for key, value in self._seen.items():
            if self.mapping.get(key) is not value:
                return False
        needs_gradient = any(tensor.requires_grad for tensor in self._gathered)
        return not needs_gradient and _version_of(self.edges) == self.edges_version


class Attributes:
    """What a batch does with each attribute that `data` has now."""

    # Each attribute of the nodes or the edges, with its type.
    _all: list[tuple[Any, _Attribute]]

    def __init__(self, data: Any, sampler: Sampler, dtype: Any, before: Attributes | None) -> None:
        refuse_bare_tables(data)
        self.data, self.sampler = data, sampler
        self._is_hetero = isinstance(data, HeteroData)
        nodes, edges = counts_of(sampler.graph)
        # Reuse the earlier tables: wrapping an attribute again would pin it again, and lose its
        # cache.
        known = {id(one.value): one.table for _, one in before._all} if before else {}
        # By type, the plan for its store, if the data has one.
        self._plans: dict[Any, _Store] = {}
        for store in data.stores:
            node_type, edge_type = (store._key, store._key) if self._is_hetero else ("", UNTYPED)
            plan = _Store(store, nodes.get(node_type), edges.get(edge_type), known)
            self._plans[node_type] = self._plans[edge_type] = plan
        self._stores = list(dict.fromkeys(self._plans.values()))
        self._node_types = {kind: at for at, kind in enumerate(nodes)}
        self._edge_types = list(edges)
        plans = self._plans.items()
        self._all = [(kind, one) for kind, it in plans if kind in nodes for one in it.of_nodes]
        self._all += [(kind, one) for kind, it in plans if kind in edges for one in it.of_edges]
        self.dtypes = Dtypes(dtype)
        if before is None:
            dtypes_by_name(dtype, [self.name_of(kind, one.key) for kind, one in self._all])
        else:
            self._check_edges(before)
        self.tables = self._tables()

    def name_of(self, kind: Any, key: str) -> Any:
        return (kind, key) if self._is_hetero else key

    def _check_edges(self, before: Attributes) -> None:
        """Refuses changed edges that have attributes, since the sampler still has the old edges."""
        for kind, sampled in self.sampler.fingerprints.items():
            plan, old = self._plans.get(kind), before._plans.get(kind)
            if plan is None or plan.edges is None:
                continue
            if old and old.edges is plan.edges and old.edges_version == plan.edges_version:
                continue
            ends = ends_of(plan.mapping)
            of_others = [key for key, it in plan.whole if it.shape[:1] == (len(ends[0]),)]
            keys = [one.key for one in plan.of_edges] + of_others
            if keys and fingerprint(ends) != sampled:
                raise ValueError(
                    f"the data's edges have changed, so {keys[0]!r} may no longer be in the order "
                    "of those that this loader samples; make a new loader"
                )

    def is_current(self, data: Any) -> bool:
        stores = data.stores
        if data is not self.data or len(stores) != len(self._stores):
            return False
        return all(plan.is_current(s) for plan, s in zip(self._stores, stores, strict=True))

    def _tables(self) -> list[NamedTable]:
        """The attributes that the loader's threads gather."""
        sampler, tables = self.sampler, []
        has_ids = not sampler.is_hetero or sampler.subgraph_type != SubgraphType.bidirectional
        for kind, (key, value, _, table) in self._all:
            if table is not None and (has_ids or isinstance(kind, str)):
                source = table._source
                is_float = "float" in source.dtype and not _is_derived(value)
                dtype = self.dtypes.of(self.name_of(kind, key), True) if is_float else None
                is_native = dtype is not None and dtype.is_floating_point
                tables.append(
                    NamedTable(kind, key, source, dtype_name(dtype) if is_native else None)
                )
        return tables

    def cut(self, raw: RawBatch, input_type: Any) -> Any:
        """The batch as PyG gives it."""
        raw, out = self.sampler.as_pyg_has_it(raw), copy.copy(self.data)
        for plan, store in zip(self._stores, out.stores, strict=True):
            for key, value in plan.whole:
                store._mapping[key] = value.to(raw.input_ids.device)
        for kind, (ids, subgraph_ids, counts, rows) in zip(
            self._node_types, raw.nodes, strict=True
        ):
            if (fields := self._fields_of(out, kind)) is None:
                continue
            if kind in self._plans:
                _cut(fields, self._plans[kind].of_nodes, ids, rows)
            fields.setdefault("n_id", ids)
            if "num_nodes" in fields:
                fields["num_nodes"] = ids.shape[0]
            if subgraph_ids is not None:
                fields["batch"] = subgraph_ids
            _put(fields, "num_sampled_nodes", counts)
        for kind, part in zip(self._edge_types, raw.edges, strict=True):
            if (fields := self._fields_of(out, kind)) is not None:
                self._cut_edges(fields, kind, part, raw)
        self.dtypes.convert(out)
        _describe_seeds(out, raw, input_type)
        return out

    def _fields_of(self, out: Any, kind: Any) -> Any:
        """The batch's attributes of one type, or None if the type needs no store."""
        if not self._is_hetero:
            return out._store._mapping
        return out[kind]._mapping if kind in self._plans or self.sampler.is_graph_given else None

    def _cut_edges(self, fields: Any, kind: Any, part: Any, raw: RawBatch) -> None:
        edge_index, ids, counts, rows = part
        if "adj_t" in fields:
            sources, targets = (len(raw.nodes[self._node_types[end]][0]) for end in kind[::2])
            order = _adjacency.order_of_entries(edge_index, sources)
            edge_index, ids = edge_index[:, order], None if ids is None else ids[order]
            rows = {key: values[order] for key, values in rows.items()}
            fields["adj_t"] = _adjacency.part_of(
                fields["adj_t"], edge_index, ids, (targets, sources)
            )
        if kind in self._plans:
            _cut(fields, self._plans[kind].of_edges, ids, rows)
        if ids is not None:
            fields.setdefault("e_id", ids)
        if "edge_index" in fields or (self.sampler.is_graph_given and "adj_t" not in fields):
            fields["edge_index"] = edge_index
        if "num_edges" in fields:
            fields["num_edges"] = edge_index.shape[1]
        _put(fields, "num_sampled_edges", counts)


def _version_of(tensor: Any) -> int:
    """A counter that torch increments at each in-place operation on `tensor`."""
    has_version = isinstance(tensor, torch.Tensor) and not tensor.is_inference()
    return int(tensor._version) if has_version else 0


def _rows_in(value: Any, axis: Any) -> int | None:
    if isinstance(value, list | tuple | TensorFrame):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[axis] if isinstance(shape, tuple) and shape and isinstance(axis, int) else None


def _is_derived(value: Any) -> bool:
    """Whether it is `as_tensor(table).float()` or the like, which changes a base table's rows."""
    return hasattr(value, "_finish") and not hasattr(value, "_table")


def _describe(key: str, value: Any, axis: int, known: Any) -> _Attribute:
    base = None
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        is_plain = is_plain and value.is_contiguous() and not (value.is_conj() or value.is_neg())
        base = getattr(value, "_stored" if _is_derived(value) else "_table", None)
        is_stand_in = isinstance(base, UnifiedTensor)
        is_table = (is_plain or is_stand_in) and not value.requires_grad
    elif isinstance(value, np.ndarray):
        is_table = value.flags.c_contiguous and value.dtype.kind in "biufc" and value.dtype.isnative
    elif isinstance(value, list | tuple | TensorFrame):
        return _Attribute(key, value, 0, None)
    else:
        raise TypeError(
            f"{key!r} has a row for each node or edge, but a {type(value).__name__} cannot be cut to "
            "a batch; make it a tensor, or take it out of the data"
        )
    table = None
    if is_table and axis in (0, -value.ndim):
        table = base if isinstance(base, UnifiedTensor) else known.get(id(value))
        table = as_table(value) if table is None else table
    return _Attribute(key, value, axis, table)


def _cut(fields: Any, attributes: list[_Attribute], ids: Any, rows: Any) -> None:
    for attribute in attributes:
        key = attribute.key
        if ids is None:
            del fields[key]
        elif key in rows and _is_derived(attribute.value):
            fields[key] = attribute.value._finish(rows[key], ids.shape)
        elif key in rows:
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
    """Sets a field or, for None, removes it, as PyG's stores do."""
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
