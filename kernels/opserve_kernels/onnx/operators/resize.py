"""Resize, one axis at a time. Places and weights are worked out by steps, in float64."""

import math
from fractions import Fraction
from operator import mul, truediv
from typing import Literal, NamedTuple

import numpy as np

from opserve_kernels.dtypes import FLOATS, working_dtype
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.tensor import Tensor, check_indexable
from opserve_kernels.onnx.context import Context, axes_of
from opserve_kernels.onnx.model import FileError
from opserve_kernels.onnx.operators.table import Ints, operator
from opserve_kernels.ops.convolving import channels_first, channels_last, is_stored_by_place
from opserve_kernels.ops.indexing import take

WIDE = "float64"
_MOST_DENOMINATOR = 4096
CROP = "tf_crop_and_resize"
Coordinates = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
Policy = Literal["stretch", "not_larger", "not_smaller"]


class _Axis(NamedTuple):
    """`old` places become `new` ones. The scale is kept as that fraction, so ties are exact."""

    length: int
    size: int  # of the result
    old: float
    new: float


class _Line(NamedTuple):
    """The result's place p comes from (p + shift)·old/new + start."""

    shift: float
    old: float
    new: float
    start: float


class _Filter(NamedTuple):
    mode: str
    cubic_a: float
    antialias: int
    exclude_outside: int


def _scaled(length: int, scale: float) -> _Axis:
    """The product is rounded to float32 as in other runtimes, so that 0.7 of 10 is 7. Likewise a
    scale stands for a simple fraction that rounds to it, so that 1/3 takes every third place."""
    if not 0 < scale < 2**31:
        raise FileError(f"scales: expected numbers above 0 and below 2³¹, got {scale}")
    exact, simple = length * scale, Fraction(scale).limit_denominator(_MOST_DENOMINATOR)
    new, old = simple.as_integer_ratio() if float(np.float32(simple)) == scale else (scale, 1)
    return _Axis(length, math.floor(np.float32(exact) if exact < 1 << 24 else exact), old, new)


