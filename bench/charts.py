"""The charts of docs/performance.md."""

import statistics
from collections.abc import Mapping

from matplotlib.figure import Figure

from bench.processes import ROOT
from bench.report import Samples

_MARKS = "sD^vP*X"


def draw_times(name: str, title: str, rows: Mapping[str, Mapping[str, Samples]]) -> None:
    """One line for each row, with a mark for each contender's median time."""
    figure = Figure(figsize=(8, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    contenders = dict.fromkeys(contender for row in rows.values() for contender in row)
    for number, contender in enumerate(contenders):
        places = [place for place, row in enumerate(rows.values()) if contender in row]
        times = [
            1000 * statistics.median(row[contender]) for row in rows.values() if contender in row
        ]
        if contender == "opserve":
            axes.scatter(times, places, 90, "black", label=contender, zorder=3)
        elif contender in ("copy", "socket echo"):
            axes.scatter(times, places, 200, "grey", marker="|", label=contender, zorder=4)
        else:
            axes.scatter(
                times, places, 36, marker=_MARKS[number % len(_MARKS)], label=contender, zorder=2
            )
    axes.set(xscale="log", xlabel="milliseconds (less is better)", title=title)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(
        loc="outside lower center", ncols=len(contenders), frameon=False, columnspacing=0.8
    )
    figure.savefig(ROOT / "docs" / f"{name}.png", dpi=100)
