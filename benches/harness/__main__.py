"""Runs cases, prints each result as it comes, and can write them into docs/performance.md."""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import json
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from . import cases, machine, report, timing
from .bench import Bench
from .case import CASES, Case, Settings, grid
from .report import Result

GROUPS = [module.name for module in pkgutil.iter_modules(cases.__path__)]
PAGE = Path(__file__).parents[2] / "docs/performance.md"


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


@dataclasses.dataclass
class Run:
    options: argparse.Namespace
    bench: Bench
    failed: list[str] = dataclasses.field(default_factory=list)
    # Groups in which a case was skipped or failed, and whose tables are therefore not published.
    incomplete: set[str] = dataclasses.field(default_factory=set)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
            return
        except SkipTest as why:
            print(f"SKIPPED {name}: {why}", flush=True)
        except Exception as error:  # noqa: BLE001 (any error is the case failing)
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing and not missing.startswith(("harness", "hostgather")):
                print(f"SKIPPED {name}: {missing} is not installed", flush=True)
            else:
                traceback.print_exc()
                self.failed.append(name)
        self.incomplete.add(name.partition(".")[0])

    def cases_of(self, group: str) -> list[Case]:
        with self.attempt(group):
            importlib.import_module(f"{cases.__name__}.{group}")
        names = {name for name in self.options.names if name.startswith(f"{group}.")}
        found = [case for case in CASES.values() if case.group == group]
        if group not in self.incomplete and (unknown := names - {case.name for case in found}):
            sys.exit(f"no such case: {', '.join(sorted(unknown))}; --list names them")
        places = ("any", "gpu" if self.bench.driver else "cpu")
        return [
            case for case in found if case.runs_on in places and (not names or case.name in names)
        ]

    def variants(self, case: Case) -> list[Settings]:
        chosen = {name: values for name, values in self.options.set if name in case.variants[0]}
        changed = [variant | change for variant in case.variants for change in grid(chosen)]
        return [variant for at, variant in enumerate(changed) if variant not in changed[:at]]

    def measure(self, case: Case, settings: Settings) -> Result:
        result = Result(case.name, settings, case.title(settings))
        with self.bench.cleanup:
            race = case.make(self.bench, **settings)
            if isinstance(race, str):
                return dataclasses.replace(result, text=race)
            if self.options.back_to_back:
                race = dataclasses.replace(race, back_to_back=True)
            seconds = timing.measure(self.bench, race)
        if self.bench.is_tiny:
            return dataclasses.replace(result, text="checked, and not timed")
        return dataclasses.replace(
            result, seconds=seconds, ceilings=list(race.ceilings), nbytes=race.nbytes
        )

    def results_of(self, case: Case) -> list[Result]:
        results: list[Result] = []
        for settings in self.variants(case):
            with self.attempt(f"{case.name} {settings or ''}".strip()):
                results.append(self.measure(case, settings))
                print(report.row(results[-1]), flush=True)
        print(*report.mean_row(results), "", sep="\n", flush=True)
        return results


def publish(run: Run, group: str, results: Sequence[Result]) -> None:
    if group in run.incomplete:
        return print(f"the table of {group} is left as it was, since not every case ran")
    PAGE.write_text(report.put_in_page(PAGE.read_text(), group, report.table(results)))
    if group == "gather":
        from . import chart

        chart.draw([one for one in results if one.case == chart.CASE], PAGE.with_suffix(".svg"))


def main() -> None:
    options = parser().parse_intermixed_args()
    if options.publish_gpu:
        measured = [Result(**fields) for fields in json.loads(options.publish_gpu.read_text())]
        PAGE.write_text(report.put_gpu_tables_in_page(PAGE.read_text(), measured))
        return
    groups = list(dict.fromkeys(name.partition(".")[0] for name in options.names)) or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser().error(f"no such group: {', '.join(sorted(unknown))}")
    run, results = Run(options, Bench(options.device, is_tiny=options.tiny)), []
    is_altered = options.set or options.back_to_back or options.tiny or run.bench.driver
    if options.publish and (is_altered or set(options.names) - set(GROUPS)):
        parser().error("--publish takes whole groups on the CPU, at their own sizes and settings")
    torch.manual_seed(0)
    # torch's sparse optimisers would print this in the middle of a table.
    warnings.filterwarnings("ignore", "Sparse invariant checks")

    print(machine.describe(run.bench.driver), end="\n\n")
    for group in groups:
        found: list[Result] = []
        for case in run.cases_of(group):
            print(case.name, *(run.variants(case) if options.list else []), sep="\n    ")
            found += [] if options.list else run.results_of(case)
        run.bench.forget()
        results += found
        if options.json:
            options.json.write_text(json.dumps(list(map(dataclasses.asdict, results)), indent=1))
        if options.publish and found:
            publish(run, group, found)
    sys.exit(f"FAILED: {', '.join(run.failed)}" if run.failed else None)


if __name__ == "__main__":
    main()
