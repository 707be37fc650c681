"""Back ends from outside."""

import os

from . import _native


def load_backend(path: str | os.PathLike[str]) -> str:
    """Loads a back end from a shared library, and returns the name that its devices then have.

    This runs the library's code, for the life of the process. A path with no slash is looked for
    where the dynamic linker looks, unless it is a `Path`. A spawned worker must load it again.
    """
    return _native.load_backend(path if isinstance(path, str) else os.path.abspath(path))
