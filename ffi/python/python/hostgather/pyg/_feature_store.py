"""PyG's `FeatureStore` over tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric import data as pyg
from torch_geometric.data.feature_store import _FieldStatus

from .._graph import Graph
from .._sampling import TypedGraph
from .._tensor import UnifiedTensor
from .._torch_rows import as_table, rows_of, to_torch, torch_device
from ..torch import as_tensor

_Key = tuple[Any, Any]


class _Attr(pyg.TensorAttr):  # type: ignore[misc]
    """A `TensorAttr` that takes NumPy indices, on which PyG's `!=` gives an array."""

    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _FieldStatus.UNSET

    def __eq__(self, other: object) -> bool:
        """Unlike PyG's, this compares across classes, and takes indices that are arrays."""
        if not isinstance(other, pyg.TensorAttr):
            return NotImplemented
        return _key(self) == _key(other) and _is_same_index(self.index, other.index)

    def __repr__(self) -> str:
        return repr(pyg.TensorAttr(self.group_name, self.attr_name, self.index))

    @classmethod
    def cast(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is pyg.TensorAttr:
            return cls(args[0].group_name, args[0].attr_name, args[0].index)
        return super().cast(*args, **kwargs)


class _Listed(_Attr):
    """An attribute that a loader got from `get_all_tensor_attrs`."""


class FeatureStore(pyg.FeatureStore):  # type: ignore[misc]
    """Node features for PyG's loaders and ours, which take it in a pair with a `GraphStore`.

    Tensors and arrays that are put in it are wrapped, not copied. Putting or updating every row
    replaces a table; doing so for some rows writes to it in place.

    Args:
        tables: Tables to begin with, by `name` or by `(node_type, name)`.
        device: Where gathered rows go. PyG's ids are on the host, so this is what makes a GPU read
            the tables in place. With workers it needs the loader's `filter_per_worker=False`.
    """

    # The last graph and tables that `_as_data` was called for, and its result.
    _data: tuple[Any, list[Any], Any] = None, [], None

    def __init__(self, tables: Mapping[Any, Any] | None = None, *, device: Any = None) -> None:
        super().__init__(tensor_attr_cls=_Attr)
        self._device = torch_device(device)
        self._tables: dict[_Key, UnifiedTensor] = {}
        tables = {} if tables is None else tables
        for key in tables:
            group, name = key if isinstance(key, tuple) else (None, key)
            self.put_tensor(tables[key], group, name, None)

    def _put_tensor(self, tensor: Any, attr: _Attr) -> bool:
        group, name = key = _key(attr)
        if isinstance(group, tuple) or str(name).startswith("edge_"):
            raise ValueError(
                f"{name!r} is an edge feature, which PyG's loaders would index by node id or leave "
                "out; index its table by batch.e_id, or use hostgather.pyg.NeighborLoader"
            )
        old = self._tables.get(key)
        if old is not None and not _is_every_row(attr.index, len(old)):
            old[attr.index] = tensor
            return True
        table = as_table(tensor)
        if old is None and not _is_every_row(attr.index, len(table)):
            raise ValueError(f"there is no table {key} to put some rows in; use index=None first")
        if attr.index is not None and old is not None and len(table) != len(old):
            raise ValueError(f"the index names {len(old)} rows, but {len(table)} were given")
        self._tables[key] = table
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Writes the rows that the index names, and keeps the others."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: _Attr) -> torch.Tensor:
        table, index = self._tables[_key(attr)], attr.index
        if index is None or isinstance(index, slice):
            # Samplers ask for whole columns, such as times, and read them on the host.
            return to_torch(table[index or slice(None)])
        ids = torch.as_tensor(index)
        if ids.dtype == torch.bool:
            ids = torch.arange(len(table), device=ids.device)[ids]
        return rows_of(table, ids, self._device)

    def _multi_get_tensor(self, attrs: list[_Attr]) -> list[torch.Tensor]:
        listed = [attr for attr in attrs if isinstance(attr, _Listed)]
        for attr in listed:
            if attr.index is listed[0].index and attr.group_name != listed[0].group_name:
                raise ValueError(
                    f"the groups {listed[0].group_name!r} and {attr.group_name!r} were asked for "
                    "the same nodes; for a homogeneous graph, keep one group in the store"
                )
        return [self._get_tensor(attr) for attr in attrs]

    def _remove_tensor(self, attr: _Attr) -> bool:
        table = self._tables.get(_key(attr))
        if table is not None and not _is_every_row(attr.index, len(table)):
            raise ValueError("some rows cannot be removed; use index=None to remove the table")
        return self._tables.pop(_key(attr), None) is not None

    def _get_tensor_size(self, attr: _Attr) -> tuple[int, ...] | None:
        table, index = self._tables.get(_key(attr)), attr.index
        if table is None:
            return None
        rows = torch.empty(()).expand(len(table))[slice(None) if index is None else index]
        return (*rows.shape, *table.shape[1:])

    def get_all_tensor_attrs(self) -> list[_Attr]:
        """A fresh attribute for each table. A group's tables must have equal lengths."""
        firsts: dict[Any, tuple[Any, int]] = {}
        for (group, name), table in self._tables.items():
            first, rows = firsts.setdefault(group, (name, len(table)))
            if len(table) != rows:
                raise ValueError(
                    f"{first!r} has {rows} rows and {name!r} has {len(table)}, but PyG's loaders "
                    "index both by node id; keep edge features and splits out of this store"
                )
        return [_Listed(group, name) for group, name in self._tables]

    def _as_data(self, graph: Graph | TypedGraph) -> Any:
        """The tables as a `Data` or a `HeteroData`, or None unless all are of the graph's nodes.

        The result is reused while the graph and the tables stay the same.
        """
        tables = [(key, id(table)) for key, table in self._tables.items()]
        if self._data[0] is not graph or self._data[1] != tables:
            self._data = graph, tables, _data_of(self._tables, graph)
        return self._data[2]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data": (None, [], None)}

    def __len__(self) -> int:
        return len(self._tables)

    __hash__ = object.__hash__


def _key(attr: _Attr) -> _Key:
    return attr.group_name, attr.attr_name


def _data_of(tables: dict[_Key, UnifiedTensor], graph: Graph | TypedGraph) -> Any:
    no_edges = torch.empty(2, 0, dtype=torch.int64)
    if isinstance(graph, Graph):
        data = pyg.Data(edge_index=no_edges, num_nodes=graph.num_nodes)
        stores = {group: data for group, _ in list(tables)[:1]}
    else:
        data = pyg.HeteroData({kind: {"num_nodes": n} for kind, n in graph.num_nodes.items()})
        stores = dict(data.node_items())
        for kind in graph.num_edges:
            data[kind].edge_index = no_edges
    for (group, name), table in tables.items():
        if group not in stores or len(table) != stores[group].num_nodes:
            return None
        stores[group][name] = rows = as_tensor(table)
        # `Data` cuts a name such as "face" or "class_index" along its last axis.
        if data.__cat_dim__(name, rows) not in (0, -rows.dim()):
            return None
    return data


def _is_same_index(a: Any, b: Any) -> bool:
    arrays = [x for x in (a, b) if isinstance(x, torch.Tensor | np.ndarray)]
    if len(arrays) == 2:
        return torch.as_tensor(a).tolist() == torch.as_tensor(b).tolist()
    return not arrays and bool(a == b)


def _is_every_row(index: Any, rows: int) -> bool:
    if index is None:
        return True
    if isinstance(index, slice):
        return range(rows)[index] == range(rows)
    ids = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    return ids.dtype != bool and ids.shape == (rows,) and np.array_equal(ids, np.arange(rows))
