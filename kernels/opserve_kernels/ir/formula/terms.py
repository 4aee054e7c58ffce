"""A formula as plain data: a list of terms, each a function of earlier ones.

The list can be compared, sent to another process, and run in any dtype with none of the code that
made it.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels.dtypes import FLOATS
from opserve_kernels.ir.formula import elementary
from opserve_kernels.ir.formula.expr import Expr, Formula, fma, select
from opserve_kernels.ir.formula.power import power
from opserve_kernels.ir.formula.values import FormulaError, Value


class Term(NamedTuple):
    """The list begins with a "parameter" for each of the formula's, and ends with its result."""

    function: str
    arguments: tuple[int, ...] = ()  # the places of earlier terms
    constant: str = ""  # as float.hex() gives it, so that NaN equals itself and -0 is not 0


def _isfinite(x: Expr) -> Expr:
    return abs(x) < math.inf if x.dtype in FLOATS else x.equals(x)


_FUNCTIONS: Mapping[str, Formula] = {
    "copy": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "fma": fma,
    "pow": power,
    "maximum": elementary.maximum,
    "minimum": elementary.minimum,
    "exp": elementary.exp,
    "log": elementary.log,
    "sqrt": Expr.sqrt,
    "rsqrt": elementary.rsqrt,
    "erf": elementary.erf,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "floor": Expr.floor,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "silu": elementary.silu,
    "where": select,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Expr.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "isfinite": _isfinite,
}


def terms_of(result: Value, parameters: Sequence[Value]) -> tuple[Term, ...]:
    """Flatten a value to terms. It is iterative, since a formula may exceed the recursion limit."""
    terms = [Term("parameter")] * len(parameters)
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    known: dict[Term, int] = {}
    waiting = [Value("copy", result) if result.function == "parameter" else result]
    while waiting:
        value = waiting[-1]
        if missing := [argument for argument in value.arguments if id(argument) not in places]:
            waiting += reversed(missing)
            continue
        if value.function == "parameter":
            raise FormulaError("the formula uses a value that was kept from another formula")
        arguments = tuple(places[id(argument)] for argument in value.arguments)
        term = Term(value.function, arguments, "" if arguments else value.number.hex())
        if known.setdefault(term, len(terms)) == len(terms):
            terms.append(term)
        places[id(waiting.pop())] = known[term]
    return tuple(terms)


def as_formula(terms: Sequence[Term]) -> Callable[..., Expr]:
    def formula(*parameters: Expr) -> Expr:
        values = list(parameters)
        for function, arguments, constant in terms[len(parameters) :]:
            if constant:
                with np.errstate(over="ignore"):  # as a float32 it may be infinite
                    values.append(parameters[0].constant(float.fromhex(constant)))
            else:
                values.append(_FUNCTIONS[function](*(values[place] for place in arguments)))
        return values[-1]

    return formula
