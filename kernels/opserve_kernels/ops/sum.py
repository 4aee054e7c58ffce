from opserve_kernels.formula.expr import identity
from opserve_kernels.record import op
from opserve_kernels.reductions import ReduceAttrs, Reduced
from opserve_kernels.steps import Builder, Tensor


@op("out", example={"x": [[1, 2], [3, 4]], "axis": 0})
def sum_(builder: Builder[ReduceAttrs], attrs: ReduceAttrs, x: Tensor) -> Tensor:
    """Sum over axes.

    out = Σx over `axis`, accumulated in float64.
    """
    reduced = Reduced.of(x, attrs)
    return builder.convert(builder.reduce("sum", x, reduced.axes), x.dtype).reshape(reduced.shape)


@op("x_grad", example={"x": [[1, 2], [3, 4]], "out_grad": [1, 2], "axis": 0})
def sum_grad(
    builder: Builder[ReduceAttrs], attrs: ReduceAttrs, x: Tensor, out_grad: Tensor
) -> Tensor:
    """The gradient of sum.

    x_grad = out_grad, repeated along `axis` to the shape of x.
    """
    return builder.map(identity, Reduced.of(x, attrs).align(out_grad), shape=x.shape)
