"""Drop an axis or add one, whatever the sizes of the others."""

from pydantic import Field

from opserve_kernels.errors import OpError
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Integer
from opserve_kernels.ops.record import op
from opserve_kernels.ops.reshaping import ANY_X, MATRIX
from opserve_kernels.ops.shapes import resolve_axis


class SelectAttrs(Attrs):
    index: Integer = Field(description="The place on that axis.")
    axis: Integer = Field(0, description="The axis that is indexed.")


class UnsqueezeAttrs(Attrs):
    axis: Integer = Field(description="The new axis's place among the result's.")


@op(
    "out",
    dtypes=ANY_X,
    example={"x": MATRIX, "index": 1},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def select(builder: Builder[SelectAttrs], attrs: SelectAttrs, x: Tensor) -> Tensor:
    """Take one index on an axis, and drop the axis.

    With `axis` 1 it is NumPy's x[:, index]. A negative index counts from the end, and one out of
    range is refused. Paddle has no such op.
    """
    axis = resolve_axis(attrs.axis, x)
    size, region = x.shape[axis], [range(size) for size in x.shape]
    if not -size <= attrs.index < size:
        raise OpError(
            f"index: expected a value in [{-size}, {size}) for axis {axis} of the shape "
            f"{list(x.shape)}, got {attrs.index}"
        )
    region[axis] = range(attrs.index % size, attrs.index % size + 1)
    return builder.reshape(builder.slice(x, tuple(region)), x.shape[:axis] + x.shape[axis + 1 :])


@op(
    "out",
    dtypes=ANY_X,
    example={"x": MATRIX, "axis": 1},
    bound=bounds.moved,
    gradient_bound=bounds.moved,
)
def unsqueeze(builder: Builder[UnsqueezeAttrs], attrs: UnsqueezeAttrs, x: Tensor) -> Tensor:
    """Add an axis of size 1.

    It is `numpy.expand_dims`, for one axis.
    """
    rank = x.rank + 1
    if not -rank <= attrs.axis < rank:
        raise OpError(
            f"axis: expected a value in [{-rank}, {rank}) for the shape {list(x.shape)}, "
            f"got {attrs.axis}"
        )
    axis = attrs.axis % rank
    return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
