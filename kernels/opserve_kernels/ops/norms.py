"""Layer norm and RMS norm. Each row is scaled by a power of two before it is summed.

A first pass finds a rough mean, and a power of two that brings the row into [-4, 4]. So no square
overflows or vanishes. A second pass sums the deviations from that rough mean, and their squares.
The first of those sums corrects the mean, so no digit is lost however far from 0 the row lies.
"""

import math
import operator

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import ITEM_BYTES, HostArray, working_dtype
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.derivative import unless_unused
from opserve_kernels.ir.formula.elementary import maximum, rsqrt
from opserve_kernels.ir.formula.expr import Expr, Formula, fma, identity, select
from opserve_kernels.ir.formula.kernel import ROW_BLOCK
from opserve_kernels.ir.formula.special import EXPONENT_BIAS, FRACTION_BITS
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer, NonNegative
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape, last_size, resolve_axis

WIDE = "float64"
_VANISHED = 2.0**-200  # below any variance that a row of unequal values has in its own units


class LayerNormAttrs(Attrs):
    epsilon: NonNegative = Field(1e-5, description="Added to the variance.")
    begin_norm_axis: Integer = Field(-1, description="The first of the axes that are normalised.")


class RmsNormAttrs(Attrs):
    epsilon: NonNegative = Field(1e-6, description="Added to the mean square.")


NormBuilder = Builder[LayerNormAttrs] | Builder[RmsNormAttrs]


def _exponent_bits(x: Expr) -> Expr:
    """A float's exponent bits as an integer, which sorts by magnitude."""
    return x.reinterpret() & x.constant(math.inf).reinterpret()


def _unit(largest: Expr, epsilon: Expr) -> Expr:
    """The power of two that brings the row's largest size, or √epsilon if more, into [1, 4)."""
    size = maximum(largest, _exponent_bits(epsilon.sqrt()))
    ceiling = epsilon.constant(2.0 ** EXPONENT_BIAS[epsilon.dtype]).reinterpret()
    return maximum(ceiling - size, size.constant(1 << FRACTION_BITS[epsilon.dtype])).reinterpret()


def _shift(half_mean: Expr, unit: Expr) -> Expr:
    return half_mean * unit * -2


def _deviation(x: Expr, unit: Expr, *shift: Expr) -> Expr:
    return fma(x, unit, shift[0]) if shift else x * unit


def _square(x: Expr, unit: Expr, *shift: Expr) -> Expr:
    deviation = _deviation(x, unit, *shift)
    return deviation * deviation


def _spread(squares: Expr, unit: Expr, count: Expr, epsilon: Expr, *total: Expr) -> Expr:
    """The variance plus epsilon, in the row's units."""
    variance = squares.to(WIDE) / count
    for mean in (each.to(WIDE) / count for each in total):
        variance = maximum(variance - mean * mean, mean.constant(0))
    return variance + epsilon * unit.to(WIDE) * unit.to(WIDE)


def _gain(*statistics: Expr) -> Expr:
    """1/√spread, in the row's units. A constant row whose epsilon underflows gives 0."""
    spread, epsilon = _spread(*statistics), statistics[3]
    return rsqrt(select((spread < _VANISHED) & (epsilon > 0), math.inf, spread))


def _true_gain(*statistics: Expr) -> Expr:
    """1/√(variance + epsilon), in x's own units."""
    spread, (_, unit, _, epsilon, *_) = _spread(*statistics), statistics
    is_flat = spread < _VANISHED
    return rsqrt(select(is_flat, epsilon, spread)) * select(is_flat, 1, unit.to(WIDE))


def _normalised(x: Expr, unit: Expr, gain: Expr, *shifts: Expr) -> Expr:
    return (_deviation(x, unit, shifts[0]) + shifts[1] if shifts else x * unit) * gain


def _if_used(upstream: Expr, normal: Expr) -> Expr:
    return unless_unused(upstream, upstream * normal)


def _pulled_back(
    pull: Expr, normal: Expr, gain: Expr, share: Expr, along: Expr, *total: Expr
) -> Expr:
    """A row with no upstream gradient gives zeros, even if its statistics are not finite."""
    level = pull + total[0] * share if total else pull
    projected = select(along.equals(0), level, fma(normal, along * share, level))
    return _if_used(projected, gain)


