import operator

from opserve_kernels.attrs import Attrs
from opserve_kernels.dtypes import working_dtype
from opserve_kernels.record import op
from opserve_kernels.shapes import broadcast_shape, expect_shape, sum_to
from opserve_kernels.steps import Builder, Tensor


@op("out", example={"x": [[1, 2], [3, 4]], "y": [10, 20]})
def multiply(builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    """Multiply elementwise.

    out = x·y, with NumPy's broadcasting.
    """
    return builder.map(operator.mul, x, y, shape=broadcast_shape(x, y))


@op("x_grad", "y_grad", example={"x": [[1], [2]], "y": [10], "out_grad": [[1], [1]]})
def multiply_grad(
    builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor, out_grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of multiply.

    x_grad = out_grad·y and y_grad = out_grad·x, each summed over the axes along which that input
    was broadcast.
    """
    expect_shape("out_grad", out_grad, broadcast_shape(x, y))
    working = working_dtype(x.dtype)
    return (
        sum_to(builder, builder.map(operator.mul, out_grad, y, dtype=working), x),
        sum_to(builder, builder.map(operator.mul, out_grad, x, dtype=working), y),
    )
