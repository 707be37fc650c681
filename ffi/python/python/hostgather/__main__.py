"""The `hostgather` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Runs the command line, and returns its exit status."""
    # Let Ctrl-C end the process: Python's handler would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["hostgather", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
