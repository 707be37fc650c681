"""What `benches/run` builds beside the Python package: the command and the C library."""

import os
from pathlib import Path
from unittest import SkipTest


def built(name: str) -> Path:
    folder = os.environ.get("HOSTGATHER_BUILT")
    if not folder:
        raise SkipTest(f"benches/run builds {name}, and names its folder in HOSTGATHER_BUILT")
    return Path(folder, name)
