"""Parsing an example's command line, running it, and printing an error as one line."""

import argparse
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

import hostgather as hg

from . import ranks

T = TypeVar("T")


def parser_for(description: str | None, data: str) -> argparse.ArgumentParser:
    """A parser with the arguments that every example takes. `data` says what its data may be."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("data", nargs="?", type=Path, help=data)
    add("--config", type=Path, help="a Marius configuration; other options override it")
    add("--evaluate", action="store_true", help="evaluate the saved model, without training")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if torch has one)")
    return parser


def add_numbers(parser: argparse.ArgumentParser, defaults: type, names: Iterable[str]) -> None:
    for name in names:
        default = getattr(defaults, name)
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=type(default), help=f"default: {default}")


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if arguments.data and arguments.data.suffix in (".yaml", ".yml") and not arguments.config:
        arguments.config, arguments.data = arguments.data, None
    return arguments


def override(settings: Any, arguments: argparse.Namespace) -> Any:
    """The settings, changed by the options that were given, with the device settled."""
    given = {field.name: getattr(arguments, field.name, None) for field in fields(settings)}
    changes = {name: value for name, value in given.items() if value is not None}
    settings = replace(settings, **changes)
    if settings.device == "auto":
        settings.device = "cuda" if torch.cuda.is_available() else "cpu"
    elif settings.device.startswith("cuda") and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU; pass --device cpu")
    return settings


def progress(items: Iterable[T], label: str, unit: str) -> Iterable[T]:
    """`items` with a progress bar, on the first rank's terminal."""
    quiet = True if ranks.rank() else None
    bar: Iterable[T] = tqdm(items, desc=label, unit=unit, leave=False, disable=quiet)
    return bar


def name_not_honoured(settings: list[str]) -> None:
    for setting in settings if ranks.rank() == 0 else []:
        print(f"not honoured: {setting}", file=sys.stderr)


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (OSError, ValueError, IndexError, MemoryError, hg.DeviceError) as error:
        sys.exit(f"error: {error}")
    except KeyError as error:
        sys.exit(f"error: {error.args[0]}")
    except KeyboardInterrupt:
        sys.exit(130)
