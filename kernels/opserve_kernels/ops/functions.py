import numpy as np

from opserve_kernels.ir.formula import values
from opserve_kernels.ir.formula.values import Value
from opserve_kernels.ops import bounds
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.elementwise import elementwise


def _of_a_wave(case: Case) -> Bound:
    """The bound for sin and cos. It is absolute: 4 epsilons, times any upstream gradient."""
    return bounds.largest_term(case, case.inputs.get("out_grad", 1), roundings=5)


def _of_a_cancelling_slope(case: Case) -> Bound:
    """silu's slope passes through 0 near x = -1.28, where its two terms are each about 0.2."""
    bound, near_zero = bounds.slope(case), np.abs(case.inputs["x"] + 1.5) < 1.5
    extra = 2 * case.epsilon * case.size_of("out_grad") * near_zero
    return bound._replace(promised=bound.promised + extra, may_be_nan=np.isinf(case.inputs["x"]))


def _of_a_slope_from_the_output(case: Case) -> Bound:
    """Ordinary kernels form 1 - out² or out·(1 - out) from an output that is already rounded."""
    return bounds.slope(case)._replace(intermediates=case.size_of("out_grad"))


@elementwise(bound=bounds.exact, gradient_bound=bounds.slope)
def abs_(x: Value) -> Value:
    """The absolute value.

    out = |x|. Its gradient at 0 is 0.
    """
    return abs(x)


@elementwise(bound=bounds.elementary, gradient_bound=bounds.slope)
def exp(x: Value) -> Value:
    """The exponential.

    out = eˣ.
    """
    return values.exp(x)


@elementwise(bound=bounds.elementary, gradient_bound=bounds.slope)
def log(x: Value) -> Value:
    """The natural logarithm.

    out = ln x. It is -∞ at 0, and NaN below.
    """
    return values.log(x)


@elementwise(bound=bounds.one_term, gradient_bound=bounds.slope)
def sqrt(x: Value) -> Value:
    """The square root.

    out = √x, correctly rounded. It is NaN below 0.
    """
    return values.sqrt(x)


@elementwise(bound=bounds.one_term, gradient_bound=bounds.slope)
def rsqrt(x: Value) -> Value:
    """The reciprocal of the square root.

    out = 1/√x.
    """
    return values.rsqrt(x)


@elementwise(bound=bounds.elementary, gradient_bound=bounds.slope)
def erf(x: Value) -> Value:
    """The error function.

    out = 2/√π times the integral of exp(-t²) from 0 to x.
    """
    return values.erf(x)


@elementwise(bound=_of_a_wave, gradient_bound=_of_a_wave)
def sin(x: Value) -> Value:
    """The sine.

    out = sin x, in radians.
    """
    return values.sin(x)


@elementwise(bound=_of_a_wave, gradient_bound=_of_a_wave)
def cos(x: Value) -> Value:
    """The cosine.

    out = cos x, in radians.
    """
    return values.cos(x)


@elementwise(bound=bounds.exact, gradient_bound=bounds.exact)
def floor(x: Value) -> Value:
    """Round down.

    out = the greatest whole number that is not above x. Its gradient is 0.
    """
    return values.floor(x)


@elementwise(bound=bounds.elementary, gradient_bound=_of_a_slope_from_the_output)
def tanh(x: Value) -> Value:
    """The hyperbolic tangent.

    out = (eˣ - e⁻ˣ)/(eˣ + e⁻ˣ).
    """
    return values.tanh(x)


@elementwise(bound=bounds.elementary, gradient_bound=_of_a_slope_from_the_output)
def sigmoid(x: Value) -> Value:
    """The logistic function.

    out = 1/(1 + e⁻ˣ).
    """
    return values.sigmoid(x)


@elementwise(
    bound=lambda case: bounds.elementary(case)._replace(may_be_nan=case.inputs["x"] == -np.inf),
    gradient_bound=_of_a_cancelling_slope,
)
def silu(x: Value) -> Value:
    """The sigmoid linear unit, or swish.

    out = x·sigmoid(x). silu(-∞) = 0.
    """
    return values.silu(x)


@elementwise(bound=bounds.exact, gradient_bound=bounds.exact)
def relu(x: Value) -> Value:
    """The rectified linear unit.

    out = max(x, 0). NaN is passed on. Its gradient at 0 is 0.
    """
    return values.relu(x)
