"""What the benchmarks of shared, disk and sharded tables have in common."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIB, GIB = 1 << 20, 1 << 30
WIDTH = 128
ROW_BYTES = 4 * WIDTH


def rows_for(ids: NDArray[Any]) -> NDArray[np.int32]:
    """What the table holds, so that answers can be checked without a copy of it."""
    return np.add(ids[:, None], np.arange(WIDTH), dtype=np.int32)


def check(rows: NDArray[Any], ids: NDArray[Any]) -> None:
    for start in range(0, len(ids), 1024):
        assert np.array_equal(rows[start:][:1024], rows_for(ids[start:][:1024]))


@contextlib.contextmanager
def table_file(size: int) -> Iterator[Path]:
    """An .npy file under TMPDIR, unless TABLE names one to make once and keep."""
    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(os.environ.get("TABLE", f"{folder}/table.npy")), size // ROW_BYTES
        if not path.exists():
            with path.open("wb") as file:
                header = {"descr": "<i4", "fortran_order": False, "shape": (rows, WIDTH)}
                np.lib.format.write_array_header_1_0(file, header)
                for start in range(0, rows, 16384):
                    file.write(rows_for(np.arange(start, min(rows, start + 16384))).data)
                file.flush()
                os.fsync(file.fileno())
        if np.load(path, mmap_mode="r").shape != (rows, WIDTH):
            raise SystemExit(f"{path} is a table of another size")
        yield path


def memory(field: str, process: int | str = "self", file: str = "status") -> int:
    """A figure of a process's memory, in bytes."""
    words = Path(f"/proc/{process}/{file}").read_text().split()
    return int(words[words.index(field) + 1]) * 1024
