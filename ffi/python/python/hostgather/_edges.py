"""Importing edges between raw ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native, _options
from ._options import Path


class ImportingEdges:
    """A part of `FeatureStore`."""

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
