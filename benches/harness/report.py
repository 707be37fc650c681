"""Results as Markdown tables, and those tables' places in a page."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from .case import Settings
from .timing import OURS

PAGE = Path(__file__).parents[2] / "docs/performance.md"
RACE_HEADING = (
    "| Work | Time | Fastest peer | Times as fast | Against others |\n|---|--:|---|--:|---|"
)
TEXT_HEADING = "| What | Figure |\n|---|---|"
LEAST_AVERAGED = 4


@dataclass(frozen=True)
class Result:
    """Of one case with one combination of settings: either `seconds` or `text`."""

    case: str
    settings: Settings
    title: str
    text: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    ceilings: Sequence[str] = ()
    nbytes: int = 0

    def fastest_peer(self) -> str | None:
        peers = [name for name in self.seconds if name not in (OURS, *self.ceilings)]
        return min(peers, key=self.seconds.__getitem__, default=None)

    def ratio(self, other: str) -> float:
        return self.seconds[other] / self.seconds[OURS]


def _figure(number: float) -> str:
    return f"{number:,.{2 if number < 1.995 else 1 if number < 19.95 else 0}f}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{_figure(seconds * scale)} {unit}"


def _verdict(ratio: float) -> str:
    return f"**{_figure(ratio)}**" if round(ratio, 2) < 1 else _figure(ratio)


def row(result: Result) -> str:
    if not result.seconds:
        return f"| {result.title} | {result.text} |"
    own, peer = result.seconds[OURS], result.fastest_peer()
    rate = f", {_figure(result.nbytes / own / 1e9)} GB/s" if result.nbytes else ""
    others = (name for name in result.seconds if name not in (OURS, peer))
    cells = (
        result.title,
        duration(own) + rate,
        peer or "",
        _verdict(result.ratio(peer)) if peer else "",
        "; ".join(f"{name} {_figure(result.ratio(name))}" for name in others),
    )
    return f"| {' | '.join(cells)} |"


def mean_row(results: Sequence[Result]) -> list[str]:
    """For one case's results, if there are enough."""
    ratios = [result.ratio(peer) for result in results if (peer := result.fastest_peer())]
    if len(ratios) < LEAST_AVERAGED:
        return []
    return [
        f"| *Geometric mean of those {len(ratios)}* | | | {_verdict(geometric_mean(ratios))} | |"
    ]


def table(results: Sequence[Result]) -> str:
    races: list[str] = []
    for _, of_case in itertools.groupby(results, lambda result: result.case):
        timed = [result for result in of_case if result.seconds]
        races += [*map(row, timed), *mean_row(timed)]
    texts = [row(result) for result in results if not result.seconds]
    parts = ((RACE_HEADING, races), (TEXT_HEADING, texts))
    return "\n\n".join("\n".join([heading, *rows]) for heading, rows in parts if rows)


def put_in_page(page: str, name: str, text: str) -> str:
    """Replaces what stands between `<!-- table NAME -->` and `<!-- end -->`."""
    opening, closing = f"<!-- table {name} -->\n", "<!-- end -->"
    place = re.search(f"{re.escape(opening)}(.*?){closing}", page, re.DOTALL)
    if not place:
        raise LookupError(f"the page needs the lines {opening.strip()} and {closing}")
    return f"{page[: place.start(1)]}\n{text}\n\n{page[place.end(1) :]}"


def put_gpu_tables_in_page(page: str, results: Sequence[Result]) -> str:
    """Fills each `<!-- table gpu CASE... -->` with those cases, unless one of them was not run."""
    for names in re.findall("<!-- table gpu (.*) -->", page):
        of_cases = [[result for result in results if result.case == name] for name in names.split()]
        if all(of_cases):
            page = put_in_page(page, f"gpu {names}", table(list(itertools.chain(*of_cases))))
    return page
