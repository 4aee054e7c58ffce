import itertools
import math

from pydantic import Field

from opserve_kernels.dtypes import EVERY_DTYPE
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer, Integers
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import broadcast_together, resolve_axes, resolve_axis

ANY_X = {"x": EVERY_DTYPE}
MATRIX = [[1, 2, 3], [4, 5, 6]]


class ReshapeAttrs(Attrs):
    shape: Integers = Field(description="The new sizes. One may be -1, and 0 copies x's.")


class TransposeAttrs(Attrs):
    perm: Integers | None = Field(
        None, description="For each axis of the result, the axis of x that it is."
    )


class SliceAttrs(Attrs):
    axes: Integers = Field(description="The axes to slice.")
    starts: Integers = Field(description="The first index on each.")
    ends: Integers = Field(description="The index to stop before on each.")
    strides: Integers | None = Field(None, description="The step on each. Default: ones.")


class ExpandAttrs(Attrs):
    shape: Integers = Field(description="The result's sizes. -1 keeps x's.")


class ConcatAttrs(Attrs):
    axis: Integer = Field(0, description="The axis to join along.")


@op(
    "out",
    dtypes=ANY_X,
    example={"x": MATRIX, "shape": [3, -1]},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def reshape(builder: Builder[ReshapeAttrs], attrs: ReshapeAttrs, x: Tensor) -> Tensor:
    """Give the same elements another shape.

    They keep their row-major order. A size of 0 copies x's size on that axis, and one size of -1
    is worked out from the rest.
    """
    sizes = [x.shape[n] if size == 0 and n < x.rank else size for n, size in enumerate(attrs.shape)]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise OpError(
            f"shape: expected sizes for the {x.size} elements of {list(x.shape)}, with at most "
            f"one -1, got {quote(list(attrs.shape))}"
        )
    return builder.reshape(x, sizes)


@op(
    "out",
    dtypes=ANY_X,
    example={"x": MATRIX, "perm": [1, 0]},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def transpose(builder: Builder[TransposeAttrs], attrs: TransposeAttrs, x: Tensor) -> Tensor:
    """Reorder the axes.

    Axis i of out is axis perm[i] of x. With no `perm`, the axes are reversed.
    """
    if attrs.perm is None:
        return builder.transpose(x, range(x.rank)[::-1])
    if len(attrs.perm) != x.rank:
        got = quote(list(attrs.perm))
        raise OpError(f"perm: expected each axis of the shape {list(x.shape)} once, got {got}")
    return builder.transpose(x, resolve_axes(attrs.perm, x, "perm"))


@op(
    "out",
    dtypes=ANY_X,
    example={"x": MATRIX, "axes": [1], "starts": [1], "ends": [3]},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def slice_(builder: Builder[SliceAttrs], attrs: SliceAttrs, x: Tensor) -> Tensor:
    """Take a range of indices on some axes.

    On each axis in `axes` it is Python's start:end:stride. Negative indices count from the end,
    and those past either end are clamped.
    """
    axes = resolve_axes(attrs.axes, x, "axes")
    strides = (1,) * len(axes) if attrs.strides is None else attrs.strides
    for name, values in {"starts": attrs.starts, "ends": attrs.ends, "strides": strides}.items():
        if len(values) != len(axes):
            raise OpError(f"{name}: expected one for each of {len(axes)} axes, got {len(values)}")
    if 0 in strides:
        raise OpError(f"strides: expected no 0, got {quote(list(strides))}")
    region = [range(size) for size in x.shape]
    for axis, start, end, stride in zip(axes, attrs.starts, attrs.ends, strides, strict=True):
        region[axis] = region[axis][start:end:stride]
    return builder.slice(x, tuple(region))


@op(
    "out",
    dtypes=ANY_X,
    example={"x": [[1], [2]], "shape": [-1, 3]},
    bound=bounds.moved,
    gradient_bound=bounds.summed,
)
def expand(builder: Builder[ExpandAttrs], attrs: ExpandAttrs, x: Tensor) -> Tensor:
    """Repeat along axes of size 1, and along new leading axes.

    out = x, broadcast to `shape` as in NumPy. A size of -1 keeps x's.
    """
    own = (-1,) * (len(attrs.shape) - x.rank) + x.shape
    shape = tuple(a if b == -1 else b for a, b in zip(own, attrs.shape, strict=False))
    if min(shape, default=0) < 0 or broadcast_together(x.shape, shape) != shape:
        got = quote(list(attrs.shape))
        raise OpError(f"shape: expected one that {list(x.shape)} broadcasts to, got {got}")
    return builder.expand(x, shape)


@op(
    "out",
    dtypes={"x0": EVERY_DTYPE, "x1": EVERY_DTYPE},
    example={"x0": [[1, 2]], "x1": [[3, 4], [5, 6]]},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def concat(builder: Builder[ConcatAttrs], attrs: ConcatAttrs, **parts: Tensor) -> Tensor:
    """Join tensors end to end.

    The inputs are x0, x1, x2 and so on. Their sizes agree on every axis but `axis`.
    """
    first = parts["x0"]
    axis = resolve_axis(attrs.axis, first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for name, part in parts.items():
        if part.rank != first.rank or (part.shape[:axis], part.shape[axis + 1 :]) != (
            before,
            after,
        ):
            raise OpError(
                f"{name}: expected x0's shape {list(first.shape)} apart from axis {axis}, "
                f"got {list(part.shape)}"
            )
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts.values())]
    spans = itertools.starmap(range, itertools.pairwise(edges))
    regions = [(*map(range, before), span, *map(range, after)) for span in spans]
    return builder.assemble(list(parts.values()), regions, (*before, edges[-1], *after))
