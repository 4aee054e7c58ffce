import math

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import EVERY_DTYPE, INDICES, Shape
from opserve_kernels.errors import OpError
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import broadcast_together, expect_axes, expect_shape, resolve_axis


class GatherAttrs(Attrs):
    axis: Integer = Field(0, description="The axis that is indexed.")


class AlongAxisAttrs(Attrs):
    axis: Integer = Field(description="The axis that is indexed.")


def _of_repeats(case: Case) -> Bound:
    """The gradient's bound. The gradients of a repeated index are added in the working type."""
    repeats = case.again(out_grad=np.ones(case.inputs["out_grad"].shape))
    additions, total = np.maximum(repeats - 1, 0), case.on_sizes()
    squares = case.again(out_grad=case.inputs["out_grad"] ** 2)
    partial_sums = (additions > 0) * 2 * bounds.scattered(total, squares, case.truth)
    return bounds.accumulated(case, additions, total)._replace(intermediates=partial_sums)


def _round_axis(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def take(builder: AnyBuilder, x: Tensor, index: Tensor, axis: int) -> Tensor:
    source = builder.reshape(x, _round_axis(x.shape, axis))
    taken = builder.gather(source, builder.reshape(index, (1, index.size, 1)))
    return builder.reshape(taken, x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def take_along(builder: AnyBuilder, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """NumPy's take_along_axis. The two tensors have the same sizes on every other axis."""
    source, places = (builder.reshape(t, _round_axis(t.shape, axis)) for t in (x, index))
    return builder.reshape(builder.gather(source, places), index.shape)


@op(
    "out",
    dtypes={"x": EVERY_DTYPE, "index": INDICES},
    example={"x": [[1, 2], [3, 4], [5, 6]], "index": [2, 0]},
    bound=bounds.moved,
    gradient_bound=_of_repeats,
)
def gather(builder: Builder[GatherAttrs], attrs: GatherAttrs, x: Tensor, index: Tensor) -> Tensor:
    """Pick slices by their indices.

    It is `numpy.take`: the index's axes take the place of `axis`. A negative index counts from the
    end, and one out of range is refused.
    """
    axis = resolve_axis(attrs.axis, x)
    out = take(builder, x, index, axis)
    builder.check_indices("index", index, range(-x.shape[axis], x.shape[axis]), guarded=out)
    return out


@op(
    "out",
    dtypes={"x": EVERY_DTYPE, "index": INDICES},
    example={"x": [[1, 2], [3, 4]], "index": [[1], [0]], "axis": 1},
    bound=bounds.moved,
    gradient_bound=_of_repeats,
)
def take_along_axis(
    builder: Builder[AlongAxisAttrs], attrs: AlongAxisAttrs, x: Tensor, index: Tensor
) -> Tensor:
    """Pick elements along one axis, with other indices for each row.

    It is `numpy.take_along_axis`: the two have the same rank, and broadcast on the other axes. A
    negative index counts from the end, and one out of range is refused.
    """
    axis = resolve_axis(attrs.axis, x)
    rest = broadcast_together(*(t.shape[:axis] + t.shape[axis + 1 :] for t in (x, index)))
    if rest is None or index.rank != x.rank:
        raise OpError(
            f"index: expected the rank of x's {list(x.shape)}, and sizes that broadcast with it "
            f"apart from axis {axis}, got {list(index.shape)}"
        )
    full = (builder.expand(t, (*rest[:axis], t.shape[axis], *rest[axis:])) for t in (x, index))
    out = take_along(builder, next(full), next(full), axis)
    builder.check_indices("index", index, range(-x.shape[axis], x.shape[axis]), guarded=out)
    return out


@op(
    "out",
    dtypes={"x": INDICES, "weight": EVERY_DTYPE},
    example={"x": [[2, 0]], "weight": [[1, 2], [3, 4], [5, 6]]},
    bound=bounds.moved,
    gradient_bound=_of_repeats,
)
def embedding(builder: Builder[Attrs], attrs: Attrs, x: Tensor, weight: Tensor) -> Tensor:
    """Look up a row of a table for each index.

    out[..., :] = weight[x[...], :]. An index outside [0, rows) is refused.
    """
    expect_axes("weight", weight, "rows", "size")
    out = take(builder, weight, x, 0)
    builder.check_indices("x", x, range(weight.shape[0]), guarded=out)
    return out


@op(
    "out",
    dtypes={"x": EVERY_DTYPE, "index": INDICES, "rows": EVERY_DTYPE},
    example={"x": [[1, 2], [3, 4], [5, 6]], "index": [2, -1], "rows": [[7, 8], [9, 10]]},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def write_rows(
    builder: Builder[GatherAttrs], attrs: GatherAttrs, x: Tensor, index: Tensor, rows: Tensor
) -> Tensor:
    """Replace slices by their indices, as when a token joins a cache.

    It is x with `out[index[j]] = rows[j]` along `axis`. An index of -1 is skipped, any other that
    is out of range is refused, and the last of equal ones wins. If a workspace keeps the result in
    place of x, only those rows are written.
    """
    axis = resolve_axis(attrs.axis, x)
    expect_axes("index", index, "rows")
    expect_shape("rows", rows, (*x.shape[:axis], index.size, *x.shape[axis + 1 :]))
    table, given = (builder.reshape(t, _round_axis(t.shape, axis)) for t in (x, rows))
    out = builder.reshape(builder.write_rows(table, index, given), x.shape)
    builder.check_indices("index", index, range(x.shape[axis]), guarded=out, ignored=-1)
    return out
