import operator

from opserve_kernels.record import op
from opserve_kernels.reductions import ReduceAttrs, Reduced
from opserve_kernels.steps import Builder, Tensor


@op("out", example={"x": [[1, 2], [3, 4]], "axis": 0})
def mean(builder: Builder[ReduceAttrs], attrs: ReduceAttrs, x: Tensor) -> Tensor:
    """Average over axes.

    out = Σx/n over `axis`, accumulated in float64. The mean of nothing is NaN.
    """
    reduced = Reduced.of(x, attrs)
    total = builder.reduce("sum", x, reduced.axes).reshape(reduced.shape)
    terms = builder.scalar(lambda _: reduced.terms, "float64")
    return builder.map(operator.truediv, total, terms, dtype=x.dtype)


@op("x_grad", example={"x": [[1, 2], [3, 4]], "out_grad": [1, 2], "axis": 0})
def mean_grad(
    builder: Builder[ReduceAttrs], attrs: ReduceAttrs, x: Tensor, out_grad: Tensor
) -> Tensor:
    """The gradient of mean.

    x_grad = out_grad/n, repeated along `axis` to the shape of x.
    """
    reduced = Reduced.of(x, attrs)
    terms = builder.scalar(lambda _: reduced.terms)
    return builder.map(operator.truediv, reduced.align(out_grad), terms, shape=x.shape)
