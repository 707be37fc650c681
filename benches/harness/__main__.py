"""Runs cases, prints each result as it comes, and can write them into docs/performance.md."""

import argparse
import ast
import contextlib
import dataclasses
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

from . import cases, machine, report
from .driver import Driver
from .report import PAGE, Result
from .running import in_a_new_process, run_group

GROUPS = [module.name for module in pkgutil.iter_modules(cases.__path__)]


def setting(text: str) -> tuple[str, list[Any]]:
    def value(word: str) -> Any:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(word)
        return word

    name, values = text.split("=")
    return name, [value(word) for word in values.split(",")]


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    add = made.add_argument
    add("names", nargs="*", metavar="GROUP[.CASE]", help=f"by default all of {', '.join(GROUPS)}")
    add("--list", action="store_true", help="name the cases and their settings, and run none")
    add("--device", choices=["cpu", "cuda:0"], default="cpu")
    add("--set", type=setting, action="append", default=[], metavar="SETTING=VALUE[,VALUE...]")
    add("--back-to-back", action="store_true", help="do no framework work between calls")
    add("--tiny", action="store_true", help="only check that the cases run and are right")
    add("--json", type=Path, help="where to write every figure")
    add("--publish", action="store_true", help=f"rewrite the tables of {PAGE.name}")
    add("--publish-gpu", type=Path, metavar="JSON", help="rewrite its GPU tables from a `--json`")
    return made


def main() -> None:
    options = parser().parse_intermixed_args()
    if options.publish_gpu:
        measured = [Result(**fields) for fields in json.loads(options.publish_gpu.read_text())]
        PAGE.write_text(report.put_gpu_tables_in_page(PAGE.read_text(), measured))
        return
    groups = list(dict.fromkeys(name.partition(".")[0] for name in options.names)) or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser().error(f"no such group: {', '.join(sorted(unknown))}")
    is_altered = options.set or options.back_to_back or options.tiny or options.device != "cpu"
    if options.publish and (is_altered or set(options.names) - set(GROUPS)):
        parser().error("--publish takes whole groups on the CPU, at their own sizes and settings")

    print(machine.describe(None if options.device == "cpu" else Driver()), end="\n\n", flush=True)
    is_timed, results, failed = not (options.tiny or options.list), [], []
    for group in groups:
        found, its_failed = (in_a_new_process if is_timed else run_group)(options, group)
        results += found
        failed += its_failed
        if options.json:
            options.json.write_text(json.dumps(list(map(dataclasses.asdict, results)), indent=1))
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
