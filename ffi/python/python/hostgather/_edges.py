"""Importing edges between raw ids, and the graphs that they make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native, _options
from ._arrays import count
from ._options import Path


class ImportingEdges:
    """The methods of `FeatureStore` that import edges and graphs."""

    _native: Any

    def import_edges(
        self,
        files: Path | Sequence[Path] | Mapping[str, Path],
        *,
        nodes: str | None = None,
        targets: str | None = None,
        text_ids: bool = False,
        replace: bool = False,
        columns: Iterable[str | int] | None = None,
        header: bool | None = None,
        footer: bool | None = None,
        separator: str | None = None,
        quotes: bool | None = None,
        skip_lines: int | None = None,
    ) -> list[str]:
        """Numbers the edges in text files of raw ids, and returns the names of their tables.

        Each file becomes an int64 table with a row for each edge: (source, target) or (source,
        relation, target). The ids are numbered in order of first appearance, in the id maps "nodes"
        and "relations"; `IdMap.load` opens those. Maps that the store has already are extended, so
        its earlier edges keep their meaning. It is atomic, and only the maps are held in memory.

        Args:
            files: Delimited text, plain or gzipped, which is named after its file; a dict from
                names to files; or a folder of `train`, `valid` and `test` files.
            nodes: Another name for the nodes' map, or a table with raw ids whose rows they are.
            targets: The same for the targets, if they are of another kind than the sources.
            text_ids: Keep ids as text even if they are all plain integers.
            replace: Replace tables that have the files' names. A dict's names always replace.
            columns: The source, perhaps the relation, and the target, by name or by number.
            header, footer, separator, quotes, skip_lines: As for `hostgather.open`.

        Raises:
            FormatError: A line is no edge, or a file could be read in two ways. The message names
                the line, or the option that settles which.
        """
        names = list(files) if isinstance(files, Mapping) else []
        paths = _options.as_paths(files.values() if isinstance(files, Mapping) else files)
        if columns is not None and not isinstance(columns, str):
            columns = [str(column) for column in columns]
        reading = _options.for_opening(
            columns=columns,
            header=header,
            footer=footer,
            separator=separator,
            quotes=quotes,
            skip_lines=skip_lines,
        )
        maps = nodes, targets, bool(text_ids)
        return _native.import_edges(self._native, paths, names, maps, reading, replace)

    def import_graph(
        self,
        name: str,
        edges: str | Mapping[tuple[str, str, str], str],
        *,
        num_nodes: int | Mapping[str, int] | None = None,
        undirected: bool = False,
        memory_bytes: int | None = None,
    ) -> None:
        """Saves the graph of a stored table of edges, in bounded memory however many they are.

        It is the graph that `Graph.from_edges` would make, and `Graph.load` opens it. The edges are
        sorted in temporary files in the store's folder. It is atomic, and Ctrl-C changes nothing.

        Args:
            name: The graph's name. It replaces any graph of that name.
            edges: The name of a table with a row for each edge, (source, target) or (source,
                relation, target), or with two rows as `edge_index` has. A dict from edge types to
                such names makes a `TypedGraph`.
            num_nodes: A count, or a dict by node type. By default, the last node is the highest
                that an edge names.
            undirected: Add the reverses, as `from_edges` does.
            memory_bytes: The most memory to sort in. By default 1 GiB, or a quarter of the
                available memory if that is less.
        """
        if num_nodes is not None and isinstance(edges, Mapping) != isinstance(num_nodes, Mapping):
            raise TypeError(
                "num_nodes must be a mapping by type if edges is, and otherwise a count"
            )
        tables = list(edges.items()) if isinstance(edges, Mapping) else [(("", "", ""), edges)]
        counts = num_nodes if isinstance(num_nodes, Mapping | None) else {"": num_nodes}
        nodes = [(kind, count(number, "num_nodes")) for kind, number in (counts or {}).items()]
        limit = None if memory_bytes is None else count(memory_bytes, "memory_bytes")
        _native.import_graph(self._native, name, tables, nodes, bool(undirected), limit)
