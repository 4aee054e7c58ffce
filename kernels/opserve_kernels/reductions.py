"""The attributes and shape rule that sum and mean share."""

import math
from typing import NamedTuple

from pydantic import Field

from opserve_kernels.attrs import Attrs, Axes
from opserve_kernels.dtypes import Shape
from opserve_kernels.shapes import expect_shape, resolve_axes
from opserve_kernels.steps import Tensor


class ReduceAttrs(Attrs):
    axis: Axes = Field(None, description="The axes to reduce. Default, or an empty list: all.")
    keepdim: bool = Field(False, description="Keep the reduced axes, with size 1.")


class Reduced(NamedTuple):
    axes: tuple[int, ...]
    terms: int  # in each element of the result
    shape: Shape
    aligned_shape: Shape  # with the reduced axes kept

    @classmethod
    def of(cls, x: Tensor, attrs: ReduceAttrs) -> "Reduced":
        everything = attrs.axis is None or attrs.axis == ()
        axes = tuple(range(x.rank)) if everything else resolve_axes(attrs.axis or 0, x)
        aligned = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        terms = math.prod(x.shape[axis] for axis in axes)
        return cls(axes, terms, aligned if attrs.keepdim else dropped, aligned)

    def align(self, out_grad: Tensor) -> Tensor:
        """Reshape the result's gradient so that it broadcasts against the input."""
        expect_shape("out_grad", out_grad, self.shape)
        return out_grad.reshape(self.aligned_shape)
