"""The picture in the README: how many times as fast a gather is, inside a step."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Result

CASE = "gather.in_a_step"


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    kinds = list(dict.fromkeys(result.settings["memory"] for result in results))
    for axes, memory in zip(figure.subplots(1, len(kinds), sharey=True), kinds, strict=True):
        shown = [result for result in results if result.settings["memory"] == memory]
        for at, name in enumerate(shown[0].seconds):
            rates = [result.nbytes / result.seconds[name] / 1e9 for result in shown]
            places = [index + 0.4 * at - 0.2 for index in range(len(shown))]
            axes.bar(places, rates, 0.4, label=name.strip("`"), color="0.65" if at else "C0")
        axes.set_xticks(range(len(shown)), [f"{result.settings['ids']:,}" for result in shown])
        axes.set(xlabel="Ids in a call", ylabel="GB/s", title=f"{memory.capitalize()} table")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hostgather"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
