"""Every op and dtype in process, beside PyTorch, ONNX Runtime, Paddle, NumPy and a memory copy."""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterable, Mapping

from bench.cases import ELEMENTWISE, Case
from bench.contender import MODULES
from bench.processes import Contender, contender
from bench.report import (
    Bar,
    Ratio,
    Report,
    Samples,
    Target,
    at_least,
    fastest,
    interleave,
    milliseconds,
    reported,
    table,
    worst_at_least,
    worst_at_most,
)
from opserve_kernels.dtypes import FLOATS, HALVES
from opserve_kernels.host import usable_cores

LARGE = 4 << 20
PRODUCTS = ((1, 4096, 4096), (256, 1024, 1024), (2048, 2048, 2048))
MEMORY_BOUND = ("label_smooth", "label_smooth_grad", "dropout_grad", "rrelu_grad")
_BESIDE_NUMPY = {Case("gelu", "float32", (LARGE,)): 10, Case("dropout", "float32", (LARGE,)): 4}
THREADS = tuple(dict.fromkeys((1, usable_cores())))

Results = dict[tuple[Case, int], dict[str, Samples]]  # by case and threads, then by contender


def _is_worth_timing(case: Case, name: str, trial: Mapping[str, float]) -> bool:
    """Only the best peer counts, and the slow ones would take most of the run."""
    if name == "copy":
        return case.op in MEMORY_BOUND
    if name == "opserve" or (name == "NumPy" and case in _BESIDE_NUMPY):
        return True
    return trial[name] < 2 * min(trial[peer] for peer in trial.keys() - {"opserve", "copy"})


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
            turns = {}
            for threads in THREADS:
                able = [name for name in names if everyone[name, threads].ask("prepare", *case)]
                trial = {name: everyone[name, threads].ask("time", 0.01) for name in able}
                for name in able:
                    if _is_worth_timing(case, name, trial):
                        turns[name, threads] = functools.partial(
                            everyone[name, threads].ask, "time"
                        )
            samples = interleave(turns, rounds=3 if case.sizes == PRODUCTS[-1] else rounds)
            for (name, threads), times in samples.items():
                results.setdefault((case, threads), {})[name] = times
    return results


def _lead(samples: Mapping[str, Samples]) -> Ratio | None:
    """How many times faster than the best peer."""
    peer = fastest(samples, "opserve", "copy")
    return Ratio.of(samples[peer], samples["opserve"]) if peer else None


def _name(case: Case, threads: int) -> str:
    sizes = "" if case.op in ELEMENTWISE else " " + "×".join(map(str, case.sizes))
    return f"{case.op}{sizes} {case.dtype}, {threads} thread{'s' * (threads > 1)}"


def _leads(results: Results, ops: Collection[str]) -> list[tuple[Ratio, str]]:
    return [
        (lead, _name(*key))
        for key, samples in results.items()
        if key[0].op in ops and (lead := _lead(samples))
    ]


def _mean(leads: list[tuple[Ratio, str]]) -> Ratio:
    return Ratio.geometric_mean(lead for lead, _ in leads)


def _elementwise_targets(results: Results) -> list[Target]:
    def single(op: str, threads: int = 1) -> dict[str, Samples]:
        return results[Case(op, "float32", (LARGE,)), threads]

    leads = _leads(results, ELEMENTWISE)
    over_copy = [
        (Ratio.of(samples["opserve"], samples["copy"]), _name(case, threads))
        for (case, threads), samples in results.items()
        if case.op in MEMORY_BOUND
    ]
    random = _leads(results, ("dropout", "rrelu"))
    gelus = _leads(results, ("gelu", "gelu_grad"))
    targets = [
        at_least("elementwise ops over the best peer", 2.5, _mean(leads)),
        worst_at_least("elementwise ops over the best peer", 1, leads),
        worst_at_least("gelu and gelu_grad over the best peer", 1.2, gelus),
        worst_at_least("dropout and rrelu over the best peer", 5, random),
        worst_at_most("label_smooth and three gradients: time over a copy's", 1.25, over_copy),
    ]
    for (op, *_), bound in _BESIDE_NUMPY.items():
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
    leads = _leads(results, ("mul", "mul_grad"))
    return [
        worst_at_least("mul and mul_grad: speed over the best peer", 0.95, leads),
        worst_at_most("16-bit mul and mul_grad: time over our float32", 1.3, over_float32),
    ]


def _grid(results: Results) -> str:
    rows = [
        (_name(*key), milliseconds(samples["opserve"]), _lead(samples) or "", peer or "")
        for key, samples in results.items()
        for peer in [fastest(samples, "opserve", "copy")]
    ]
    return table(("case", "opserve, ms", "speed over the best peer", "peer"), rows)


def measure() -> Report:
    cases = [Case(op, dtype, (LARGE,)) for dtype in FLOATS for op in ELEMENTWISE]
    for op in "mul", "mul_grad":  # the largest size in every type would take two minutes more
        cases += [Case(op, dtype, sizes) for sizes in PRODUCTS[:-1] for dtype in FLOATS]
        cases.append(Case(op, "float32", PRODUCTS[-1]))
    results = measure_cases(cases)
    leads = {op: _leads(results, [op]) for op in dict.fromkeys(case.op for case in cases)}
    rows = [(op, _mean(each), min(each)[0]) for op, each in leads.items()]
    targets = [reported(op, mean) for op, mean, _ in rows]
    targets += _elementwise_targets(results) + _product_targets(results)
    speed = _mean(_leads(results, ELEMENTWISE))
    return Report(
        [target._replace(is_in_a_table=True) for target in targets],
        [table(("speed over the best peer", "geometric mean", "worst case"), rows)],
        [Bar("Elementwise ops, in process", "the fastest of four libraries", speed)],
        [_grid(results)],
    )


def measure_products() -> Report:
    """The float32 products alone, each beside its best peer."""
    cases = [Case(op, "float32", sizes) for op in ("mul", "mul_grad") for sizes in PRODUCTS]
    results = measure_cases(cases, [name for name in MODULES if name != "copy"])
    leads = _leads(results, ("mul", "mul_grad"))
    targets = [
        at_least("float32 products over the best peer", 1, _mean(leads)),
        worst_at_least("float32 products over the best peer", 1, leads),
    ]
    return Report(targets, details=[_grid(results)])
