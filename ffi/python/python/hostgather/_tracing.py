"""Noticing `torch.compile`, with no import of torch."""

import sys
from collections.abc import Callable
from typing import Any

_torch: Any = None


def _is_torch_imported() -> bool:
    return sys.modules.get("torch") is not None


# As `torch.compiler.assume_constant_result` does: the compiler then calls it, and does not trace
# it. Tracing would walk `sys.modules`, and fail if anything were imported meanwhile.
_is_torch_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def imported_torch() -> Any:
    """torch, or None unless the program has imported it. `torch.compile` may trace this."""
    global _torch
    if _torch is None and _is_torch_imported():
        import torch

        _torch = torch
    return _torch


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = imported_torch() if _torch is None else _torch
    if torch is None:
        return False
    try:
        compiler = torch.compiler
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
