"""Operators that combine the elements along axes."""

import math
from operator import add, truediv
from typing import Any

from opserve_kernels.dtypes import FLOATS, working_dtype
from opserve_kernels.errors import OpError
from opserve_kernels.ir.formula.derivative import chained, with_derivatives
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.formula.kernel import Reducer, neutral
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.onnx.context import Context, axis_of, only
from opserve_kernels.onnx.model import FileError
from opserve_kernels.onnx.operators.formulas import quotient
from opserve_kernels.onnx.operators.moving import padded, part, reverse
from opserve_kernels.onnx.operators.table import Ints, operator
from opserve_kernels.ops import softmax
from opserve_kernels.ops.ranking import place_if_peak


def mean(c: Context, x: Tensor, axes: list[int], dtype: str | None = None) -> Tensor:
    total, count = c.builder.reduce("sum", x, axes), math.prod(x.shape[axis] for axis in axes)
    formula = truediv if x.dtype in FLOATS else quotient
    return c.apply(formula, total, c.builder.number(count, total.dtype), dtype=dtype or x.dtype)


def _extreme(c: Context, reducer: Reducer, x: Tensor, axes: list[int]) -> Tensor:
    out = c.builder.reduce(reducer, x, axes)
    if x.size:
        return out
    of_nothing = reducer == "min" if x.dtype == "bool" else neutral(reducer, x.dtype)
    return c.builder.fill(of_nothing, x.dtype, out.shape)


def _wide_square(x: Expr) -> Expr:
    return x.to("float64") * x.to("float64")


@with_derivatives(lambda g, out, squares: [select(out.equals(0), 0, chained(g, 0.5 / out))])
def _root(squares: Expr) -> Expr:
    """A length of 0 has the gradient 0, as in PyTorch."""
    return squares.sqrt()


def _length(c: Context, x: Tensor, axes: list[int]) -> Tensor:
    squares = c.apply(_wide_square, x, dtype="float64")
    return c.apply(_root, c.builder.reduce("sum", squares, axes), dtype=x.dtype)


_REDUCTIONS: dict[str, Any] = {
    "ReduceL2": _length,
    "ReduceMax": lambda c, x, axes: _extreme(c, "max", x, axes),
    "ReduceMean": mean,
    "ReduceMin": lambda c, x, axes: _extreme(c, "min", x, axes),
    "ReduceSum": lambda c, x, axes: c.builder.reduce("sum", x, axes),
}


def _dropped(c: Context, x: Tensor, axes: list[int], keepdims: int) -> Tensor:
    kept = [size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return c.builder.reshape(x, kept)


@operator(*_REDUCTIONS, known=("axes",))
def reduce(
    c: Context, x: Tensor, *, keepdims: int, axes: Ints = (), noop_with_empty_axes: int = 0
) -> Tensor:
    given = axes if axes or noop_with_empty_axes else range(x.rank)
    chosen = sorted({axis_of(axis, x.rank, "axes") for axis in given})
    total = _REDUCTIONS[c.node.operator.name](c, x, chosen)
    return _dropped(c, c.builder.convert(total, x.dtype), chosen, keepdims)


@operator("GlobalAveragePool")
def global_average_pool(c: Context, x: Tensor) -> Tensor:
    if x.rank < 2:
        raise FileError(f"expected the axes [batch, channels, ...], got {list(x.shape)}")
    return mean(c, x, list(range(2, x.rank)))


@operator("ArgMax", "ArgMin")
def arg_extreme(
    c: Context, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    builder, axis = c.builder, axis_of(axis, x.rank)
    if not x.shape[axis]:
        raise OpError(f"expected an element on axis {axis}, got the shape {list(x.shape)}")
    x = reverse(c, x, axis) if select_last_index else x
    peak = builder.reduce("max" if c.node.operator.name == "ArgMax" else "min", x, [axis])
    places = builder.map(place_if_peak, x, peak, c.places(x.shape, axis), dtype="int64")
    first = builder.reduce("min", places, [axis])
    found = c.apply(Expr.__sub__, x.shape[axis] - 1, first) if select_last_index else first
    return _dropped(c, found, [axis], keepdims)


def _shifted(c: Context, x: Tensor, axis: int, distance: int) -> Tensor:
    """Moved toward the end of an axis, with zeros coming in."""
    none = [0] * (x.rank - axis - 1)
    kept = part(c, x, axis, range(x.shape[axis] - distance))
    return padded(c, kept, [distance, *none], [0, *none])


@operator("CumSum", known=("axis",))
def cumulative_sum(c: Context, x: Tensor, *, axis: Ints, **flags: int) -> Tensor:
    """A prefix sum by doubling, so the order of additions depends only on positions."""
    along = axis_of(only("axis", axis), x.rank)
    if not x.size:
        return x
    sums = c.builder.convert(
        reverse(c, x, along) if flags["reverse"] else x, working_dtype(x.dtype)
    )
    sums = _shifted(c, sums, along, 1) if flags["exclusive"] else sums
    for round_ in range((x.shape[along] - 1).bit_length()):
        sums = c.apply(add, sums, _shifted(c, sums, along, 1 << round_))
    return c.builder.convert(reverse(c, sums, along) if flags["reverse"] else sums, x.dtype)


@operator("Softmax", "LogSoftmax")
def softmax_(c: Context, x: Tensor, *, axis: int) -> Tensor:
    op = softmax.softmax if c.node.operator.name == "Softmax" else softmax.log_softmax
    axis, rows = axis_of(axis, x.rank), x
    if c.opset < 13:  # it took all the axes from `axis` on as one
        rows = c.builder.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return c.builder.reshape(c.with_own_precision(c.run(op, rows, axis=axis)), x.shape)
