"""Make an op of a formula alone. Plug-ins and the built-in one-line ops are both written so."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, overload

from pydantic import Field, create_model

from opserve_kernels.dtypes import FLOATS, working_dtype
from opserve_kernels.errors import quote
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.terms import as_formula
from opserve_kernels.ir.formula.values import FormulaError, Operand, Value
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import running_error
from opserve_kernels.ops.attrs import Attrs, Real
from opserve_kernels.ops.bounds import BoundRule
from opserve_kernels.ops.recipe import Recipe, recipe_of
from opserve_kernels.ops.record import Input, Op, Reference
from opserve_kernels.ops.shapes import broadcast_shape

Function = Callable[..., Value]

_EXAMPLES = ([0.5, 1, 2], [2, 1, 0.25])
_defined: ContextVar[list["Elementwise"] | None] = ContextVar("defined", default=None)


@dataclass(frozen=True)
class Elementwise:
    """A decorated function, which other formulas may still call. It is not run until its op is
    asked for, so that it may use names that its file defines further down."""

    function: Function
    bound: BoundRule | None = None
    gradient_bound: BoundRule | None = None
    dtypes: tuple[str, ...] = FLOATS

    def __call__(self, *inputs: Operand, **attrs: Operand) -> Value:
        return self.function(*inputs, **attrs)

    @functools.cached_property
    def op(self) -> Op:
        return op_of(recipe_of(self.function), self.bound, self.gradient_bound, self.dtypes)


@overload
def elementwise(function: Function, /) -> Elementwise: ...
@overload
def elementwise(
    *, bound: BoundRule, gradient_bound: BoundRule | None = None, dtypes: tuple[str, ...] = FLOATS
) -> Callable[[Function], Elementwise]: ...
def elementwise(
    function: Function | None = None,
    /,
    *,
    bound: BoundRule | None = None,
    gradient_bound: BoundRule | None = None,
    dtypes: tuple[str, ...] = FLOATS,
) -> Elementwise | Callable[[Function], Elementwise]:
    """Make an op of a function of one element, with its name and docstring.

    Positional parameters are inputs, which broadcast. Keyword-only ones are float attributes, read
    on every run. The output is `out`: of the inputs' dtype, or bool if it is a comparison.

    The options are for built-in ops, which state their own bounds and may take integers. Otherwise
    the bounds are worked out from the formula.
    """

    def decorate(function: Function) -> Elementwise:
        if not inspect.isfunction(function):
            raise FormulaError(f"expected @elementwise above a function, got {quote(function)}")
        decorated = Elementwise(function, bound, gradient_bound, dtypes)
        if (defined := _defined.get()) is not None:
            defined.append(decorated)
        return decorated

    return decorate if function is None else decorate(function)


@contextlib.contextmanager
def collecting() -> Iterator[list[Elementwise]]:
    """Collect every function that is decorated in this block, even if its name is later reused."""
    defined: list[Elementwise] = []
    token = _defined.set(defined)
    try:
        yield defined
    finally:
        _defined.reset(token)


def _attrs_model(recipe: Recipe) -> type[Attrs]:
    fields: Mapping[str, Any] = {
        name: (Real, Field(... if default is None else default, description="A float."))
        for name, default in recipe.attrs
    }
    return create_model(f"{recipe.name}_attrs", __base__=Attrs, **fields) if fields else Attrs


def op_of(
    recipe: Recipe,
    bound: BoundRule | None = None,
    gradient_bound: BoundRule | None = None,
    dtypes: tuple[str, ...] = FLOATS,
) -> Op:
    formula, gives = as_formula(recipe.terms), "bool" if recipe.gives_bools else None
    readers = [operator.attrgetter(name) for name, _ in recipe.attrs]

    def lowering(builder: Builder[Attrs], attrs: Attrs, /, **given: Tensor) -> Tensor:
        inputs = {name: given[name] for name in recipe.inputs}
        working = working_dtype(inputs[recipe.inputs[0]].dtype)
        scalars = [builder.scalar(read, working) for read in readers]
        shape = broadcast_shape(**inputs)
        return builder.map(formula, *inputs.values(), *scalars, dtype=gives, shape=shape)

    example: dict[str, Any] = {name: _EXAMPLES[n % 2] for n, name in enumerate(recipe.inputs)}
    gradient_bound = gradient_bound or functools.partial(running_error.of_gradient, recipe)
    return Op(
        name=recipe.name,
        inputs=dict.fromkeys(recipe.inputs, Input(dtypes, optional=False)),
        outputs=("out",),
        attrs=_attrs_model(recipe),
        lowering=lowering,
        reference=Reference(
            description=recipe.description,
            example=example | {name: 1 for name, default in recipe.attrs if default is None},
            bound=bound or functools.partial(running_error.of_result, recipe),
            gradient_bound=None if gives else gradient_bound,
        ),
    )
