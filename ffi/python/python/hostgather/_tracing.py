"""Noticing `torch.compile`, with no import of torch."""

import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    if compiler is None:
        return False
    try:
        if compiler.is_dynamo_compiling():
            return True
        # `is_compiling` takes a fifth of a small gather's time, and is false if this flag is.
        return getattr(compiler, "_is_compiling_flag", True) and compiler.is_compiling()
    except AttributeError:  # before torch 2.3
        return False


def outside_graph(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls `function`, and keeps `torch.compile` from tracing into it."""
    if is_compiling():
        from . import _compile

        return _compile.eagerly(function, *arguments, **options)
    return function(*arguments, **options)
