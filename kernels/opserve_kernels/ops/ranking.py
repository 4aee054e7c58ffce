import math

from pydantic import Field

from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer
from opserve_kernels.ops.indexing import take_along
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import resolve_axis

LAST = 2**63 - 1


class ArgmaxAttrs(Attrs):
    axis: Integer = Field(-1, description="The axis to search, which the result lacks.")


class TopkAttrs(Attrs):
    k: Integer = Field(description="How many to keep.")
    axis: Integer = Field(-1, description="The axis to search.")
    largest: bool = Field(True, description="False keeps the smallest.")


def place_if_peak(x: Expr, peak: Expr, place: Expr) -> Expr:
    return select(x.equals(peak) | ~x.equals(x), place, LAST)


def rising_key(x: Expr) -> Expr:
    """An int64 sort key for x, with NaN last. It is made from the float's sign and magnitude."""
    if x.dtype not in FLOATS:
        return x.to("int64")
    size = abs(x).reinterpret().to("int64")
    return select(x.equals(x), select(x < 0, 0 - size, size), LAST)


def falling_key(x: Expr) -> Expr:
    return rising_key(x) ^ -1


@op("out", dtypes={"x": EVERY_DTYPE}, example={"x": [[1, 3, 2], [9, 0, 0]]}, bound=bounds.moved)
def argmax(builder: Builder[ArgmaxAttrs], attrs: ArgmaxAttrs, x: Tensor) -> Tensor:
    """Find the largest element.

    out = the int64 index of the first maximum along `axis`. NaN counts as the maximum.
    """
    axis = resolve_axis(attrs.axis, x)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if x.shape[axis] == 0 and 0 not in shape:
        raise OpError(f"x: expected an element on axis {axis}, got the shape {list(x.shape)}")
    along = (x.shape[axis], *[1] * (x.rank - axis - 1))
    places = builder.reshape(builder.positions(x.shape[axis]), along)
    found = builder.map(place_if_peak, x, builder.reduce("max", x, [axis]), places, dtype="int64")
    return builder.reshape(builder.reduce("min", found, [axis]), shape)


@op(
    "out",
    "indices",
    dtypes={"x": EVERY_DTYPE},
    example={"x": [[1, 3, 2], [9, 0, 0]], "k": 2},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def topk(builder: Builder[TopkAttrs], attrs: TopkAttrs, x: Tensor) -> tuple[Tensor, ...]:
    """Find the k largest, or smallest, elements along an axis.

    They come sorted, with their int64 `indices`. The lower index comes first on a tie, and NaN
    counts as the largest value.
    """
    axis = resolve_axis(attrs.axis, x)
    if not 0 <= attrs.k <= x.shape[axis]:
        raise OpError(
            f"k: expected 0 to {x.shape[axis]} for axis {axis} of the shape {list(x.shape)}, "
            f"got {quote(attrs.k)}"
        )
    others = [number for number in range(x.rank) if number != axis]
    rows = builder.transpose(x, [*others, axis])
    keys = builder.map(rising_key if attrs.largest else falling_key, rows, dtype="int64")
    keys = builder.reshape(keys, (math.prod(rows.shape[:-1]), x.shape[axis]))
    places = builder.reshape(builder.top_k(keys, attrs.k), (*rows.shape[:-1], attrs.k))
    indices = builder.transpose(places, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    return take_along(builder, x, indices, axis), indices
