"""Samples from interleaved rounds, their ratios, and the tables that show them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Samples = list[float]  # one for each round


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleave(turns: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Everyone takes a turn in each round, so that a slow spell of the machine slows all alike."""
    samples: dict[str, list[T]] = {name: [] for name in turns}
    names = list(turns)
    for number in range(rounds):
        start = number % len(names)
        for name in names[start:] + names[:start]:
            samples[name].append(turns[name]())
    return samples


class Ratio(NamedTuple):
    """The median of the rounds' ratios, and their quartiles."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, above: Sequence[float], below: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(above, below, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return cls(middle, low, high)

    def __str__(self) -> str:
        return f"{figure(self.value)} ({figure(self.low)}–{figure(self.high)})"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def milliseconds(samples: Samples) -> str:
    value = 1000 * statistics.median(samples)
    return figure(value) if value >= 0.1 else f"{value:.2g}"


def fastest(samples: Mapping[str, Samples], *leaving_out: str) -> str | None:
    names = [name for name in samples if name not in leaving_out]
    return min(names, key=lambda name: statistics.median(samples[name]), default=None)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:]])


class Target(NamedTuple):
    what: str
    wanted: str
    measured: str
    is_met: bool
    is_in_a_table: bool = False  # so the page need not give its figure again


def at_least(what: str, bound: float, measured: Ratio | float, note: str = "") -> Target:
    value, text = _value_and_text(measured)
    return Target(what, f"≥ {bound:,g}", f"{text} {note}".strip(), value >= bound)


def at_most(what: str, bound: float, measured: Ratio | float, note: str = "") -> Target:
    value, text = _value_and_text(measured)
    return Target(what, f"≤ {bound:,g}", f"{text} {note}".strip(), value <= bound)


def _value_and_text(measured: Ratio | float) -> tuple[float, str]:
    if isinstance(measured, Ratio):
        return measured.value, str(measured)
    return measured, f"{measured:,}" if isinstance(measured, int) else figure(measured)


class Report(NamedTuple):
    targets: list[Target]
    tables: Sequence[str] = ()

    def __str__(self) -> str:
        rows = [(*target[:3], "met" if target.is_met else "**missed**") for target in self.targets]
        return "\n\n".join([table(("what", "target", "measured", "result"), rows), *self.tables])

    def for_the_page(self) -> str:
        """The figures, without their targets."""
        rows = [(each.what, each.measured) for each in self.targets if not each.is_in_a_table]
        summary = [table(("what", "measured"), rows)] if rows else []
        return "\n\n".join([*summary, *self.tables])
