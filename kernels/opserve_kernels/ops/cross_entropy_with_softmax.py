from opserve_kernels.attrs import Attrs
from opserve_kernels.formula.expr import Expr, fma, select
from opserve_kernels.formula.special import log
from opserve_kernels.ops.softmax import normalise
from opserve_kernels.record import op
from opserve_kernels.shapes import expect_shape, last_size
from opserve_kernels.steps import Builder, Tensor


def surprise(logit: Expr, label: Expr, peak: Expr, log_total: Expr) -> Expr:
    """-label·log softmax, in float64. Halved, the gap between two logits cannot overflow."""
    half_gap = fma(logit.to("float64"), -0.5, peak.to("float64") * 0.5)
    return select(label.equals(0), 0, label.to("float64") * 2 * fma(log_total, 0.5, half_gap))


def surprise_grad(softmax: Expr, label: Expr, mass: Expr, loss_grad: Expr) -> Expr:
    return loss_grad * fma(softmax, mass.to(softmax.dtype), -label)


@op("softmax", "loss", example={"input": [[1, 2, 3]], "label": [[0, 0, 1]]})
def cross_entropy_with_softmax(
    builder: Builder[Attrs], attrs: Attrs, input: Tensor, label: Tensor
) -> tuple[Tensor, ...]:
    """The cross entropy of logits against soft labels.

    loss = -Σlabel·log softmax(input) over the last axis, which it keeps with size 1. Labels need
    not sum to 1, the loss is not clipped, and 0·log 0 is 0.
    """
    last_size("input", input)
    expect_shape("label", label, input.shape)
    axes = (input.rank - 1,)
    softmax, peak, total = normalise(builder, input, axes)
    terms = builder.map(surprise, input, label, peak, builder.map(log, total), dtype="float64")
    return softmax, builder.convert(builder.reduce("sum", terms, axes), input.dtype)


@op("input_grad", example={"label": [[0, 1]], "softmax": [[0.25, 0.75]], "loss_grad": [[1]]})
def cross_entropy_with_softmax_grad(
    builder: Builder[Attrs], attrs: Attrs, label: Tensor, softmax: Tensor, loss_grad: Tensor
) -> Tensor:
    """The gradient of the cross entropy with respect to the logits.

    input_grad = loss_grad·(softmax·Σlabel - label).
    """
    last_size("label", label)
    expect_shape("softmax", softmax, label.shape)
    expect_shape("loss_grad", loss_grad, (*label.shape[:-1], 1))
    mass = builder.reduce("sum", label, [label.rank - 1])
    return builder.map(surprise_grad, softmax, label, mass, loss_grad)
