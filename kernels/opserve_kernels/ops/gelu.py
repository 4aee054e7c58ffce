"""gelu is x·F(x) for a distribution F that is symmetric about 0. With a = |x| that makes

    gelu(x) = max(x, 0) - a·F(-a)        gelu'(x) = D(a) if x ≤ 0, else 1 - D(a)

where D(a) = F(-a) - a·F'(a). Only the small tail F(-a) is approximated, so nothing cancels and the
relative error holds far below 0. a is capped where the tail becomes exactly 0, which gives the
limits at ±∞.
"""

import math

from pydantic import Field

from opserve_kernels.attrs import Attrs
from opserve_kernels.formula.coefficients import TAIL, TAIL_SLOPE
from opserve_kernels.formula.expr import Expr, fma, polynomial, select
from opserve_kernels.formula.special import LOG2_E, exp2_of_product, reciprocal
from opserve_kernels.record import op
from opserve_kernels.shapes import expect_shape
from opserve_kernels.steps import Builder, Tensor

# The tanh form is x·sigmoid(2u), with 2u = LINEAR·x + CUBIC·x³.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
# Where exp(-a²/2), and exp(-2u), reach 2 to the minus exponent bias.
NORMAL_CAP = {"float32": 13.269, "float64": 37.659}
LOGISTIC_CAP = {"float32": 10.031, "float64": 21.153}


class GeluAttrs(Attrs):
    approximate: bool = Field(False, description="Use the tanh form.")


def _capped_size(x: Expr, caps: dict[str, float]) -> Expr:
    return select(abs(x) > caps[x.dtype], caps[x.dtype], abs(x))  # NaN passes through


def _normal_tail(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a, and two factors of Φ(-a): a slowly varying ratio, and exp(-a²/2)."""
    a = _capped_size(x, NORMAL_CAP)
    t = reciprocal(fma(a, TAIL_SLOPE[x.dtype], 1))
    return a, t * polynomial(t, TAIL[x.dtype]), exp2_of_product(a * a, -LOG2_E / 2)


def _logistic_tail(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a, and two factors of sigmoid(-2u): sigmoid(2u), and exp(-2u)."""
    a = _capped_size(x, LOGISTIC_CAP)
    decay = exp2_of_product(a, fma(a * a, -LOG2_E * CUBIC, -LOG2_E * LINEAR))
    return a, reciprocal(decay + 1), decay


def _value(x: Expr, a: Expr, ratio: Expr, decay: Expr) -> Expr:
    return fma(-(a * ratio), decay, select(x < 0, 0, x))


def exact(x: Expr) -> Expr:
    return _value(x, *_normal_tail(x))


def tanh_form(x: Expr) -> Expr:
    return _value(x, *_logistic_tail(x))


def exact_grad(x: Expr, out_grad: Expr) -> Expr:
    a, ratio, decay = _normal_tail(x)
    slope = fma(a, -1 / math.sqrt(2 * math.pi), ratio) * decay
    return out_grad * select(x > 0, 1 - slope, slope)


def tanh_form_grad(x: Expr, out_grad: Expr) -> Expr:
    a, ratio, decay = _logistic_tail(x)
    slope = fma(-(a * ratio), fma(a * a, 3 * CUBIC, LINEAR), 1) * ratio * decay
    return out_grad * select(x > 0, 1 - slope, slope)


@op("out", example={"x": [-1, 0, 2]})
def gelu(builder: Builder[GeluAttrs], attrs: GeluAttrs, x: Tensor) -> Tensor:
    """The Gaussian error linear unit.

    out = x·Φ(x), where Φ is the normal CDF. With `approximate`, out = ½x(1 + tanh u), where
    u = √(2/π)(x + 0.044715x³). gelu(-∞) = 0 and gelu(∞) = ∞. Only NaN gives NaN.
    """
    return builder.map(tanh_form if attrs.approximate else exact, x)


@op("x_grad", example={"x": [-1, 0, 2], "out_grad": [1, 1, 1]})
def gelu_grad(builder: Builder[GeluAttrs], attrs: GeluAttrs, x: Tensor, out_grad: Tensor) -> Tensor:
    """The gradient of gelu.

    x_grad = out_grad·gelu'(x), in the form that `approximate` selects. The derivative is 0 at -∞
    and 1 at ∞.
    """
    expect_shape("out_grad", out_grad, x.shape)
    return builder.map(tanh_form_grad if attrs.approximate else exact_grad, x, out_grad)
