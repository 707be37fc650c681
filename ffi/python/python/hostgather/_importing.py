"""Importing files into a store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from . import _native, _options
from ._options import Path


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a table's name is text, not {name!r}")
    return name


class Importing:
    """The methods of `FeatureStore` that import files."""

    _native: Any

    def import_(
        self,
        name: str,
        source: Path | Sequence[Path],
        *,
        convert_to: Any = None,
        key: str | None = None,
        columns: Iterable[str] | None = None,
        id_column: str | None = None,
        fill: float | None = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        offset: int | None = None,
        header: bool | None = None,
        footer: bool | None = None,
        separator: str | None = None,
        quotes: bool | None = None,
        decimal: str | None = None,
        skip_lines: int | None = None,
        skip_empty_rows: bool = False,
    ) -> None:
        """Streams a file, or a list of shards, into the store in bounded memory.

        `convert_to` is a type or "int8-rowwise": floats are rounded, and a value that does not fit
        is an error, as is an integer, an id or a label that would be rounded. The other options are
        those of `hostgather.open`. Ctrl-C changes nothing.
        """
        options = _options.for_opening(
            key=key,
            columns=columns,
            id_column=id_column,
            fill=fill,
            dtype=dtype,
            shape=shape,
            offset=offset,
            header=header,
            footer=footer,
            separator=separator,
            quotes=quotes,
            decimal=decimal,
            skip_lines=skip_lines,
            skip_empty_rows=skip_empty_rows,
        )
        paths, storage = _options.as_paths(source), _options.storage_name(convert_to)
        _native.import_all(
            self._native, paths, options, checked_name(name), [], storage, (False, True, False)
        )

    def import_all(
        self,
        source: Path | Sequence[Path],
        *,
        keys: Iterable[str] = (),
        name: str | None = None,
        convert_to: Any = None,
        skip_unreadable: bool = False,
        replace: bool = False,
        partial: bool = False,
        **reading: Any,
    ) -> list[str]:
        """Streams every table of some files or folders into the store, all or none.

        This is `hostgather import`. It returns the tables' names.

        Args:
            source: A path or several. Arrow and Parquet files are the shards of one table.
            keys: Take only these tables or columns.
            name: Make one table of this name, of which any several sources are shards.
            convert_to: As for `import_`. Where all of a source's tables are taken, those of
                integers, ids or labels keep their type.
            skip_unreadable: Leave out, with a warning, the tables that cannot be read.
            replace: Replace tables of the same names. Otherwise only `name` replaces one.
            partial: Take shards as they are listed, though their names say that some are missing.
            reading: The options of `import_` for reading a file, such as `id_column` and `fill`.
        """
        return _native.import_all(
            self._native,
            _options.as_paths(source),
            _options.for_reading(**reading),
            name,
            [keys] if isinstance(keys, str) else list(keys),
            _options.storage_name(convert_to),
            (skip_unreadable, replace, partial),
        )
