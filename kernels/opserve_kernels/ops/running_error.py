"""Error bounds that are worked out from a formula's terms, for an op that states none.

Each term's error is what its arguments' errors can do to it, plus its own rounding. So the bound is
wide just where the formula, as it is written, cancels or is about to jump.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve_kernels.dtypes import HALVES, HostArray
from opserve_kernels.ir.formula.values import TESTS
from opserve_kernels.ops import bounds
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.estimates import Arithmetic, Estimate, choose
from opserve_kernels.ops.recipe import Recipe

# A port may arrange the same formula another way, or have less exact functions.
_SLACK_FACTOR = 2
_ZERO, _HALF, _ONE = Estimate(0.0), Estimate(0.5), Estimate(1.0)


def _forwards(recipe: Recipe, case: Case, arithmetic: Arithmetic) -> list[Estimate]:
    values = [Estimate(case.inputs[name]) for name in recipe.inputs]
    values += [arithmetic.number(case.attrs[name]) for name, _ in recipe.attrs]
    for function, arguments, constant in recipe.terms[len(values) :]:
        if constant:
            values.append(arithmetic.number(float.fromhex(constant)))
        else:
            values.append(arithmetic.apply(function, *(values[place] for place in arguments)))
    return values


def _slopes(
    arithmetic: Arithmetic, function: str, out: Estimate, arguments: Sequence[Estimate]
) -> Sequence[Estimate]:
    """The derivative by each argument, in the textbook's form, since that is what ports use."""
    a, b, apply = arguments[0], arguments[-1], arithmetic.apply
    times, over, minus = arithmetic.multiply, arithmetic.divide, arithmetic.subtract
    negate = arithmetic.negate
    match function:
        case "copy" | "add":
            return [_ONE] * len(arguments)
        case "subtract":
            return _ONE, negate(_ONE)
        case "negate":
            return (negate(_ONE),)
        case "multiply":
            return b, a
        case "divide":
            return over(_ONE, b), negate(over(out, b))
        case "fma":
            return arguments[1], a, _ONE
        case "pow":
            by_base = times(b, apply("pow", a, minus(b, _ONE)))
            return choose(apply("equal", b, _ZERO), _ZERO, by_base), times(out, apply("log", a))
        case "abs":
            return (minus(apply("less", _ZERO, a), apply("less", a, _ZERO)),)
        case "exp":
            return (out,)
        case "log":
            return (over(_ONE, a),)
        case "sqrt":
            return (over(_HALF, out),)
        case "rsqrt":
            return (negate(times(_HALF, out, out, out)),)
        case "erf":
            factor = arithmetic.number(2 / math.sqrt(math.pi))
            return (times(factor, apply("exp", negate(times(a, a)))),)
        case "sin":
            return (apply("cos", a),)
        case "cos":
            return (negate(apply("sin", a)),)
        case "floor":
            return (_ZERO,)
        case "tanh":
            return (minus(_ONE, times(out, out)),)
        case "sigmoid":
            return (times(out, minus(_ONE, out)),)
        case "silu":
            gate = apply("sigmoid", a)
            return (times(gate, apply("fma", a, minus(_ONE, gate), _ONE)),)
        case "maximum" | "minimum":
            wins = apply("less", b, a) if function == "maximum" else apply("less", a, b)
            share = choose(apply("equal", a, b), _HALF, wins)
            return share, minus(_ONE, share)
        case "where":
            return _ZERO, a, apply("not", a)
    raise KeyError(function)


def _gradient(recipe: Recipe, case: Case, arithmetic: Arithmetic) -> Estimate:
    """Of one input, with an element for each of out_grad's."""
    values = _forwards(recipe, case, arithmetic)
    found = {len(values) - 1: Estimate(case.inputs["out_grad"])}
    for place, (function, arguments, _) in reversed(list(enumerate(recipe.terms))):
        if place not in found or not arguments or function in TESTS:
            continue
        upstream = found.pop(place)
        is_unused = Estimate(1.0 * ((upstream.value == 0) & (upstream.error == 0)))
        slopes = _slopes(arithmetic, function, values[place], [values[i] for i in arguments])
        for source, slope in zip(arguments, slopes, strict=True):
            flow = choose(is_unused, _ZERO, arithmetic.multiply(upstream, slope))
            found[source] = arithmetic.add(found[source], flow) if source in found else flow
    gradient = found.get(recipe.inputs.index(case.output.removesuffix("_grad")), _ZERO)
    return Estimate(*(np.broadcast_to(part, case.inputs["out_grad"].shape) for part in gradient))


def _after_overflow(recipe: Recipe, case: Case) -> Any:
    """The bound where a term overflows but the result is finite, as in 1/√(x² + 1).

    A port may then be as far off as opserve's own kernel is.
    """
    largest, values = np.finfo(case.working).max, _forwards(recipe, case, Arithmetic(case.working))
    overflows = functools.reduce(np.logical_or, (np.abs(v.value) > largest for v in values))
    if not overflows.any():
        return 0
    overflows = np.broadcast_to(overflows, case.inputs.get("out_grad", case.truth).shape)
    own = case.again(**{name: array.astype(case.working) for name, array in case.inputs.items()})
    is_excused = bounds.sum_to(overflows, case.truth.shape).astype(bool) & np.isfinite(own)
    return np.where(is_excused, np.abs(own - case.truth), 0)


def _bound(recipe: Recipe, case: Case, error_in: Callable[[Arithmetic], HostArray]) -> Bound:
    promised = error_in(Arithmetic(case.working))
    slack = _SLACK_FACTOR * promised
    if case.dtype in HALVES:  # an ordinary port rounds every term to 16 bits
        slack = slack + error_in(Arithmetic(case.dtype))
    return Bound(promised + _after_overflow(recipe, case), slack)


def of_result(recipe: Recipe, case: Case) -> Bound:
    def error_in(arithmetic: Arithmetic) -> HostArray:
        return np.broadcast_to(_forwards(recipe, case, arithmetic)[-1].error, case.truth.shape)

    return _bound(recipe, case, error_in)


def of_gradient(recipe: Recipe, case: Case) -> Bound:
    def error_in(arithmetic: Arithmetic) -> HostArray:
        return bounds.sum_to(_gradient(recipe, case, arithmetic).error, case.truth.shape)

    of_terms = _bound(recipe, case, error_in)
    if case.inputs["out_grad"].size == case.truth.size:
        return of_terms
    terms = _gradient(recipe, case, Arithmetic(case.working)).value
    return bounds.with_sum(case, of_terms, terms)
