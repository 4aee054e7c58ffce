"""The elementary functions over every float32 and float64, with their derivatives.

Each is within 4 epsilons of the true value: relatively, but absolutely for sin and cos. None relies
on an fma being exact, since the numpy back end's float64 one is not.
"""

import math

from opserve_kernels.ir.formula.coefficients import LOG
from opserve_kernels.ir.formula.derivative import chained, unless_unused, with_derivatives
from opserve_kernels.ir.formula.expr import Expr, fma, polynomial, seldom, select
from opserve_kernels.ir.formula.special import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    LN2,
    LOG2_E,
    capped_size,
    nearest_whole,
    normal_tail,
)
from opserve_kernels.ir.formula.turns import LEAST_EXPONENT, turns

# How many terms of each Taylor series are summed. The first one left out is below an eighth of an
# epsilon of the result.
_EXP_TERMS = {"float32": 7, "float64": 13}
_SIN_TERMS = {"float32": 7, "float64": 11}
_ERF_TERMS = {"float32": 11, "float64": 18}
_LOG_TERMS = {"float32": 5, "float64": 8}
_EXP_RANGE = {"float32": 105.0, "float64": 750.0}  # past it, eˣ is 0 or infinite
_TANH_RANGE = {"float32": 10.0, "float64": 20.0}  # past it, tanh rounds to 1
# π in three parts. The first two have 22 bits, so their products with a half turn count are exact.
_PI = (3.141592025756836, 6.278328328335192e-07, 1.2446744343793227e-13)


def _two_to_the(n: Expr, dtype: str) -> Expr:
    return ((n + EXPONENT_BIAS[dtype]) << FRACTION_BITS[dtype]).reinterpret()


def _split_exp(x: Expr, correction: Expr | None = None) -> tuple[Expr, Expr]:
    """n and q, such that exp(x + correction) = 2ⁿ·(1 + q)."""
    whole, n = nearest_whole(x * LOG2_E)
    high, low = LN2[x.dtype]
    small = whole * -low if correction is None else fma(whole, -low, correction)
    rest = fma(whole, -high, x) + small
    series = [1 / math.factorial(k) for k in range(2, _EXP_TERMS[x.dtype] + 1)]
    return n, fma(rest * rest, polynomial(rest, series), rest)


def exp_of_sum(x: Expr, correction: Expr | None = None) -> Expr:
    """exp(x + correction), for a correction far below 1."""
    limit = _EXP_RANGE[x.dtype]
    n, q = _split_exp(select(x > limit, limit, select(x < -limit, -limit, x)), correction)
    half = n >> 1  # two factors, so that each is normal even if the result is not
    return (q + 1) * _two_to_the(half, x.dtype) * _two_to_the(n - half, x.dtype)


@with_derivatives(lambda g, out, x: [chained(g, out)])
def exp(x: Expr) -> Expr:
    return exp_of_sum(x)


def split_log(x: Expr) -> tuple[Expr, Expr]:
    """n and m, such that a positive, finite x is 2ⁿ·m with m in [1/√2, √2)."""
    fraction_bits = FRACTION_BITS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])
    bits = select(is_subnormal, x * 2.0**fraction_bits, x).reinterpret()
    n = (bits - x.constant(math.sqrt(0.5)).reinterpret()) >> fraction_bits
    mantissa = (bits - (n << fraction_bits)).reinterpret()
    return select(is_subnormal, n - fraction_bits, n).to("int32").to(x.dtype), mantissa


@with_derivatives(lambda g, out, x: [unless_unused(g, g / x)])
def log(x: Expr) -> Expr:
    n, mantissa = split_log(x)
    # log(1 + f) = 2s + s³·P(s²) with s = f/(2 + f), and 2s = f - s·f leaves the largest term exact.
    f = mantissa - 1
    s = f / (mantissa + 1)
    series = polynomial(s * s, LOG["float64"][1 : _LOG_TERMS[x.dtype]])
    high, low = LN2[x.dtype]
    finite = fma(n, high, f + fma(s, fma(s * s, series, -f), n * low))
    others = select(x.equals(0), x.constant(-math.inf), select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), finite, others)


@with_derivatives(lambda g, out, x: [unless_unused(g, g / (x + 1))])
def log1p(x: Expr) -> Expr:
    """log(1 + x) for a finite x ≥ 0. The second term puts back what the sum rounded off."""
    return log(x + 1) + (x - ((x + 1) - 1)) / (x + 1)


@with_derivatives(lambda g, out, x: [chained(g, out * -0.5 / x)])
def rsqrt(x: Expr) -> Expr:
    return 1 / x.sqrt()