def _sized(lengths: list[int], sizes: Ints, policy: Policy) -> list[_Axis]:
    pairs = list(zip(lengths, sizes, strict=True))
    if any(size < 0 or (size and not length) for length, size in pairs):
        raise OpError(f"sizes: expected sizes that {lengths} can give, got {quote(list(sizes))}")
    if policy == "stretch" or 0 in lengths:
        return [_Axis(length, size, length, size) for length, size in pairs]
    old, new = (min if policy == "not_larger" else max)(pairs, key=lambda pair: pair[1] / pair[0])
    return [_Axis(length, (2 * length * new + old) // (2 * old), old, new) for length in lengths]


def _line(coordinates: Coordinates, axis: _Axis, first: float, last: float) -> _Line:
    length, size, old, new = axis
    if coordinates in ("align_corners", CROP):
        if size == 1:
            return _Line(0, 0, 1, (coordinates == CROP) * (first + last) / 2 * (length - 1))
        return _Line(0, (last - first) * (length - 1), size - 1, first * (length - 1))
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and size == 1):
        return _Line(0, old, new, 0)
    if coordinates == "half_pixel_symmetric":
        return _Line(0.5, old, new, (length - size * old / new) / 2 - 0.5)
    return _Line(0.5, old, new, 0 if coordinates == "tf_half_pixel_for_nn" else -0.5)


def _origin(place: Expr, shift: Expr, old: Expr, new: Expr, start: Expr) -> Expr:
    return (place.to(WIDE) + shift) * old / new + start


_ROUNDINGS = {
    "floor": Expr.floor,
    "ceil": lambda x: -(-x).floor(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "round_prefer_floor": lambda x: -(0.5 - x).floor(),
}


def _is_inside(place: Expr, last: Expr) -> Expr:
    return (place >= 0) & (place <= last.to(WIDE))


def _within(place: Expr, last: Expr) -> Expr:
    last = last.to(WIDE)
    return select(place < 0, 0, select(place > last, last, place))


def _if_inside(x: Expr, place: Expr, last: Expr, outside: Expr) -> Expr:
    return select(_is_inside(place, last), x, outside.to(x.dtype))


def _neighbour(origin: Expr, number: Expr, reach: Expr) -> Expr:
    return origin.floor() + number.to(WIDE) - reach + 1


def _linear(place: Expr, origin: Expr, narrowing: Expr, _: Expr) -> Expr:
    distance = abs(place - origin) * narrowing
    return select(distance < 1, 1 - distance, 0)


def _cubic(place: Expr, origin: Expr, narrowing: Expr, a: Expr) -> Expr:
    """Keys' kernel."""
    d = abs(place - origin) * narrowing
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return select(d <= 1, near, select(d < 2, far, 0))


def _interpolated(c: Context, x: Tensor, origins: Tensor, axis: _Axis, how: _Filter) -> Tensor:
    """x is [outer, length, inner]. The result is [outer, 1, size, inner]."""
    builder, last = c.builder, c.builder.number(axis.length - 1, WIDE)
    narrowing = min(axis.new / axis.old, 1) if how.antialias else 1
    kernel, support = (_linear, 1) if how.mode == "linear" else (_cubic, 2)
    reach = math.ceil(support / narrowing)
    check_indexable("the neighbours", (x.shape[0], 2 * reach, axis.size, x.shape[2]))
    places = c.apply(_neighbour, origins, c.places((2 * reach, 1, 1), 0), reach)
    weights = c.apply(kernel, places, origins, narrowing, how.cubic_a)
    if how.exclude_outside:
        weights = c.apply(_if_inside, weights, places, last, 0)
    if how.exclude_outside or how.antialias:
        weights = c.apply(truediv, weights, builder.reduce("sum", weights, [0]))
    index = builder.reshape(c.apply(_within, places, last, dtype="int64"), places.shape[:2])
    terms = c.apply(mul, take(builder, x, index, 1), builder.convert(weights, x.dtype))
    return builder.reduce("sum", terms, [1], is_wide=False)


@operator("Resize", known=("roi", "scales", "sizes"))
def resize(
    c: Context,
    x: Tensor,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    roi: tuple[float, ...] = (),
    scales: tuple[float, ...] = (),
    sizes: Ints = (),
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "asymmetric",  # as it was in opset 10
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "floor",
    keep_aspect_ratio_policy: Policy = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: Literal[0, 1] = 0,
    exclude_outside: Literal[0, 1] = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    builder, coordinates, dtype = c.builder, coordinate_transformation_mode, x.dtype
    chosen = list(range(x.rank)) if axes is None else axes_of(axes, x.rank)
    count, lengths = len(chosen), [x.shape[number] for number in chosen]
    if sorted((len(scales), len(sizes))) != [0, count]:
        raise FileError(f"expected either scales or sizes, with one for each of {count} axes")
    if coordinates != CROP:
        roi = (0,) * count + (1,) * count
    elif len(roi) != 2 * count or not all(map(math.isfinite, roi)) or scales:
        raise FileError(f"expected {2 * count} finite numbers in roi, and sizes, with {CROP}")
    if mode != "nearest" and dtype not in FLOATS:
        raise FileError(f"mode: expected 'nearest' for {dtype}, which runtimes round differently")
    changes = list(map(_scaled, lengths, scales)) or _sized(
        lengths, sizes, keep_aspect_ratio_policy
    )
    new_sizes = {number: axis.size for number, axis in zip(chosen, changes, strict=True)}
    shape = tuple(new_sizes.get(number, length) for number, length in enumerate(x.shape))
    check_indexable("the result", shape)
    if 0 in shape:
        return builder.fill(0, dtype, shape)
    if shape == x.shape and coordinates != CROP:
        return x
    for exact, axis in zip(map(mul, lengths, scales), changes, strict=False):
        if coordinates == "align_corners" and not math.isclose(axis.size, exact, rel_tol=2**-23):
            raise OpError(
                f"scales: expected a whole size with {coordinates}, since runtimes differ on a "
                f"fraction, got {exact:.7g}"
            )
    if is_turned := is_stored_by_place(x):
        x, chosen = (
            channels_last(builder, x),
            [(0, x.rank - 1, *range(1, x.rank))[n] for n in chosen],
        )
    x = x if mode == "nearest" else builder.convert(x, working_dtype(dtype))
    how, crops = _Filter(mode, cubic_coeff_a, antialias, exclude_outside), []
    for number, axis, first, last in zip(chosen, changes, roi, roi[count:], strict=False):
        if (axis.old, first, last) == (axis.new, 0, 1):
            continue
        line = (builder.number(each) for each in _line(coordinates, axis, first, last))
        origins = builder.map(_origin, builder.position(), *line, dtype=WIDE, shape=(axis.size, 1))
        before, after, end = x.shape[:number], x.shape[number + 1 :], axis.length - 1
        rows = builder.reshape(x, (math.prod(before), axis.length, math.prod(after)))
        check_indexable("the result", (rows.shape[0], axis.size, rows.shape[2]))
        if mode == "nearest":
            rounding = "ceil" if c.opset < 11 and axis.new < axis.old else nearest_mode
            index = c.apply(_within, c.apply(_ROUNDINGS[rounding], origins), end, dtype="int64")
            rows = take(builder, rows, index, 1)
        else:
            rows = _interpolated(c, rows, origins, axis, how)
        x = builder.reshape(rows, (*before, axis.size, *after))
        crops.append((builder.reshape(origins, (axis.size, *[1] * len(after))), end))
    for origins, end in crops if coordinates == CROP else ():
        numbers = (builder.number(each, WIDE) for each in (end, extrapolation_value))
        x = builder.map(_if_inside, x, origins, *numbers)
    x = builder.convert(x, dtype)
    return channels_first(builder, x) if is_turned else x
