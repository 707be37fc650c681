"""Arguments and results of the calls that work on the host for any framework and device."""

import operator
from typing import Any

from . import _arguments, _frameworks
from ._frameworks import Framework
from ._native import Array


def count(value: Any, name: str) -> int:
    """Checks that `value` fits an unsigned 64-bit integer, and returns it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} must be from 0 to 2**64 - 1, not {number}")
    return number


def integers(values: Any) -> Array:
    """A list of ids, contiguous and on the host."""
    return _frameworks.of(values).to_host(_arguments.integers(values))


def deliver(memory: Array, framework: Framework, device: str) -> Any:
    """The library's own array as one of `framework`'s on `device`, for use on its current stream."""
    if memory.device != device:
        return framework.send(memory, device)
    rows = None if device == "cpu" else framework.empty(memory.shape, memory.dtype, device)
    if rows is None:
        return framework.adopt(memory)
    # Copy into the framework's own memory, which is cheap within a GPU. The framework can then
    # order the array across its streams, and ours is free for the next batch.
    stream = framework.current_stream(device)
    memory.copy_into(framework.borrow(rows, stream), stream)
    return rows
