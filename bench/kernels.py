"""Every op and dtype in process, beside PyTorch, ONNX Runtime, Paddle, NumPy and a memory copy."""

import contextlib
import functools
import statistics
import sys
from collections.abc import Collection, Iterable, Mapping

from bench import charts
from bench.cases import ELEMENTWISE, Case
from bench.contender import MODULES
from bench.processes import Contender, contender
from bench.report import (
    Ratio,
    Report,
    Samples,
    Target,
    at_least,
    at_most,
    fastest,
    figure,
    interleave,
    milliseconds,
    table,
)
from opserve_kernels.dtypes import FLOATS, HALVES
from opserve_kernels.host import usable_cores

LARGE = 4 << 20
SIZES = {"1 Ki": 1 << 10, "64 Ki": 1 << 16, "4 Mi": LARGE}
PRODUCTS = ((1, 4096, 4096), (256, 1024, 1024), (2048, 2048, 2048))
MEMORY_BOUND = ("label_smooth", "label_smooth_grad", "dropout_grad", "rrelu_grad")
THREADS = tuple(dict.fromkeys((1, usable_cores())))

Results = dict[tuple[Case, int], dict[str, Samples]]  # by case and threads, then by contender


def measure_cases(
    cases: Iterable[Case], names: Collection[str] = MODULES, rounds: int = 5
) -> Results:
    results: Results = {}
    with contextlib.ExitStack() as stack:
        everyone: dict[tuple[str, int], Contender] = {
            (name, threads): stack.enter_context(contender(name, threads))
            for threads in THREADS
            for name in names
        }
        for case in cases:
            print(*case, file=sys.stderr)
            able = {key: each for key, each in everyone.items() if each.ask("prepare", *case)}
            is_small = case.sizes[0] < LARGE and case.op in ELEMENTWISE
            seconds = 0.003 if is_small else 0.03
            turns = {
                repr(k): functools.partial(each.ask, "time", seconds) for k, each in able.items()
            }
            samples = interleave(turns, rounds=3 if case.sizes == PRODUCTS[-1] else rounds)
            for name, threads in able:
                results.setdefault((case, threads), {})[name] = samples[repr((name, threads))]
    return results


def _lead(samples: Mapping[str, Samples]) -> Ratio | None:
    """How many times faster than the best peer."""
    peer = fastest(samples, "opserve", "copy")
    return Ratio.of(samples[peer], samples["opserve"]) if peer else None


def _name(case: Case, threads: int) -> str:
    sizes = "" if case.op in ELEMENTWISE else " " + "×".join(map(str, case.sizes))
    return f"{case.op}{sizes} {case.dtype}, {threads} thread{'s' * (threads > 1)}"


def _leads(results: Results, ops: Iterable[str], size: int | None) -> list[tuple[Ratio, str]]:
    return [
        (lead, _name(*key))
        for key, samples in results.items()
        if key[0].op in ops and size in (None, key[0].sizes[0]) and (lead := _lead(samples))
    ]


def _mean(leads: list[tuple[Ratio, str]]) -> float:
    return statistics.geometric_mean(lead.value for lead, _ in leads)


def _elementwise_targets(results: Results) -> list[Target]:
    def single(op: str, threads: int = 1) -> dict[str, Samples]:
        return results[Case(op, "float32", (LARGE,)), threads]

    leads = _leads(results, ELEMENTWISE, LARGE)
    over_copy = [
        (Ratio.of(samples["opserve"], samples["copy"]), _name(case, threads))
        for (case, threads), samples in results.items()
        if case.op in MEMORY_BOUND and case.sizes[0] == LARGE
    ]
    random = _leads(results, ("dropout", "rrelu"), LARGE)
    gelus = _leads(results, ("gelu", "gelu_grad"), LARGE)
    targets = [
        at_least("4 Mi elements: speed over the best peer, geometric mean", 2.5, _mean(leads)),
        at_least("the same, at worst", 1, *min(leads)),
        at_least("gelu and gelu_grad: the same, at worst", 1.2, *min(gelus)),
        at_least("dropout and rrelu: the same, at worst", 5, *min(random)),
        at_most(
            "label_smooth and three gradients: time over a copy's, at worst", 1.25, *max(over_copy)
        ),
    ]
    for op, bound in (("gelu", 10), ("dropout", 4)):
        ratio = Ratio.of(single(op)["NumPy"], single(op)["opserve"])
        targets.append(
            at_least(f"{op}, float32, 1 thread: speed over NumPy with SciPy", bound, ratio)
        )
    for op in ("gelu", "gelu_grad") if len(THREADS) > 1 else ():
        ratio = Ratio.of(single(op)["opserve"], single(op, THREADS[-1])["opserve"])
        targets.append(
            at_least(f"{op}, float32: speed of {THREADS[-1]} threads over 1", 1.7, ratio)
        )
    return targets


def _product_targets(results: Results) -> list[Target]:
    over_float32 = [
        (
            Ratio.of(
                samples["opserve"], results[case._replace(dtype="float32"), threads]["opserve"]
            ),
            _name(case, threads),
        )
        for (case, threads), samples in results.items()
        if case.op not in ELEMENTWISE and case.dtype in HALVES
    ]
    leads = _leads(results, ("mul", "mul_grad"), None)
    return [
        at_least("mul and mul_grad: speed over the best peer, at worst", 0.95, *min(leads)),
        at_most(
            "16-bit mul and mul_grad: time over our float32, at worst", 1.3, *max(over_float32)
        ),
    ]


def _grid(results: Results, rows: Mapping[str, tuple[str, tuple[int, ...]]]) -> str:
    def cell(case: Case) -> str:
        leads = [_lead(results[case, threads]) for threads in THREADS]
        ours = milliseconds(results[case, 1]["opserve"])
        return f"{ours} ms: " + " / ".join(figure(lead.value) if lead else "–" for lead in leads)

    cells = [
        [name, *(cell(Case(op, d, sizes)) for d in FLOATS)] for name, (op, sizes) in rows.items()
    ]
    return table(("op", *FLOATS), cells)


def measure() -> Report:
    elementwise = {op: (op, (LARGE,)) for op in ELEMENTWISE}
    products = {
        f"{op} {'×'.join(map(str, sizes))}": (op, sizes)
        for op in ("mul", "mul_grad")
        for sizes in PRODUCTS
    }
    cases = [Case(op, d, (size,)) for size in SIZES.values() for d in FLOATS for op in ELEMENTWISE]
    cases += [Case(op, d, sizes) for op, sizes in products.values() for d in FLOATS]
    results = measure_cases(cases)
    by_size = [
        (name, figure(_mean(leads)), *(f"{lead} {case}" for lead, case in (min(leads), max(leads))))
        for name, size in SIZES.items()
        if (leads := _leads(results, ELEMENTWISE, size))
    ]
    single = {op: results[Case(op, "float32", (LARGE,)), 1] for op in ELEMENTWISE}
    charts.draw_times("kernels", "4 Mi float32 elements, one thread", single)
    headings = ("elements", "speed over the best peer, geometric mean", "worst", "best")
    return Report(
        _elementwise_targets(results) + _product_targets(results),
        [_grid(results, {**elementwise, **products}), table(headings, by_size)],
    )
