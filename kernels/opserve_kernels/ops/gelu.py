"""gelu is x·F(x) for a distribution F that is symmetric about 0. With a = |x| that makes

    gelu(x) = max(x, 0) - a·F(-a)        gelu'(x) = D(a) if x ≤ 0, else 1 - D(a)

where D(a) = F(-a) - a·F'(a). Only the small tail F(-a) is approximated, so nothing cancels and the
relative error holds far below 0. a is capped where the tail becomes exactly 0, which gives the
limits at ±∞.
"""

import math

import numpy as np
from pydantic import Field

from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.derivative import chained
from opserve_kernels.ir.formula.expr import Expr, fma, select
from opserve_kernels.ir.formula.special import (
    LOG2_E,
    capped_size,
    exp2_of_product,
    normal_tail,
)
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape

# The tanh form is x·sigmoid(2u), with 2u = LINEAR·x + CUBIC·x³.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
LOGISTIC_CAP = {"float32": 10.031, "float64": 21.153}  # where exp(-2u) reaches 2^-bias

# Relative from -3 up, relative below -3, and absolute round the derivative's zero.
_ERRORS = {"float32": (2e-6, 5e-5, 3e-7), "float64": (1e-14, 1e-12, 1e-15)}
_SATURATED = 8  # from here out, the usual formulas have all but reached 0 and x


class GeluAttrs(Attrs):
    approximate: bool = Field(False, description="Use the tanh form.")


def _logistic_tail(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a, and two factors of sigmoid(-2u): sigmoid(2u), and exp(-2u)."""
    a = capped_size(x, LOGISTIC_CAP)
    decay = exp2_of_product(a, fma(a * a, -LOG2_E * CUBIC, -LOG2_E * LINEAR))
    return a, 1 / (decay + 1), decay


def _value(x: Expr, a: Expr, ratio: Expr, decay: Expr) -> Expr:
    return fma(-(a * ratio), decay, select(x < 0, 0, x))


def exact(x: Expr) -> Expr:
    return _value(x, *normal_tail(x))


def tanh_form(x: Expr) -> Expr:
    return _value(x, *_logistic_tail(x))


def exact_grad(x: Expr, out_grad: Expr) -> Expr:
    a, ratio, decay = normal_tail(x)
    slope = fma(a, -1 / math.sqrt(2 * math.pi), ratio) * decay
    return chained(out_grad, select(x > 0, 1 - slope, slope))


def tanh_form_grad(x: Expr, out_grad: Expr) -> Expr:
    a, ratio, decay = _logistic_tail(x)
    slope = fma(-(a * ratio), fma(a * a, 3 * CUBIC, LINEAR), 1) * ratio * decay
    return chained(out_grad, select(x > 0, 1 - slope, slope))


def _bound(case: Case) -> Bound:
    """The usual ½x(1 + erf) cancels below 0, so it is good only to some ε·|x|."""
    near, far, _ = _ERRORS[case.working]
    x = case.inputs["x"]
    promised = np.where(x >= -3, near, far) * np.abs(case.truth) + bounds.FLOOR[case.working]
    slack = 4 * case.epsilon * np.minimum(np.abs(x), _SATURATED)
    return Bound(promised, slack, may_be_nan=x == -np.inf)


def _gradient_bound(case: Case) -> Bound:
    """The usual 1 - tanh² is good to some ε, which x·u' multiplies until tanh rounds to 1."""
    near, far, at_zero = _ERRORS[case.working]
    x, upstream = case.inputs["x"], case.size_of("out_grad")
    absolute = bounds.FLOOR[case.working] + at_zero * ((x >= -2) & (x <= 0))
    promised = np.where(x >= -3, near, far) * np.abs(case.truth) + absolute * upstream
    reach = np.minimum(np.abs(x), _SATURATED)
    growth = 4 + reach + (3 * reach + reach**3 / 2 if case.attrs["approximate"] else 0)
    limit = np.cbrt(np.finfo(case.working).max) if case.attrs["approximate"] else np.inf
    return Bound(promised, growth * case.epsilon * upstream, may_be_nan=np.abs(x) >= limit)


@op("out", example={"x": [-1, 0, 2]}, bound=_bound)
def gelu(builder: Builder[GeluAttrs], attrs: GeluAttrs, x: Tensor) -> Tensor:
    """The Gaussian error linear unit.

    out = x·Φ(x), where Φ is the normal CDF. With `approximate`, out = ½x(1 + tanh u), where
    u = √(2/π)(x + 0.044715x³). gelu(-∞) = 0 and gelu(∞) = ∞. Only NaN gives NaN.
    """
    return builder.map(tanh_form if attrs.approximate else exact, x)


@op("x_grad", example={"x": [-1, 0, 2], "out_grad": [1, 1, 1]}, bound=_gradient_bound)
def gelu_grad(builder: Builder[GeluAttrs], attrs: GeluAttrs, x: Tensor, out_grad: Tensor) -> Tensor:
    """The gradient of gelu.

    x_grad = out_grad·gelu'(x), in the form that `approximate` selects. The derivative is 0 at -∞
    and 1 at ∞.
    """
    expect_shape("out_grad", out_grad, x.shape)
    return builder.map(tanh_form_grad if attrs.approximate else exact_grad, x, out_grad)
