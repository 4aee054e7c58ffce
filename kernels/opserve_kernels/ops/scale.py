import operator

from pydantic import Field

from opserve_kernels.attrs import Attrs, Real
from opserve_kernels.formula.expr import fma
from opserve_kernels.record import op
from opserve_kernels.steps import Builder, Tensor


class ScaleAttrs(Attrs):
    scale: Real = Field(1.0, description="The factor.")
    bias: Real = Field(0.0, description="Added after scaling.")


@op("out", example={"x": [1, 2, 3], "scale": 2, "bias": 1})
def scale(builder: Builder[ScaleAttrs], attrs: ScaleAttrs, x: Tensor) -> Tensor:
    """Scale and shift.

    out = scale·x + bias.
    """
    return builder.map(fma, x, builder.scalar(lambda a: a.scale), builder.scalar(lambda a: a.bias))


@op("x_grad", example={"out_grad": [1, 2, 3], "scale": 2})
def scale_grad(builder: Builder[ScaleAttrs], attrs: ScaleAttrs, out_grad: Tensor) -> Tensor:
    """The gradient of scale.

    x_grad = scale·out_grad.
    """
    return builder.map(operator.mul, out_grad, builder.scalar(lambda a: a.scale))
