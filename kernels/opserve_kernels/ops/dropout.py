import math
import operator
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from opserve_kernels.dtypes import MASKS, Shape
from opserve_kernels.errors import OpError
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.formula.philox import DRAW_BITS
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Axes, Fraction, RandomAttrs
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import resolve_axes

STREAM = 0

Mode = Annotated[
    Literal["upscale_in_train", "downscale_in_infer"],
    BeforeValidator(lambda mode: "downscale_in_infer" if mode == "downgrade_in_infer" else mode),
]


class DropoutAttrs(RandomAttrs):
    legacy_names: ClassVar[Mapping[str, str]] = {
        "dropout_prob": "p",
        "dropout_implementation": "mode",
    }

    p: Fraction = Field(0.5, description="The probability of dropping an element.")
    is_test: bool = Field(False, description="Inference: drop nothing.")
    mode: Mode = Field("upscale_in_train", description="When to make up for what is dropped.")
    axis: Axes = Field(None, description="The axes that the mask varies along. Default: all.")

    def scale(self) -> float:
        if self.mode == "downscale_in_infer":
            return 1 - self.p if self.is_test else 1
        return 1 if self.is_test else upscale(self.p)


def upscale(p: float) -> float:
    return 0 if p == 1 else 1 / (1 - p)


def _mask_shape(attrs: DropoutAttrs, x: Tensor) -> Shape:
    if attrs.axis is None:
        return x.shape
    axes = resolve_axes(attrs.axis, x)
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))


def keep(draw: Expr, threshold: Expr) -> Expr:
    return select(draw < threshold, 0, 1)


def draws_for(builder: AnyBuilder) -> tuple[Parameter, Parameter]:
    """The draws and their threshold, for an op that has random attributes and a `p`."""
    draws = builder.draws(lambda attrs: attrs.draws(STREAM))
    # The least draw that is kept: draw·2⁻²⁴ ≥ p, with no rounding.
    return draws, builder.scalar(lambda attrs: math.ceil(math.ldexp(attrs.p, DRAW_BITS)), "int32")


def draw_mask(builder: AnyBuilder, shape: Shape) -> Tensor:
    return builder.map(keep, *draws_for(builder), dtype="uint8", shape=shape)


def drop(x: Expr, mask: Expr, scale: Expr) -> Expr:
    return select(mask.equals(0), 0, x * scale)


def drop_grad(out_grad: Expr, mask: Expr, scale: Expr) -> Expr:
    return out_grad * select(mask.equals(0), 0, scale)


@op("out", "mask", example={"x": [1, 2, 3, 4], "p": 0.5, "seed": 42}, bound=bounds.one_term)
def dropout(builder: Builder[DropoutAttrs], attrs: DropoutAttrs, x: Tensor) -> tuple[Tensor, ...]:
    """Zero elements at random.

    `mask` is uint8, and 1 where kept. `upscale_in_train` gives x/(1 - p) where kept, and x with
    `is_test`. `downscale_in_infer` gives x where kept, and x·(1 - p) with `is_test`. A dropped
    element is exactly 0, even if it was ∞ or NaN. With `is_test` the mask is all ones. With `axis`
    the mask has size 1 on the other axes.
    """
    shape = _mask_shape(attrs, x)
    scale = builder.scalar(DropoutAttrs.scale)
    if attrs.is_test:
        return builder.map(operator.mul, x, scale), builder.fill(1, "uint8", shape)
    mask = draw_mask(builder, shape)
    return builder.map(drop, x, mask, scale), mask


@op(
    "x_grad",
    dtypes={"mask": MASKS},
    example={"mask": [1, 0, 1], "out_grad": [1, 2, 3]},
    bound=bounds.one_term,
)
def dropout_grad(
    builder: Builder[DropoutAttrs],
    attrs: DropoutAttrs,
    *,
    mask: Tensor | None = None,
    out_grad: Tensor,
) -> Tensor:
    """The gradient of dropout.

    x_grad = out_grad·mask, scaled as the forward op scales. It multiplies, so an overflowed
    gradient stays visible as NaN. Any non-zero in `mask` counts as 1, and each of its sizes is
    out_grad's or 1. With `is_test` the mask is not used, and may be left out.
    """
    _mask_shape(attrs, out_grad)
    if mask is not None and (
        mask.rank != out_grad.rank
        or any(own not in (size, 1) for own, size in zip(mask.shape, out_grad.shape, strict=True))
    ):
        raise OpError(
            f"mask: expected out_grad's shape {list(out_grad.shape)}, or 1 in place of any size, "
            f"got {list(mask.shape)}"
        )
    scale = builder.scalar(DropoutAttrs.scale)
    if attrs.is_test:
        return builder.map(operator.mul, out_grad, scale)
    if mask is None:
        raise OpError("mask: this input is required unless is_test is true; got only out_grad")
    return builder.map(drop_grad, out_grad, mask, scale)
