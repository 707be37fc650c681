"""Starts the `hostgather` command without importing NumPy, which takes longer than most commands."""

import importlib.util
import sys


def main() -> int:
    """Runs the command line, and returns its exit status."""
    # The package is registered without running its `__init__`, so only the native module loads.
    if "hostgather" not in sys.modules and (package := importlib.util.find_spec("hostgather")):
        sys.modules["hostgather"] = importlib.util.module_from_spec(package)
    from hostgather.__main__ import main

    return main()
