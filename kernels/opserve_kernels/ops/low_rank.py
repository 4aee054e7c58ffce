import functools
import operator

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import working_dtype
from opserve_kernels.errors import OpError
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.low_rank import LowRank, terms_of
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, Real
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_axes, expect_shape


class AddLowRankAttrs(Attrs):
    scale: Real = Field(1.0, description="The factor of a·b.")


def _bound(case: Case) -> Bound:
    ones = {name: np.ones(array.shape) for name, array in case.inputs.items()}
    count = case._replace(attrs={}).again(**ones)
    sizes = case._replace(attrs={"scale": abs(case.attrs["scale"])}).on_sizes()
    return bounds.accumulated(case, count + 2, sizes)


def _gradients(builder: AnyBuilder, a: Tensor, b: Tensor, upstream: Tensor) -> list[Tensor]:
    """A product gives its right operand the gradient xᵀ·g. Then a gets xᵀ·(g·bᵀ) and b gets
    (x·a)ᵀ·g, and neither needs that gradient itself."""
    turn, times, found = builder.transpose_matrices, builder.matmul, []
    for factors, is_turned in terms_of(upstream, builder.makers):
        *others, g = map(turn, reversed(factors)) if is_turned else factors
        g = builder.convert(g, a.dtype)
        if others:
            x = builder.convert(turn(others[0]), a.dtype)
            found.append((times(turn(x), times(g, turn(b))), times(turn(times(x, a)), g)))
        else:
            found.append((times(g, turn(b)), times(turn(a), g)))
    totals = (functools.reduce(builder.add_gradients, terms) for terms in zip(*found, strict=True))
    return [upstream, *totals]


@op(
    "out",
    example={"weight": [[1, 0], [0, 1]], "a": [[1], [2]], "b": [[3, 4]], "scale": 0.5},
    bound=_bound,
    gradient_bound=_bound,
    mixes_dtypes=True,
)
def add_low_rank(
    builder: Builder[AddLowRankAttrs], attrs: AddLowRankAttrs, weight: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    """A matrix with a change of low rank, as in LoRA.

    out = weight + scale·a·b, in weight's dtype. weight is [rows, columns], a is [rows, rank] and b
    is [rank, columns]. Those two have weight's dtype, or float32 if that has 16 bits. In a graph, a
    product with out or its transpose on the right is computed as x·weight + (x·scale·a)·b. That
    forms neither out nor its gradient, so it does not round them either.
    """
    expect_axes("weight", weight, "rows", "columns")
    expect_axes("a", a, "rows", "rank")
    expect_shape("a", a, (weight.shape[0], a.shape[1]))
    expect_shape("b", b, (a.shape[1], weight.shape[1]))
    working = working_dtype(weight.dtype)
    for name, factor in {"a": a, "b": b}.items():
        if factor.dtype not in (allowed := dict.fromkeys([weight.dtype, working])):
            raise OpError(f"{name}: expected the dtype {' or '.join(allowed)}, got {factor.dtype}")
    a, b = builder.convert(a, working), builder.convert(b, working)
    a = builder.map(operator.mul, a, builder.scalar(lambda given: given.scale))
    out = builder.map(operator.add, weight, builder.matmul(a, b))
    builder.low_rank[out.storage] = LowRank(out, weight, a, b)
    return builder.with_gradients(out, [weight, a, b], lambda g: _gradients(builder, a, b, g))
