import operator

from opserve_kernels.attrs import Attrs
from opserve_kernels.record import op
from opserve_kernels.shapes import broadcast_shape, expect_shape, sum_to
from opserve_kernels.steps import Builder, Tensor


@op("out", example={"x": [[1, 2], [3, 4]], "y": [10, 20]})
def add(builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    """Add elementwise.

    out = x + y, with NumPy's broadcasting.
    """
    return builder.map(operator.add, x, y, shape=broadcast_shape(x, y))


@op("x_grad", "y_grad", example={"x": [[1], [2]], "y": [10], "out_grad": [[1], [1]]})
def add_grad(
    builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor, out_grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of add.

    x_grad = y_grad = out_grad, each summed over the axes along which that input was broadcast.
    """
    expect_shape("out_grad", out_grad, broadcast_shape(x, y))
    return sum_to(builder, out_grad, x), sum_to(builder, out_grad, y)
