"""Noticing `torch.compile`, with no import of torch."""

import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = sys.modules.get("torch")
    try:
        return torch is not None and torch.compiler.is_compiling()
    except AttributeError:  # before torch 2.3
        return False


def outside_graph(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls `function`, and keeps `torch.compile` from tracing into it."""
    if is_compiling():
        from . import _compile

        return _compile.eagerly(function, *arguments, **options)
    return function(*arguments, **options)
