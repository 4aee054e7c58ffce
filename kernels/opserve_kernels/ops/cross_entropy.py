from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import INDICES, working_dtype
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.expr import Expr, fma, select
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import NOT_BOOLEAN, Attrs, Fraction
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape, last_size
from opserve_kernels.ops.softmax import Normaliser, magnification, weight


class CrossEntropyAttrs(Attrs):
    ignore_index: Annotated[int, Field(ge=-(2**63), lt=2**63), NOT_BOOLEAN] = Field(
        -100, description="Rows with this label are left out."
    )
    label_smoothing: Fraction = Field(0.0, description="The weight ε of the uniform prior.")
    reduction: Literal["mean", "sum", "none"] = Field("mean", description="Over the rows.")


def half_gap(logit: Expr, peak: Expr) -> Expr:
    """(peak - logit)/2, in float64. Halved, the gap between two logits cannot overflow."""
    return fma(logit.to("float64"), -0.5, peak.to("float64") * 0.5)


def weighted(target: Expr, half: Expr) -> Expr:
    """target·2·half, where 0·∞ is 0."""
    return select(target.equals(0), 0, target.to("float64") * 2 * half)


def share_of_peak(excess: Expr) -> Expr:
    """The softmax of a row's largest logit."""
    return 1 / (excess + 1)


def _weighted_half(logit: Expr, peak: Expr, label: Expr, place: Expr, on: Expr, off: Expr) -> Expr:
    target = select(label.to("int64").equals(place), on, off)
    return weighted(target * 0.5, half_gap(logit, peak))


def _is_counted(label: Expr, ignored: Expr) -> Expr:
    return ~label.to("int64").equals(ignored)


def _row_loss(half: Expr, log_total: Expr, counted: Expr, count: Expr) -> Expr:
    """A row's loss, divided early: its share of the mean may be finite where the loss overflows."""
    return select(counted.equals(0), 0, fma(log_total, 0.5, half) / count.to("float64") * 2)


def _row_gradient(counted: Expr, upstream: Expr, count: Expr) -> Expr:
    return select(counted.equals(0), 0, upstream.to("float64") / count.to("float64"))


def _gradient(
    logit: Expr, peak: Expr, share: Expr, rest: Expr, label: Expr, place: Expr, *more: Expr
) -> Expr:
    """upstream·(softmax - target). At a winning label both are near 1, so their distances from 1
    are subtracted instead."""
    upstream, on, off, on_from_one = more
    softmax = weight(logit, peak) * share
    at_label = select(logit.equals(peak), on_from_one - rest, softmax - on)
    difference = select(label.to("int64").equals(place), at_label, softmax - off)
    return select(upstream.equals(0), 0, upstream * difference)


def _bound(case: Case) -> Bound:
    """Ordinary kernels take the log of a sum that is near 1, which is good to some ε a row."""
    classes, rows = case.inputs["input"].shape[-1], case.inputs["label"].size
    bound = bounds.with_row_sum(case, classes + rows, case.truth, roundings=8)
    summed = rows if case.attrs["reduction"] == "sum" else 1
    slack = bound.slack + (4 + bounds.drift(classes)) * summed * case.epsilon
    floor = bounds.FLOOR[case.working] * summed
    return Bound(
        bound.promised + floor, slack, case.truth, is_elementwise=False, intermediates=summed
    )


def _gradient_bound(case: Case) -> Bound:
    """Each element is upstream·(softmax - target)."""
    logits, counted = case.inputs["input"], case.inputs["label"] != case.attrs["ignore_index"]
    count = max(1, counted.sum()) if case.attrs["reduction"] == "mean" else 1
    upstream = (case.size_of("loss_grad") * counted / count)[..., np.newaxis]
    sizes = np.abs(case.truth) + case.attrs["label_smoothing"] * upstream
    promised = 12 * case.epsilon * sizes + bounds.FLOOR[case.working] * upstream
    shares = case.run("softmax", {"x": logits}, {})["out"]
    terms = np.abs(case.truth) + 2 * shares * upstream  # at least the softmax and the target
    magnified = magnification(shares) * shares * upstream
    slack = ((8 + bounds.drift(logits.shape[-1])) * terms + 2 * magnified) * case.epsilon
    return Bound(promised, slack, sizes, is_elementwise=False, intermediates=terms + magnified)


@op(
    "loss",
    dtypes={"label": INDICES},
    example={"input": [[1, 2, 3], [0, 0, 5]], "label": [2, 0]},
    bound=_bound,
    gradient_bound=_gradient_bound,
)
def cross_entropy(
    builder: Builder[CrossEntropyAttrs], attrs: CrossEntropyAttrs, input: Tensor, label: Tensor
) -> Tensor:
    """The cross entropy of logits against class indices.

    A row's loss is -Σtarget·log softmax(input) over the last axis, where the target is ε/K, plus
    1 - ε at the label. `label` has input's shape less that axis. Rows labelled `ignore_index` are
    left out of the loss, the smoothing and the mean's count. With none left, the loss is 0.
    """
    classes, axis = last_size("input", input), input.rank - 1
    expect_shape("label", label, input.shape[:-1])
    working, column = working_dtype(input.dtype), builder.reshape(label, (*label.shape, 1))

    def targets(dtype: str) -> tuple[Parameter, Parameter, Parameter]:
        """The smoothed target at the label, the target elsewhere, and 1 minus the first."""
        spread = 1 / max(1, classes)
        return (
            builder.scalar(lambda a: 1 - a.label_smoothing * (1 - spread), dtype),
            builder.scalar(lambda a: a.label_smoothing * spread, dtype),
            builder.scalar(lambda a: a.label_smoothing * (1 - spread), dtype),
        )

    counted = builder.map(
        _is_counted, column, builder.number(attrs.ignore_index, "int64"), dtype="bool"
    )
    count: Tensor | Parameter = builder.number(1, "int64")
    if attrs.reduction == "mean":
        count = builder.reduce("sum", counted, range(counted.rank))
    places, normaliser = builder.positions(classes), Normaliser.of(builder, input, axis)
    on, off, _ = targets("float64")
    halves = builder.map(
        _weighted_half, input, normaliser.peak, column, places, on, off, dtype="float64"
    )
    half = builder.reduce("sum", halves, [axis])
    losses = builder.map(_row_loss, half, normaliser.log(builder, "float64"), counted, count)
    if attrs.reduction != "none":
        losses = builder.reduce("sum", losses, range(losses.rank))

    def gradients(loss_grad: Tensor) -> list[Tensor]:
        aligned = builder.reshape(loss_grad, losses.shape)
        upstream = builder.map(_row_gradient, counted, aligned, count, dtype=working)
        share = builder.map(share_of_peak, normaliser.excess, dtype=working)
        rest = builder.map(lambda excess: excess / (excess + 1), normaliser.excess, dtype=working)
        row = (normaliser.peak, share, rest, column, places, upstream)
        return [builder.map(_gradient, input, *row, *targets(working))]

    shape = label.shape if attrs.reduction == "none" else ()
    loss = builder.reshape(builder.convert(losses, input.dtype), shape)
    builder.check_indices("label", label, range(classes), loss, ignored=attrs.ignore_index)
    return builder.with_gradients(loss, [input], gradients)
