import operator
from typing import Any

from pydantic import Field

from opserve_kernels.attrs import Attrs, Integer
from opserve_kernels.dtypes import working_dtype
from opserve_kernels.formula.expr import Expr, select
from opserve_kernels.formula.special import exp_of_negative
from opserve_kernels.record import op
from opserve_kernels.shapes import expect_shape, resolve_axes
from opserve_kernels.steps import Builder, Tensor


class SoftmaxAttrs(Attrs):
    axis: Integer = Field(-1, description="The axis that sums to 1.")


def weight(x: Expr, peak: Expr) -> Expr:
    """exp(x - peak), with the subtraction's rounding error put back: exp would magnify it."""
    gap = x - peak
    lost = (x - (gap - (gap - x))) - (peak + (gap - x))  # Knuth's two-sum
    power = exp_of_negative(gap)
    return select(power > 0, power + power * lost, power)


def share(weight: Expr, total: Expr) -> Expr:
    return weight / total.to(weight.dtype)


def project(out: Expr, out_grad: Expr, overlap: Expr) -> Expr:
    return out * (out_grad - overlap.to(out.dtype))


def normalise(
    builder: Builder[Any], x: Tensor, axes: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax, the peak of x, and Σexp(x - peak). No exponent is positive, so all is finite."""
    peak = builder.reduce("max", x, axes)
    weights = builder.map(weight, x, peak, dtype=working_dtype(x.dtype))
    total = builder.reduce("sum", weights, axes)
    return builder.map(share, weights, total, dtype=x.dtype), peak, total


@op("out", example={"x": [[1, 2, 3]]})
def softmax(builder: Builder[SoftmaxAttrs], attrs: SoftmaxAttrs, x: Tensor) -> Tensor:
    """Turn logits into probabilities.

    out = exp(x)/Σexp(x) along `axis`. It is finite for any finite logits.
    """
    return normalise(builder, x, resolve_axes(attrs.axis, x))[0]


@op("x_grad", example={"out": [[0.25, 0.75]], "out_grad": [[1, 0]]})
def softmax_grad(
    builder: Builder[SoftmaxAttrs], attrs: SoftmaxAttrs, out: Tensor, out_grad: Tensor
) -> Tensor:
    """The gradient of softmax.

    x_grad = out·(out_grad - Σout·out_grad) along `axis`.
    """
    expect_shape("out_grad", out_grad, out.shape)
    products = builder.map(operator.mul, out, out_grad, dtype=working_dtype(out.dtype))
    overlap = builder.reduce("sum", products, resolve_axes(attrs.axis, out))
    return builder.map(project, out, out_grad, overlap)
