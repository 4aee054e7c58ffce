import math
import operator
from typing import NamedTuple

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import HostArray, working_dtype
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.formula.derivative import chained
from opserve_kernels.ir.formula.elementary import log1p
from opserve_kernels.ir.formula.expr import Expr, fma, select
from opserve_kernels.ir.formula.special import exp_of_negative
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape, resolve_axis


class SoftmaxAttrs(Attrs):
    axis: Integer = Field(-1, description="The axis that sums to 1.")


def weight(x: Expr, peak: Expr) -> Expr:
    """exp(x - peak), with the subtraction's rounding error put back: exp would magnify it."""
    gap = x - peak
    lost = (x - (gap - (gap - x))) - (peak + (gap - x))  # Knuth's two-sum
    power = exp_of_negative(gap)
    return select(power > 0, fma(power, lost, power), power)


def project(out: Expr, out_grad: Expr, overlap: Expr) -> Expr:
    return chained(out_grad.to(out.dtype) - overlap, out)


def probabilities(
    builder: AnyBuilder, x: Tensor, axis: int, *, may_be_empty: bool = False
) -> Tensor:
    """The softmax. No exponent is positive, so all is finite. With `may_be_empty`, a row that is
    all -∞ gives zeros, and not NaN."""
    working, peak = working_dtype(x.dtype), builder.reduce("max", x, [axis])
    if may_be_empty:
        peak = builder.map(_finite_peak, peak)
    weights = builder.map(weight, x, peak, dtype=working)
    share = builder.map(_share_of_one, builder.reduce("sum", weights, [axis]), dtype=working)
    out = builder.map(operator.mul, weights, share, dtype=x.dtype)
    return builder.with_gradients(out, [x], lambda g: [_gradient(builder, out, g, axis)])


def _finite_peak(peak: Expr) -> Expr:
    return select(peak.equals(-math.inf), 0, peak)


def _share_of_one(total: Expr) -> Expr:
    return select(total.equals(0), 0, 1 / total)


