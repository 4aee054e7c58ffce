"""Samples from interleaved rounds, their ratios, and the tables that show them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Name = TypeVar("Name")
Samples = list[float]  # one for each round
WIDEST_SPREAD = 1.5  # of a ratio's upper quartile over its lower, past which it tells nothing


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleave(turns: Mapping[Name, Callable[[], T]], rounds: int) -> dict[Name, list[T]]:
    """Everyone takes a turn in each round, so that a slow spell of the machine slows all alike."""
    samples: dict[Name, list[T]] = {name: [] for name in turns}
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

    @classmethod
    def geometric_mean(cls, ratios: Iterable["Ratio"]) -> "Ratio":
        return cls(*map(statistics.geometric_mean, zip(*ratios, strict=True)))

    @property
    def is_steady(self) -> bool:
        return 0 < self.high <= WIDEST_SPREAD * self.low

    def __str__(self) -> str:
        if not self.is_steady:
            return "unsteady"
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
    what: str  # also its key in the record
    wanted: str
    measured: str
    is_met: bool
    is_in_a_table: bool = False  # so the page need not give its figure again
    ratio: Ratio | None = None
    is_cost: bool = False  # so less is better
    is_required: bool = False


def at_least(what: str, bound: float, measured: Ratio | float, note: str = "") -> Target:
    return _target(what, bound, measured, note, is_cost=False)


def at_most(what: str, bound: float, measured: Ratio | float, note: str = "") -> Target:
    return _target(what, bound, measured, note, is_cost=True)


def reported(what: str, speed: Ratio, note: str = "") -> Target:
    """A speed that has no goal, but must not fall."""
    return Target(what, "", f"{speed} {note}".strip(), is_met=True, ratio=speed)


def worst_at_least(what: str, bound: float, cases: Iterable[tuple[Ratio, str]]) -> Target:
    """The worst of many cases is often one that was disturbed, so it is held to no record."""
    return at_least(f"{what}, at worst", bound, *min(cases))._replace(ratio=None)


def worst_at_most(what: str, bound: float, cases: Iterable[tuple[Ratio, str]]) -> Target:
    return at_most(f"{what}, at worst", bound, *max(cases))._replace(ratio=None)


def required(target: Target) -> Target:
    """A promise, where other targets are goals: missing it fails the run."""
    return target._replace(is_required=True)


def _target(what: str, bound: float, measured: Ratio | float, note: str, is_cost: bool) -> Target:
    ratio = None
    if isinstance(measured, Ratio):
        ratio, text = measured, str(measured)
        worse_quartile = ratio.high if is_cost else ratio.low
        value = ratio.value if ratio.is_steady else worse_quartile
    else:
        value, text = measured, f"{measured:,}" if isinstance(measured, int) else figure(measured)
    sign, is_met = ("≤", value <= bound) if is_cost else ("≥", value >= bound)
    wanted, text = f"{sign} {bound:,g}", f"{text} {note}".strip()
    return Target(what, wanted, text, is_met, ratio=ratio, is_cost=is_cost)


class Bar(NamedTuple):
    """A line of the README's chart: opserve's speed over that of the fastest peer."""

    what: str
    peer: str
    speed: Ratio


class Report(NamedTuple):
    targets: list[Target]
    tables: Sequence[str] = ()
    bars: Sequence[Bar] = ()
    details: Sequence[str] = ()  # tables that are printed, and left off the page

    def __str__(self) -> str:
        rows = [(each.what, each.measured, each.wanted) for each in self.targets]
        return "\n\n".join([table(("what", "measured", "goal"), rows), *self.tables, *self.details])

    def for_the_page(self) -> str:
        """The figures, without their goals."""
        rows = [(each.what, each.measured) for each in self.targets if not each.is_in_a_table]
        summary = [table(("what", "measured"), rows)] if rows else []
        return "\n\n".join([*self.tables, *summary])
