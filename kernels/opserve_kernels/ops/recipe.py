"""Read an `@elementwise` function's signature, and run it once to learn its formula."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

from opserve_kernels.errors import quote
from opserve_kernels.ir.formula.terms import Term, terms_of
from opserve_kernels.ir.formula.values import TESTS, FormulaError, Value, counting
from opserve_kernels.ops.attrs import Attrs

MOST_INPUTS, MOST_ATTRIBUTES = 8, 32
_FLOAT_ANNOTATIONS = (inspect.Parameter.empty, float, "float", Value, "Value")


class Recipe(NamedTuple):
    """The whole definition of an elementwise op, as plain data."""

    name: str
    description: str
    inputs: tuple[str, ...]
    attrs: tuple[tuple[str, float | None], ...]  # each with its default, if it has one
    terms: tuple[Term, ...]  # its parameters are the inputs and then the attributes

    @property
    def gives_bools(self) -> bool:
        return self.terms[-1].function in TESTS


def _input(parameter: inspect.Parameter) -> str:
    name = parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise FormulaError(f"expected a name for each input and attribute, got {parameter}")
    if parameter.default is not parameter.empty:
        raise FormulaError(f"{name}: an input has no default; to make it an attribute, put * first")
    if name == "out" or name.endswith("_grad"):
        raise FormulaError(f"{name}: out and names that end in _grad are kept for the results")
    return name


def _attribute(parameter: inspect.Parameter) -> tuple[str, float | None]:
    name, default = parameter.name, parameter.default
    if name.startswith(("_", "model_")) or name.endswith("_grad") or hasattr(Attrs, name):
        raise FormulaError(f"{name}: this name is reserved, so an attribute needs another")
    if parameter.annotation not in _FLOAT_ANNOTATIONS:
        raise FormulaError(f"{name}: every attribute is a float, got {parameter}")
    if default is parameter.empty:
        return name, None
    if isinstance(default, bool) or not (
        isinstance(default, numbers.Real) and math.isfinite(default)
    ):
        raise FormulaError(f"{name}: expected a finite number as its default, got {quote(default)}")
    return name, float(default)


def _terms(
    function: Callable[..., object], inputs: tuple[str, ...], attrs: list[str]
) -> tuple[Term, ...]:
    positional = [Value("parameter") for _ in inputs]
    keywords = {name: Value("parameter") for name in attrs}
    with counting():
        result = function(*positional, **keywords)
    if isinstance(result, Value):
        terms = terms_of(result, [*positional, *keywords.values()])
        if any(place < len(inputs) for term in terms for place in term.arguments):
            return terms
    if isinstance(result, Value | numbers.Real):
        got = "a constant"
    else:
        got = "None" if result is None else f"a {type(result).__name__}"
    raise FormulaError(f"expected the formula to return one value made from its inputs, got {got}")


def recipe_of(function: Callable[..., object]) -> Recipe:
    name = function.__name__.removesuffix("_")
    parameters = inspect.signature(function).parameters.values()
    inputs = tuple(_input(p) for p in parameters if p.kind is not p.KEYWORD_ONLY)
    attrs = dict(_attribute(p) for p in parameters if p.kind is p.KEYWORD_ONLY)
    if not 1 <= len(inputs) <= MOST_INPUTS:
        raise FormulaError(f"expected 1 to {MOST_INPUTS} inputs, got {len(inputs)}")
    if len(attrs) > MOST_ATTRIBUTES:
        raise FormulaError(f"expected at most {MOST_ATTRIBUTES} attributes, got {len(attrs)}")
    description = inspect.getdoc(function) or f"An elementwise function of {', '.join(inputs)}."
    sendable = description.encode(errors="replace").decode()  # JSON holds no lone surrogate
    return Recipe(name, sendable, inputs, tuple(attrs.items()), _terms(function, inputs, [*attrs]))
