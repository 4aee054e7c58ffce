from pydantic import Field

from opserve_kernels.attrs import Attrs, FloatDtype
from opserve_kernels.dtypes import NUMPY_DTYPES
from opserve_kernels.record import op
from opserve_kernels.shapes import expect_shape
from opserve_kernels.steps import Builder, Tensor


class CastAttrs(Attrs):
    dtype: FloatDtype = Field(description="The result's type.")


class CastGradAttrs(Attrs):
    dtype: FloatDtype | None = Field(None, description="The forward op's; not used.")


@op("out", dtypes={"x": tuple(NUMPY_DTYPES)}, example={"x": [0.1, 1000], "dtype": "float16"})
def cast(builder: Builder[CastAttrs], attrs: CastAttrs, x: Tensor) -> Tensor:
    """Convert to a float type.

    out = x, rounded once to nearest even. x may also hold integers or booleans.
    """
    return builder.convert(x, attrs.dtype)


@op("x_grad", mixes_dtypes=True, example={"x": [0.1, 1000], "out_grad": [1, 2]})
def cast_grad(
    builder: Builder[CastGradAttrs], attrs: CastGradAttrs, x: Tensor, out_grad: Tensor
) -> Tensor:
    """The gradient of cast.

    x_grad = out_grad, converted to the dtype of x.
    """
    expect_shape("out_grad", out_grad, x.shape)
    return builder.convert(out_grad, x.dtype)
