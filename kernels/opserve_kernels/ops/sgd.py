from pydantic import Field

from opserve_kernels.attrs import Attrs, Real
from opserve_kernels.formula.expr import fma
from opserve_kernels.record import op
from opserve_kernels.shapes import expect_shape
from opserve_kernels.steps import Builder, Tensor


class SgdAttrs(Attrs):
    learning_rate: Real = Field(description="The step size.")


@op("param_out", example={"param": [1, 2], "grad": [0.5, -1], "learning_rate": 0.1})
def sgd(builder: Builder[SgdAttrs], attrs: SgdAttrs, param: Tensor, grad: Tensor) -> Tensor:
    """One step of gradient descent.

    param_out = param - learning_rate·grad.
    """
    expect_shape("grad", grad, param.shape)
    return builder.map(fma, grad, builder.scalar(lambda a: -a.learning_rate), param)
