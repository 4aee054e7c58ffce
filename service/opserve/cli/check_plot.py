"""The picture of `opserve check --plot`: each output's error against its input."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opserve.cli import files
from opserve.cli.check_report import worst_first
from opserve_kernels.checking.compare import Comparison

_SAMPLED, _WORST = 20_000, 2_000
_WIDE_RANGE = 1e3  # of the largest input to the median, past which the axis is logarithmic
_PLOTTABLE = 1e150  # Matplotlib's scales overflow near the ends of float64


def _draw_output(axes: Axes, name: str, result: Comparison) -> None:
    size = result.got.size
    sampled = np.random.default_rng(0).choice(size, min(size, _SAMPLED), replace=False)
    shown = np.union1d(sampled, worst_first(result, _WORST))
    floats = ((n, array) for n, array in result.inputs.items() if array.dtype.kind == "f")
    label, across = next(floats, (f"reference {name}", result.truth))
    shown = shown[np.abs(across.flat[shown]) < _PLOTTABLE]
    x, error, allowed, wrong = (
        array.flat[shown] for array in (across, result.error, result.allowed, result.wrong)
    )
    if x.any() and np.abs(x).max() > _WIDE_RANGE * (typical := np.median(np.abs(x[x != 0]))):
        axes.set_xscale("symlog", linthresh=max(typical, 1 / _PLOTTABLE))
    axes.set_yscale("log")
    for legend, y, chosen, colour, area in (
        ("allowed", allowed, True, "0.75", 3),
        ("error", error, ~wrong, "tab:blue", 3),
        ("wrong", error, wrong, "tab:red", 24),
    ):
        if (chosen := chosen & (y > 1 / _PLOTTABLE) & (y < _PLOTTABLE)).any():
            axes.scatter(x[chosen], y[chosen], area, colour, label=legend, lw=0, rasterized=True)
    if (is_lost := np.isinf(error)).any():
        top_edge = axes.get_xaxis_transform()
        y = np.full(is_lost.sum(), 0.98)
        axes.plot(x[is_lost], y, "rx", transform=top_edge, label="NaN or infinite")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    title = f"{name}: {np.count_nonzero(result.wrong)} of {size} wrong"
    axes.set(title=title, xlabel=label, ylabel="absolute error")


def draw(path: Path, op: str, results: Mapping[str, Comparison]) -> None:
    figure = Figure(figsize=(9, 4.5 * len(results)), layout="constrained")
    figure.suptitle(op)
    for row, (name, result) in enumerate(results.items(), 1):
        _draw_output(figure.add_subplot(len(results), 1, row), name, result)
    with files.replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:] or "png", dpi=120)
