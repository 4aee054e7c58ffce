from collections.abc import Hashable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.expr import identity
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import NOT_BOOLEAN, Attrs, Integer
from opserve_kernels.ops.record import op


class FullLikeAttrs(Attrs):
    fill_value: Integer | Annotated[float, Field(allow_inf_nan=True), NOT_BOOLEAN] = Field(
        description="The value of every element. In JSON, ∞ and NaN are text, such as `-inf`."
    )

    def structure(self) -> Hashable:
        return repr(self.fill_value)  # as numbers, -0.0 would equal 0.0, and NaN nothing

    def as_used(self) -> dict[str, Any]:
        is_finite = np.isfinite(float(self.fill_value))
        return {"fill_value": self.fill_value if is_finite else str(self.fill_value)}


@op(
    "out",
    dtypes={"x": EVERY_DTYPE},
    example={"x": [1, 2, 3], "fill_value": 1},
    bound=bounds.exact,
    gradient_bound=bounds.exact,
)
def full_like(builder: Builder[FullLikeAttrs], attrs: FullLikeAttrs, x: Tensor) -> Tensor:
    """One number, in the dtype and shape of x.

    A float is rounded once. An integer type or bool must hold the number exactly. The values of x
    are not read, so its gradient is 0.
    """
    value = attrs.fill_value
    if x.dtype in FLOATS:
        return builder.map(
            identity, builder.number(float(value), "float64"), dtype=x.dtype, shape=x.shape
        )
    low, high = (0, 1) if x.dtype == "bool" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if not (low <= value <= high and value == int(value)):
        raise OpError(
            f"fill_value: expected a number that the tensor's dtype, {x.dtype}, can hold, "
            f"got {quote(value)}; cast the tensor first"
        )
    return builder.fill(int(value), x.dtype, x.shape)
