from opserve_kernels.dtypes import working_dtype
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.derivative import chained
from opserve_kernels.ir.formula.expr import Expr, fma, select
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.cross_entropy import half_gap, share_of_peak, weighted
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_shape, last_size
from opserve_kernels.ops.softmax import Normaliser, softmax_bound, weight


def surprise(logit: Expr, label: Expr, peak: Expr, log_total: Expr) -> Expr:
    """-label·log softmax, in float64."""
    return weighted(label, fma(log_total, 0.5, half_gap(logit, peak)))


def probability(logit: Expr, peak: Expr, share: Expr) -> Expr:
    return weight(logit, peak) * share


def surprise_grad(softmax: Expr, label: Expr, mass: Expr, loss_grad: Expr) -> Expr:
    """A padding row has no label mass, and may have no softmax either."""
    slope = select(mass.equals(0), -label, fma(softmax, mass.to(softmax.dtype), -label))
    return chained(loss_grad, slope)


def _bound(case: Case) -> Bound:
    if case.output == "softmax":
        return softmax_bound(case)
    label = case.size_of("label")
    terms = case.again(label=label) + label.sum(-1, keepdims=True)
    return bounds.with_row_sum(case, label.shape[-1], terms)._replace(is_elementwise=False)


def _gradient_bound(case: Case) -> Bound:
    label, upstream = case.size_of("label"), case.inputs["loss_grad"]
    spread = case.inputs["softmax"] * label.sum(-1, keepdims=True)
    return bounds.with_row_sum(case, label.shape[-1], upstream * spread, upstream * label)


@op("softmax", "loss", example={"input": [[1, 2, 3]], "label": [[0, 0, 1]]}, bound=_bound)
def cross_entropy_with_softmax(
    builder: Builder[Attrs], attrs: Attrs, input: Tensor, label: Tensor
) -> tuple[Tensor, ...]:
    """The cross entropy of logits against soft labels.

    loss = -Σlabel·log softmax(input) over the last axis, which it keeps with size 1. Labels need
    not sum to 1, the loss is not clipped, and 0·log 0 is 0.
    """
    last_size("input", input)
    expect_shape("label", label, input.shape)
    normaliser = Normaliser.of(builder, input, input.rank - 1)
    log_total = normaliser.log(builder, "float64")
    share = builder.map(share_of_peak, normaliser.excess, dtype=working_dtype(input.dtype))
    softmax = builder.map(probability, input, normaliser.peak, share)
    terms = builder.map(surprise, input, label, normaliser.peak, log_total, dtype="float64")
    return softmax, builder.convert(builder.reduce("sum", terms, [input.rank - 1]), input.dtype)


@op(
    "input_grad",
    example={"label": [[0, 1]], "softmax": [[0.25, 0.75]], "loss_grad": [[1]]},
    bound=_gradient_bound,
)
def cross_entropy_with_softmax_grad(
    builder: Builder[Attrs], attrs: Attrs, label: Tensor, softmax: Tensor, loss_grad: Tensor
) -> Tensor:
    """The gradient of the cross entropy with respect to the logits.

    input_grad = loss_grad·(softmax·Σlabel - label). Where Σlabel is 0, softmax is not used.
    """
    last_size("label", label)
    expect_shape("softmax", softmax, label.shape)
    expect_shape("loss_grad", loss_grad, (*label.shape[:-1], 1))
    mass = builder.reduce("sum", label, [label.rank - 1])
    return builder.map(surprise_grad, softmax, label, mass, loss_grad)