def _gradient(builder: AnyBuilder, out: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    working = working_dtype(out.dtype)
    products = builder.map(chained, out_grad, out, dtype=working)
    overlap = builder.convert(builder.reduce("sum", products, [axis]), working)
    return builder.map(project, out, out_grad, overlap)


class Normaliser(NamedTuple):
    """The softmax denominator Σexp(x - peak), kept as its excess over 1.

    A confident row's excess is far below 1, and adding the 1 would round away its loss and
    gradient.
    """

    peak: Tensor
    excess: Tensor  # float64

    @classmethod
    def of(cls, builder: AnyBuilder, x: Tensor, axis: int) -> "Normaliser":
        peak, working = builder.reduce("max", x, [axis]), working_dtype(x.dtype)
        parts = [builder.map(part, x, peak, dtype=working) for part in (_at_peak, _below_peak)]
        ties, rest = (builder.reduce("sum", part, [axis]) for part in parts)
        return cls(peak, builder.map(_excess, ties, rest))

    def log(self, builder: AnyBuilder, dtype: str) -> Tensor:
        return builder.map(log1p, self.excess, dtype=dtype)


def _at_peak(x: Expr, peak: Expr) -> Expr:
    return select((x - peak).equals(0), x.constant(1), 0)


def _below_peak(x: Expr, peak: Expr) -> Expr:
    return select((x - peak).equals(0), 0, weight(x, peak))


def _excess(ties: Expr, rest: Expr) -> Expr:
    return (ties - 1) + rest


def magnification(shares: HostArray) -> HostArray:
    """exp magnifies the rounding of x - max x, which is at most |log softmax| in size."""
    return np.asarray(-np.log(np.maximum(shares, np.finfo(float).tiny)))


def softmax_bound(case: Case) -> Bound:
    bound = bounds.largest_term(case, case.truth, roundings=8)
    count = case.truth.shape[case.attrs.get("axis", -1)]
    gap = magnification(case.truth)
    floor = np.finfo(case.working).tiny
    slack = (2 * gap + bounds.drift(count)) * case.epsilon * case.truth
    return bound._replace(promised=bound.promised + 4 * floor, slack=slack)


def _gradient_bound(case: Case) -> Bound:
    out, upstream, axis = case.size_of("out"), case.size_of("out_grad"), case.attrs["axis"]
    overlap = (out * upstream).sum(axis, keepdims=True)
    return bounds.with_row_sum(case, out.shape[axis], out * upstream, out * overlap)


@op("out", example={"x": [[1, 2, 3]]}, bound=softmax_bound)
def softmax(builder: Builder[SoftmaxAttrs], attrs: SoftmaxAttrs, x: Tensor) -> Tensor:
    """Turn logits into probabilities.

    out = exp(x)/Σexp(x) along `axis`. It is finite for any finite logits.
    """
    return probabilities(builder, x, resolve_axis(attrs.axis, x))


@op("x_grad", example={"out": [[0.25, 0.75]], "out_grad": [[1, 0]]}, bound=_gradient_bound)
def softmax_grad(
    builder: Builder[SoftmaxAttrs], attrs: SoftmaxAttrs, out: Tensor, out_grad: Tensor
) -> Tensor:
    """The gradient of softmax.

    x_grad = out·(out_grad - Σout·out_grad) along `axis`.
    """
    expect_shape("out_grad", out_grad, out.shape)
    return _gradient(builder, out, out_grad, resolve_axis(attrs.axis, out))


def _log_bound(case: Case) -> Bound:
    """Ordinary kernels take the log of a sum that is near 1, which is good to some ε."""
    bound, count = bounds.largest_term(case, case.truth, roundings=6), case.truth.shape
    slack = bound.slack + bounds.drift(count[case.attrs["axis"]]) * case.epsilon
    promised = bound.promised + bounds.FLOOR[case.working]
    return Bound(promised, slack, is_elementwise=False, intermediates=1)


def _log_gradient_bound(case: Case) -> Bound:
    upstream, axis = case.size_of("out_grad"), case.attrs["axis"]
    shares = case.run("softmax", {"x": case.inputs["x"]}, case.attrs)["out"]
    spread = shares * upstream.sum(axis, keepdims=True)
    bound = bounds.with_row_sum(case, upstream.shape[axis], upstream, spread, roundings=10)
    gap = magnification(shares)
    floor = bounds.FLOOR[case.working] * upstream.sum(axis, keepdims=True)
    slack = bound.slack + 2 * gap * case.epsilon * spread
    total = np.abs(case.inputs["out_grad"].sum(axis, keepdims=True))
    saved = (2 + gap) * shares * total  # what rounding the saved output and the sum costs
    return Bound(bound.promised + floor, slack, is_elementwise=False, intermediates=saved)


def _log_share(x: Expr, peak: Expr, log_total: Expr) -> Expr:
    return (x - peak) - log_total


def _over_one_more(total: Expr, excess: Expr) -> Expr:
    return total / (excess + 1)


def _pull(out_grad: Expr, x: Expr, peak: Expr, pull: Expr, total: Expr, excess: Expr) -> Expr:
    """out_grad - softmax·total. A softmax above a half is taken as 1 less the others' sum, which
    keeps the digits of a confident row's gradient."""
    of_winner = fma(pull, excess, out_grad - total)
    pulled = select(x.equals(peak) & (excess < 1), of_winner, fma(-weight(x, peak), pull, out_grad))
    return select(total.equals(0), out_grad, pulled)  # a masked row may have no softmax


@op("out", example={"x": [[1, 2, 3]]}, bound=_log_bound, gradient_bound=_log_gradient_bound)
def log_softmax(builder: Builder[SoftmaxAttrs], attrs: SoftmaxAttrs, x: Tensor) -> Tensor:
    """The logarithm of the softmax.

    out = x - log Σexp(x) along `axis`. It keeps its digits where the softmax rounds to 0 or 1.
    """
    axis, working = resolve_axis(attrs.axis, x), working_dtype(x.dtype)
    normaliser = Normaliser.of(builder, x, axis)

    def gradients(out_grad: Tensor) -> list[Tensor]:
        total = builder.reduce("sum", out_grad, [axis])
        pull = builder.map(_over_one_more, total, normaliser.excess, dtype=working)
        sums = (builder.convert(wide, working) for wide in (total, normaliser.excess))
        return [builder.map(_pull, out_grad, x, normaliser.peak, pull, *sums)]

    out = builder.map(_log_share, x, normaliser.peak, normaliser.log(builder, working))
    return builder.with_gradients(out, [x], gradients)
