"""The errors and warnings that Python has no class for."""

import inspect
import warnings


class FormatError(ValueError):
    """A file is damaged, or is not what it was opened as."""

    __module__ = "hostgather"


class OffsetError(ValueError, RuntimeError):
    """Offsets do not divide their ids into bags. It is a `RuntimeError` too, as torch's is."""


class DeviceError(RuntimeError):
    """A device is missing, or cannot do what was asked."""

    __module__ = "hostgather"


class FallbackWarning(RuntimeWarning):
    """The result is the same, but comes by a slower way. The message says why."""

    __module__ = "hostgather"


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("hostgather."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_fallback(message: str) -> None:
    warn(message, FallbackWarning)
