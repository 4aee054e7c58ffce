import functools
import math
from typing import Annotated

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import INDICES
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.elementary import tanh
from opserve_kernels.ir.formula.expr import Expr, fma
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import AT_RUN_TIME, NOT_BOOLEAN, Attrs, NonNegative, Real
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape

# The step is about ten roundings deep, which in float32 would exceed the elementwise bound.
WIDE = "float64"

Decay = Annotated[float, Field(ge=0, lt=1), NOT_BOOLEAN, AT_RUN_TIME]


class AdamwAttrs(Attrs):
    learning_rate: Real = Field(description="The step size.")
    step: Annotated[int, Field(ge=1, lt=2**63), NOT_BOOLEAN, AT_RUN_TIME] = Field(
        description="The number t of this step, from 1."
    )
    beta1: Decay = Field(0.9, description="The decay β₁ of the first moment.")
    beta2: Decay = Field(0.999, description="The decay β₂ of the second moment.")
    epsilon: NonNegative = Field(1e-8, description="Keeps the divisor from 0.")
    weight_decay: NonNegative = Field(0.01, description="The decoupled decay of the parameter.")

    def correction(self, beta: float) -> float:
        """1 - βᵗ, without the cancellation that costs it digits for β near 1."""
        return -math.expm1(self.step * math.log(beta)) if beta else 1


def first_moment(moment: Expr, grad: Expr, kept: Expr, added: Expr) -> Expr:
    return fma(moment.to(WIDE), kept, grad.to(WIDE) * added)


def second_moment(moment: Expr, grad: Expr, kept: Expr, added: Expr) -> Expr:
    return fma(grad.to(WIDE) * added, grad.to(WIDE), moment.to(WIDE) * kept)


def update(param: Expr, first: Expr, second: Expr, kept: Expr, rate: Expr, floor: Expr) -> Expr:
    """The AdamW update. Dividing first keeps a small step from underflowing midway."""
    return fma(first / (second.sqrt() + floor), -rate, param.to(WIDE) * kept)


def _correction(steps_before: Expr, step: Expr, half_log: Expr) -> Expr:
    """1 - βᵗ = 2h/(1 + h), where h = tanh(-t·log(β)/2). In this form nothing cancels."""
    h = tanh((steps_before.to(WIDE) + step) * half_log)
    return h * 2 / (h + 1)


def _half_log(beta: float) -> float:
    return -math.log(beta) / 2 if beta else math.inf


def _kept(factor: Expr, decay: Expr) -> Expr:
    return fma(factor.to(WIDE), -decay, decay.constant(1))


def _rate(first: Expr, second: Expr, factor: Expr, learning_rate: Expr) -> Expr:
    return factor.to(WIDE) * learning_rate * second.sqrt() / first


def _floor(second: Expr, epsilon: Expr) -> Expr:
    return second.sqrt() * epsilon


def _constants(
    builder: Builder[AdamwAttrs], rate_factor: Tensor | None, steps_before: Tensor | None
) -> list[Tensor] | list[Parameter]:
    """The last three arguments of `update`. Its fraction is multiplied through by √(1 - β₂ᵗ),
    which moves both corrections into these."""
    scalar = functools.partial(builder.scalar, dtype=WIDE)
    if rate_factor is None and steps_before is None:
        return [
            scalar(lambda a: 1 - a.learning_rate * a.weight_decay),
            scalar(
                lambda a: a.learning_rate * a.correction(a.beta2) ** 0.5 / a.correction(a.beta1)
            ),
            scalar(lambda a: a.epsilon * a.correction(a.beta2) ** 0.5),
        ]
    factor = builder.fill(1, WIDE, ()) if rate_factor is None else rate_factor
    before = builder.fill(0, "int64", ()) if steps_before is None else steps_before
    expect_shape("rate_factor", factor, ())
    expect_shape("steps_before", before, ())
    compute, step = functools.partial(builder.map, dtype=WIDE), scalar(lambda a: a.step)
    first = compute(_correction, before, step, scalar(lambda a: _half_log(a.beta1)))
    second = compute(_correction, before, step, scalar(lambda a: _half_log(a.beta2)))
    return [
        compute(_kept, factor, scalar(lambda a: a.learning_rate * a.weight_decay)),
        compute(_rate, first, second, factor, scalar(lambda a: a.learning_rate)),
        compute(_floor, second, scalar(lambda a: a.epsilon)),
    ]


def _bound(case: Case) -> Bound:
    sizes = {name: case.size_of(name) for name in case.inputs}
    moved = case.again(**{**sizes, "param": np.zeros_like(case.truth)})
    kept = case.inputs["param"] if case.output == "param_out" else 0
    # Constants that a kernel works out have a few more errors of float64's size.
    is_scheduled = case.working == WIDE and case.inputs.keys() & {"rate_factor", "steps_before"}
    return bounds.largest_term(case, moved, kept, roundings=12 if is_scheduled else 2)


@op(
    "param_out",
    "moment1_out",
    "moment2_out",
    dtypes={
        **dict.fromkeys(("param", "grad", "moment1", "moment2", "rate_factor"), ("float32", WIDE)),
        "steps_before": INDICES,
    },
    example={
        "param": [1, 2],
        "grad": [0.5, -1],
        "moment1": [0, 0],
        "moment2": [0, 0],
        "learning_rate": 0.1,
        "step": 1,
    },
    bound=_bound,
)
def adamw(
    builder: Builder[AdamwAttrs],
    attrs: AdamwAttrs,
    param: Tensor,
    grad: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    rate_factor: Tensor | None = None,
    steps_before: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """One step of Adam with decoupled weight decay.

    m = β₁·moment1 + (1 - β₁)·grad and v = β₂·moment2 + (1 - β₂)·grad². param_out =
    (1 - learning_rate·weight_decay)·param - learning_rate·m/(1 - β₁ᵗ)/(√(v/(1 - β₂ᵗ)) + epsilon).
    It takes float32 and float64 only, since 16-bit moments underflow. The 0-d `rate_factor`
    multiplies `learning_rate`, and the 0-d `steps_before`, from 0 up, is added to `step`. With
    those, a training loop need change no attribute.
    """
    for name, tensor in {"grad": grad, "moment1": moment1, "moment2": moment2}.items():
        expect_shape(name, tensor, param.shape)
    constants = _constants(builder, rate_factor, steps_before)
    scalar = functools.partial(builder.scalar, dtype=WIDE)
    beta1 = scalar(lambda a: a.beta1), scalar(lambda a: 1 - a.beta1)
    beta2 = scalar(lambda a: a.beta2), scalar(lambda a: 1 - a.beta2)
    first = builder.map(first_moment, moment1, grad, *beta1, dtype=WIDE)
    second = builder.map(second_moment, moment2, grad, *beta2, dtype=WIDE)
    param_out = builder.map(update, param, first, second, *constants)
    return param_out, builder.convert(first, param.dtype), builder.convert(second, param.dtype)
