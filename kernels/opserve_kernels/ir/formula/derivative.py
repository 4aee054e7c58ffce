"""Differentiate a formula, by running its primitives backwards."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec

from opserve_kernels.dtypes import FLOATS
from opserve_kernels.ir.formula.expr import Expr, Formula, Instruction, Tape, identity, select
from opserve_kernels.ir.formula.kernel import live_positions

P = ParamSpec("P")
Rule = Callable[..., Sequence[Expr]]  # (upstream, result, *arguments) to a gradient for each


def unless_unused(upstream: Expr, gradient: Expr) -> Expr:
    """0 where the upstream gradient is 0, so that a masked element sends back no NaN."""
    with upstream.tape.for_extremes():
        return select(upstream.equals(0), 0, gradient)


def chained(upstream: Expr, slope: Expr) -> Expr:
    """upstream·slope, where a 0 wins over ∞, as in √(x²) at 0. An upstream 0 wins over a NaN too,
    but an upstream NaN is always passed on."""
    product = upstream * slope
    if slope.position in slope.tape.constants:
        return product
    with upstream.tape.for_extremes():
        # One comparison decides, since combining two is much slower with AVX2.
        lost = select(slope.equals(0), slope.constant(math.inf), 0)
        return select(abs(upstream) <= lost, 0, product)


# A comparison's place among select's arguments is skipped, like anything else that is no float.
_RULES: dict[str, Rule] = {
    "add": lambda g, out, a, b: (g, g),
    "sub": lambda g, out, a, b: (g, -g),
    "mul": lambda g, out, a, b: (chained(g, b), chained(g, a)),
    "div": lambda g, out, a, b: (unless_unused(g, g / b), -chained(g, out / b)),
    "fma": lambda g, out, a, b, c: (chained(g, b), chained(g, a), g),
    "neg": lambda g, out, a: (-g,),
    "abs": lambda g, out, a: (select(a < 0, -g, select(a > 0, g, chained(g, a))),),
    "sqrt": lambda g, out, a: (unless_unused(g, g * 0.5 / out),),
    "floor": lambda g, out, a: (),
    "select": lambda g, out, test, a, b: (test, select(test, g, 0), select(test, 0, g)),
    "convert": lambda g, out, a: (g.to(a.dtype) if a.dtype in FLOATS else a,),
}


def with_derivatives(rule: Rule) -> Callable[[Callable[P, Expr]], Callable[P, Expr]]:
    """Declare a function's gradients, for one that works on bits or only approximates."""

    def declare(function: Callable[P, Expr]) -> Callable[P, Expr]:
        @functools.wraps(function)
        def traced(*arguments: P.args, **options: P.kwargs) -> Expr:
            result = function(*arguments, **options)
            values = [argument for argument in arguments if isinstance(argument, Expr)]
            result.tape.declared[result.position] = values, rule
            return result

        return traced

    return declare


def _both(condition: Expr | None, test: Expr) -> Expr:
    return test if condition is None else condition & test


def _either(first: Expr | None, second: Expr | None) -> Expr | None:
    return None if first is None or second is None else first | second


def _backwards(formula: Formula, index: int, upstream: Expr, *arguments: Expr) -> Expr | None:
    """Reverse-mode differentiation of a formula's instructions.

    A value that only one side of a select uses has no effect where the other side is chosen. Its
    gradient there is 0, even if its slope is infinite or NaN.
    """
    tape, result = upstream.tape, formula(*arguments)
    used_if: dict[int, Expr | None] = {result.position: None}  # None: always
    instructions = list(tape.positions)
    found = {result.position: upstream.to(result.dtype)}
    for position in range(result.position, arguments[index].position, -1):
        primitive, dtype, sources, _ = instructions[position]
        if position not in found or not sources:
            continue
        if position not in tape.declared and primitive not in _RULES:
            raise TypeError("a function that works on a float's bits must declare its derivatives")
        own = [Expr(tape, source, instructions[source].dtype) for source in sources]
        values, rule = tape.declared.get(position) or (own, _RULES[primitive])
        flows = rule(found[position], Expr(tape, position, dtype), *values)
        conditions = [used_if[position]] * len(values)
        if primitive == "select" and position not in tape.declared:
            conditions[1:] = (_both(used_if[position], test) for test in (own[0], ~own[0]))
        elif (condition := used_if[position]) is not None:
            flows = [select(condition, flow, 0) for flow in flows]
        for value, flow, condition in zip(values, flows, conditions, strict=False):
            if value.dtype in FLOATS:
                if (earlier := found.get(value.position)) is not None:
                    flow, condition = earlier + flow, _either(used_if[value.position], condition)
                found[value.position], used_if[value.position] = flow, condition
    return found.get(arguments[index].position)


def _operands(dtypes: Sequence[str]) -> list[Expr]:
    tape = Tape()
    return [tape.record(Instruction("operand", d, immediate=n)) for n, d in enumerate(dtypes)]


def primitives_with_gradients(formula: Formula, inputs: int, scalars: int, limit: int) -> int:
    """Count the primitives of a formula and its gradients in float64, where there are most.

    Counting stops soon after `limit`.
    """
    upstream, *arguments = _operands(["float64"] * (1 + inputs + scalars))
    result, tape = formula(*arguments), upstream.tape
    for index in range(inputs if result.dtype in FLOATS else 0):
        if tape.size <= limit:
            _backwards(formula, index, upstream, *arguments)
    return tape.size


class Derivative(NamedTuple):
    formula: Formula
    arguments: tuple[int, ...]  # those that it needs: 0 is the upstream gradient, 1 the first


@functools.lru_cache(maxsize=1024)
def derivative(formula: Formula, index: int, dtypes: tuple[str, ...]) -> Derivative | None:
    """The formula for the gradient of one argument, or None if that is always 0. `dtypes` are
    those of the upstream gradient and then of the arguments."""
    operands = _operands(dtypes)
    gradient = _backwards(formula, index, *operands)
    if gradient is None:
        return None
    if gradient.position == 0:
        return Derivative(identity, (0,))
    recorded = list(gradient.tape.positions)
    live = live_positions(recorded, [gradient.position])
    used = tuple(position for position in live if position < len(dtypes))

    def replay(*arguments: Expr) -> Expr:
        values, tape = dict(zip(used, arguments, strict=True)), arguments[0].tape
        for position in live[len(used) :]:
            sources = tuple(values[source].position for source in recorded[position].arguments)
            values[position] = tape.record(recorded[position]._replace(arguments=sources))
        return values[gradient.position]

    return Derivative(replay, used)
