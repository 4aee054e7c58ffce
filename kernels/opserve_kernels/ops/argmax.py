from pydantic import Field

from opserve_kernels.attrs import Attrs, Integer
from opserve_kernels.errors import OpError
from opserve_kernels.record import op
from opserve_kernels.shapes import resolve_axes
from opserve_kernels.steps import Builder, Tensor


class ArgmaxAttrs(Attrs):
    axis: Integer = Field(-1, description="The axis to search, which the result lacks.")


@op("out", example={"x": [[1, 3, 2], [9, 0, 0]]})
def argmax(builder: Builder[ArgmaxAttrs], attrs: ArgmaxAttrs, x: Tensor) -> Tensor:
    """Find the largest element.

    out = the int64 index of the first maximum along `axis`. NaN counts as the maximum.
    """
    (axis,) = resolve_axes(attrs.axis, x)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if x.shape[axis] == 0 and 0 not in shape:
        raise OpError(f"x: expected an element on axis {axis}, got the shape {list(x.shape)}")
    return builder.reduce("argmax", x, [axis]).reshape(shape)