def _sigmoid_slope(x: Expr) -> Expr:
    """sigmoid(x)·sigmoid(-x), which does not cancel where sigmoid rounds to 1."""
    decay = exp(-abs(x))
    return decay / fma(decay, decay + 2, 1)


@with_derivatives(lambda g, out, x: [chained(g, _sigmoid_slope(x))])
def sigmoid(x: Expr) -> Expr:
    decay = exp(-abs(x))
    return select(x < 0, decay, 1) / (decay + 1)


def _finite(x: Expr) -> Expr:
    """x, limited to where sigmoid has become 0 or 1, so that no product is ∞·0."""
    return with_sign_of(x, capped_size(x, _EXP_RANGE))


@with_derivatives(lambda g, out, x: [chained(g, fma(_finite(x), _sigmoid_slope(x), sigmoid(x)))])
def silu(x: Expr) -> Expr:
    return select(x < 0, _finite(x), x) * sigmoid(x)


def with_sign_of(x: Expr, size: Expr) -> Expr:
    return (size.reinterpret() | (x.reinterpret() & x.constant(-0.0).reinterpret())).reinterpret()


@with_derivatives(lambda g, out, x: [chained(g, _sigmoid_slope(x * 2) * 4)])
def tanh(x: Expr) -> Expr:
    n, q = _split_exp(capped_size(x, _TANH_RANGE) * 2)
    power = _two_to_the(n, x.dtype)
    less_one = fma(q, power, power - 1)  # exp(2|x|) - 1
    return with_sign_of(x, less_one / (less_one + 2))


def _gaussian(x: Expr) -> Expr:
    """exp(-x²). The square is taken in two parts, since exp would magnify its rounding."""
    a = capped_size(x, {"float32": 11.0, "float64": 28.0})
    high = (a * 64).floor() * (1 / 64)
    return exp(-(high * high)) * exp((high - a) * (high + a))


@with_derivatives(lambda g, out, x: [chained(g, _gaussian(x) * (2 / math.sqrt(math.pi)))])
def erf(x: Expr) -> Expr:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))
        for k in range(_ERF_TERMS[x.dtype])
    ]
    _, ratio, decay = normal_tail(x * math.sqrt(2))
    far = with_sign_of(x, fma(ratio * -2, decay, 1))
    return select(abs(x) < 1, x * polynomial(x * x, series), far)


def _large_angle(x: Expr, half_turns: float) -> Expr:
    """The angle in [-π/2, π/2] that has the sine of x + half_turns·π."""
    turn = turns(x) + int(half_turns * 2**63)
    folded = select(turn + 2**62 < 0, turn.constant(-(2**63)) - turn, turn)
    return folded.to("float64") * (math.pi * 2.0**-63)


def _sine(x: Expr, half_turns: float) -> Expr:
    """sin(x + half_turns·π). The angle is reduced to [-π/2, π/2] in float64."""
    angle = x.to("float64")
    whole, count = nearest_whole(fma(angle, 1 / math.pi, half_turns))
    for part in _PI:
        angle = angle - (whole - half_turns) * part
    angle = select((count & 1).equals(0), angle, -angle)
    with x.tape.for_extremes():
        angle = seldom(abs(x) >= 2.0**LEAST_EXPONENT, _large_angle(x, half_turns), angle)
    rest = angle.to(x.dtype)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(_SIN_TERMS[x.dtype])]
    sine = rest * polynomial(rest * rest, series)
    limited = select(sine > 1, 1, select(sine < -1, -1, sine))  # rounding may overshoot a peak
    return select(abs(x) < math.inf, limited, math.nan)


@with_derivatives(lambda g, out, x: [chained(g, _sine(x, 0.5))])
def sin(x: Expr) -> Expr:
    return _sine(x, 0)


@with_derivatives(lambda g, out, x: [-chained(g, _sine(x, 0))])
def cos(x: Expr) -> Expr:
    return _sine(x, 0.5)


def _to_the_winner(upstream: Expr, out: Expr, x: Expr, y: Expr) -> list[Expr]:
    """The gradient of maximum or minimum. Tied values share it equally, and NaN wins."""
    x_wins, y_wins = (value.equals(out) | ~value.equals(value) for value in (x, y))
    share = select(x_wins & y_wins, upstream * 0.5, upstream)
    return [select(x_wins, share, 0), select(y_wins, share, 0)]


@with_derivatives(_to_the_winner)
def maximum(x: Expr, y: Expr) -> Expr:
    return select((y > x) | ~y.equals(y), y, x)


@with_derivatives(_to_the_winner)
def minimum(x: Expr, y: Expr) -> Expr:
    return select((y < x) | ~y.equals(y), y, x)
