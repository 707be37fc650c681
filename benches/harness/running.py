"""Running one group's cases."""

import argparse
import contextlib
import dataclasses
import importlib
import multiprocessing
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import SkipTest

import torch

from . import cases, report, timing
from .bench import Bench
from .case import CASES, Case, Settings, grid
from .report import PAGE, Result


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


def run_group(options: argparse.Namespace, group: str) -> tuple[list[Result], list[str]]:
    """The results, and the names of the cases that failed."""
    run, found = Run(options, Bench(options.device, is_tiny=options.tiny)), []
    torch.manual_seed(0)
    # torch's sparse optimisers would print this in the middle of a table.
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    for case in run.cases_of(group):
        print(case.name, *(run.variants(case) if options.list else []), sep="\n    ")
        found += [] if options.list else run.results_of(case)
    run.bench.forget()
    if options.publish and found:
        publish(run, group, found)
    return found, run.failed


def in_a_new_process(options: argparse.Namespace, group: str) -> tuple[list[Result], list[str]]:
    """Like `run_group`. Memory that an earlier group left in the heap would change times and sizes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run_group, options, group).result()