class _Norm:
    """Each row's statistics, and the normalised rows and the gradients that follow from them."""

    def __init__(self, builder: NormBuilder, x: Tensor, first: int, *, is_centred: bool) -> None:
        self._builder, self._x, self._first, self._is_centred = builder, x, first, is_centred
        self._working, self._count = working_dtype(x.dtype), math.prod(x.shape[first:]) or 1
        bits = builder.map(_exponent_bits, x, dtype=f"int{8 * ITEM_BYTES[self._working]}")
        largest = builder.reduce("max", bits, range(first, x.rank))
        # Halved, the rough mean of the largest floats cannot round up to infinity.
        half = [self._sum(operator.mul, x, builder.number(0.5 / self._count))] if is_centred else []
        unit = self._map(_unit, largest, builder.scalar(lambda a: a.epsilon))
        shift = [self._map(_shift, *half, unit)] if half else []
        if shift and (self._working == WIDE or self._count > ROW_BLOCK):
            # The variance cancels if the rough mean is off by more than the row's spread. That
            # is harmless only while the squares' sum is exact and has a wider type to go into.
            error = self._negative_mean(self._sum(_deviation, x, unit, *shift))
            shift = [self._map(operator.add, *shift, error)]
        squares = self._sum(_square, x, unit, *shift)
        total = [self._sum(_deviation, x, unit, *shift)] if shift else []
        count, epsilon = (
            builder.number(self._count, WIDE),
            builder.scalar(lambda a: a.epsilon, WIDE),
        )
        self._statistics: tuple[Tensor | Parameter, ...] = (squares, unit, count, epsilon, *total)
        gain = self._map(_gain, *self._statistics)
        self._recipe = (x, unit, gain, *shift, *map(self._negative_mean, total))

    def _map(self, formula: Formula, *arguments: Tensor | Parameter) -> Tensor:
        return self._builder.map(formula, *arguments, dtype=self._working)

    def _sum(self, formula: Formula, *arguments: Tensor | Parameter) -> Tensor:
        axes = range(self._first, self._x.rank)
        return self._builder.reduce("sum", self._map(formula, *arguments), axes, is_wide=False)

    def _negative_mean(self, total: Tensor) -> Tensor:
        return self._map(operator.truediv, total, self._builder.number(-self._count))

    def _weighted(self, tensor: Tensor, weight: Tensor | None) -> Tensor:
        return self._map(operator.mul, tensor, weight) if weight else tensor

    def output(self, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        out = self._map(_normalised, *self._recipe)
        if weight and bias:
            out = self._map(fma, out, weight, bias)
        else:
            out = self._map(operator.add, out, bias) if bias else self._weighted(out, weight)
        return self._builder.with_gradients(
            self._builder.convert(out, self._x.dtype),
            [self._x, *filter(None, (weight, bias))],
            lambda upstream: self._gradients(upstream, weight, bias),
        )

    def _gradients(
        self, upstream: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> list[Tensor]:
        """With p = upstream·weight and y normalised, x's is gain·(p - mean p - y·mean py)."""
        builder, rows = self._builder, range(self._first)
        gain = self._map(_true_gain, *self._statistics)
        normal, pull = self._map(_normalised, *self._recipe), self._weighted(upstream, weight)
        totals = [self._sum(_if_used, pull, normal)]
        totals += [self._sum(identity, pull)] if self._is_centred else []
        terms = [(weight, self._map(_if_used, upstream, normal)), (bias, upstream)]
        others = [
            builder.reshape(
                builder.reduce("sum", t, rows, is_wide=False) if rows else t, like.shape
            )
            for like, t in terms
            if like
        ]
        share = builder.number(-1 / self._count)
        return [self._map(_pulled_back, pull, normal, gain, share, *totals), *others]


def _per_feature(builder: NormBuilder, name: str, given: Tensor, x: Tensor, first: int) -> Tensor:
    shape = x.shape[first:]
    expect_shape(name, given, shape, (math.prod(shape),))
    return builder.reshape(given, shape)


class _Rows:
    """A norm's inputs as rows, for its bounds."""

    def __init__(self, case: Case) -> None:
        x, forward = case.inputs["x"], case.op.removesuffix("_grad")
        self.count = math.prod(x.shape[case.attrs.get("begin_norm_axis", -1) :])
        self.shape = (x.size // max(1, self.count), self.count)
        self.x = x.reshape(self.shape)
        self.weight = case.inputs.get("weight", np.ones(1)).ravel()
        self.normal = case.run(forward, {"x": x}, case.attrs)["out"].reshape(self.shape)
        # Every normalised value is accurate to a few epsilons of its row's largest.
        self.reach = np.fmax.reduce(np.abs(self.normal), -1, keepdims=True, initial=0)
        self.is_centred = forward == "layer_norm"
        mean = self.mean(self.x) * self.is_centred
        spread = np.hypot.reduce(self.x - mean, -1, keepdims=True, initial=0)
        spread /= math.sqrt(self.count or 1)
        self.gain = 1 / np.hypot(spread, math.sqrt(case.attrs["epsilon"]))
        # Ordinary kernels round the mean, whose error counts in units of the row's spread.
        self.offset = np.abs(self.x).max(-1, keepdims=True, initial=0) * self.gain
        # What a normalised value's error is a share of, if the mean and gain are saved in 16 bits.
        self.centre = np.abs(mean) * self.gain
        self.saved = 2 * np.abs(self.normal) + self.centre

    def mean(self, rows: HostArray) -> HostArray:
        return np.asarray((rows / max(1, self.count)).sum(-1, keepdims=True))

    def bound(self, case: Case, terms: HostArray, roundings: float, offset: HostArray) -> Bound:
        terms, offset = (array.reshape(case.truth.shape) for array in (terms, offset))
        roundings += math.sqrt(self.count)
        bound = bounds.with_row_sum(case, self.count, terms, roundings=roundings)
        return bound._replace(slack=bound.slack + 8 * case.epsilon * offset, is_elementwise=False)


def _bound(case: Case) -> Bound:
    rows = _Rows(case)
    bias = np.abs(case.inputs.get("bias", np.zeros(1))).ravel()
    weight = np.broadcast_to(np.abs(rows.weight), rows.shape)
    return rows.bound(case, rows.reach * weight + bias, 6, rows.offset * weight)


def _feature_gradient_bound(case: Case, rows: _Rows) -> Bound:
    """A sum over the rows: of out_grad for the bias, and of out_grad·normal for the weight."""
    upstream = case.size_of("out_grad").reshape(rows.shape)
    sizes, reach, offset, saved = upstream, upstream, 0 * upstream, upstream
    if case.output == "weight_grad":
        factors = (np.abs(rows.normal), rows.reach, rows.offset, rows.saved)
        sizes, reach, offset, saved = (upstream * factor for factor in factors)

    def added(terms: HostArray) -> HostArray:
        """The rows' errors are independent of each other."""
        total, squares = (array.sum(0).reshape(case.truth.shape) for array in (terms, terms**2))
        return bounds.scattered(total, squares, case.truth)

    of_terms = rows.bound(case, added(reach), 6, added(offset))
    total = sizes.sum(0).reshape(case.truth.shape)
    of_terms = of_terms._replace(
        promised=of_terms.promised + math.sqrt(min(len(sizes), ROW_BLOCK)) * case.epsilon * total,
        intermediates=2 * added(saved),  # the running total may be rounded too
    )
    return bounds.with_sum(case, of_terms, sizes.reshape(len(sizes), *case.truth.shape))


def _gradient_bound(case: Case) -> Bound:
    """x_grad = gain·(pull - mean(pull) - normal·along), where along = mean(pull·normal)."""
    rows = _Rows(case)
    if case.output != "x_grad":
        return _feature_gradient_bound(case, rows)
    pull = case.inputs["out_grad"].reshape(rows.shape) * rows.weight
    sizes = np.abs(pull)
    terms = rows.gain * (sizes + rows.mean(sizes) * (1 + rows.reach**2))

    def rounded_mean(terms: HostArray, sizes: HostArray) -> HostArray:
        squares = rows.mean(sizes**2) / max(1, rows.count)
        return bounds.scattered(rows.mean(sizes), squares, rows.mean(terms))

    level = rounded_mean(pull, sizes) * rows.is_centred
    along = rounded_mean(pull * rows.normal, sizes * np.abs(rows.normal))
    along_error = along + rows.centre * level
    saved = 2 * sizes + level + rows.saved * along + np.abs(rows.normal) * along_error
    bound = rows.bound(case, terms, 12, terms * rows.offset)
    return bound._replace(intermediates=(rows.gain * saved).reshape(case.truth.shape))


@op(
    "out",
    example={"x": [[1, 2, 6]], "weight": [1, 1, 2], "bias": [0, 0, 1]},
    bound=_bound,
    gradient_bound=_gradient_bound,
)
def layer_norm(
    builder: Builder[LayerNormAttrs],
    attrs: LayerNormAttrs,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Normalise to a mean of 0 and a variance of 1.

    out = (x - mean)/√(variance + epsilon)·weight + bias, over the axes from `begin_norm_axis` on.
    `weight` and `bias` have the shape of those axes, or are flat.
    """
    first = resolve_axis(attrs.begin_norm_axis, x, "begin_norm_axis")
    weight = weight and _per_feature(builder, "weight", weight, x, first)
    bias = bias and _per_feature(builder, "bias", bias, x, first)
    return _Norm(builder, x, first, is_centred=True).output(weight, bias)


@op(
    "out",
    example={"x": [[1, 2, 6]], "weight": [1, 1, 2]},
    bound=_bound,
    gradient_bound=_gradient_bound,
)
def rms_norm(
    builder: Builder[RmsNormAttrs], attrs: RmsNormAttrs, x: Tensor, weight: Tensor | None = None
) -> Tensor:
    """Normalise to a mean square of 1.

    out = x/√(mean(x²) + epsilon)·weight, over the last axis.
    """
    size = last_size("x", x)
    if weight:
        expect_shape("weight", weight, (size,))
    return _Norm(builder, x, x.rank - 1, is_centred=False).output(weight, None)
