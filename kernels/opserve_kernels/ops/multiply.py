import operator

from opserve_kernels.dtypes import NUMBERS, working_dtype
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.derivative import chained
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import broadcast_shape, expect_shape, sum_to


@op(
    "out",
    dtypes={"x": NUMBERS, "y": NUMBERS},
    example={"x": [[1, 2], [3, 4]], "y": [10, 20]},
    bound=bounds.one_term,
)
def multiply(builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    """Multiply elementwise.

    out = x·y, with NumPy's broadcasting. Integers wrap round.
    """
    return builder.map(operator.mul, x, y, shape=broadcast_shape(x=x, y=y))


@op(
    "x_grad",
    "y_grad",
    example={"x": [[1], [2]], "y": [10], "out_grad": [[1], [1]]},
    bound=lambda case: bounds.summed(case, term_roundings=1),
)
def multiply_grad(
    builder: Builder[Attrs], attrs: Attrs, x: Tensor, y: Tensor, out_grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of multiply.

    x_grad = out_grad·y and y_grad = out_grad·x, each summed over the axes along which that input
    was broadcast.
    """
    expect_shape("out_grad", out_grad, broadcast_shape(x=x, y=y))
    working = working_dtype(x.dtype)
    return (
        sum_to(builder, builder.map(chained, out_grad, y, dtype=working), x),
        sum_to(builder, builder.map(chained, out_grad, x, dtype=working), y),
    )
