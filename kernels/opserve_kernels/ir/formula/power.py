"""xʸ, as exp(y·log x), with C's special cases.

exp magnifies an error in its argument by up to 745, so y·log x needs about ten more bits than the
result. float32 finds them in float64, and float64 in pairs of numbers whose sum is the value.
"""

import math
from fractions import Fraction

from opserve_kernels.ir.formula.derivative import chained, with_derivatives
from opserve_kernels.ir.formula.elementary import exp, exp_of_sum, log, split_log, with_sign_of
from opserve_kernels.ir.formula.expr import Expr, polynomial, select
from opserve_kernels.ir.formula.special import EXPONENT_BIAS, LN2

Pair = tuple[Expr, Expr]

_TWO_THIRDS = (2 / 3, float(Fraction(2, 3) - Fraction(2 / 3)))


def two_sum(a: Expr, b: Expr) -> Pair:
    """a + b, and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Expr) -> Pair:
    high = (x.reinterpret() >> 27 << 27).reinterpret()
    return high, x - high


def _two_product(a: Expr, b: Expr) -> Pair:
    """a·b, and its rounding error (Dekker), with no need for an exact fma."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _times(a: Pair, b: Pair) -> Pair:
    product, error = _two_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])


def _plus(a: Pair, b: Pair) -> Pair:
    total, error = two_sum(a[0], b[0])
    return two_sum(total, error + (a[1] + b[1]))


def _long_log(x: Expr) -> Pair:
    """log x = n·log 2 + 2s + s³·(2/3 + 2s²/5 + ...), with s = (m - 1)/(m + 1), to 63 bits."""
    n, mantissa = split_log(x)
    divisor, divisor_error = two_sum(mantissa, x.constant(1))
    high = (mantissa - 1) / divisor
    product, error = _two_product(high, divisor)
    s = high, (mantissa - 1 - product - error - high * divisor_error) / divisor
    square = _times(s, s)
    later = square[0] * polynomial(square[0], [2 / (2 * k + 5) for k in range(11)])
    series = _plus((x.constant(_TWO_THIRDS[0]), x.constant(_TWO_THIRDS[1])), (later, x.constant(0)))
    of_mantissa = _plus((s[0] * 2, s[1] * 2), _times(_times(s, square), series))
    return _plus((n * LN2["float64"][0], n * LN2["float64"][1]), of_mantissa)


def _of_size(size: Expr, y: Expr) -> Expr:
    if size.dtype == "float32":
        return exp(log(size.to("float64")) * y.to("float64")).to("float32")
    high, low = _times(_long_log(size), (y, y.constant(0)))
    is_ordinary = (size > 0) & (size < math.inf)
    exponent = select(is_ordinary, high, y * select(size.equals(0), -math.inf, size))
    return exp_of_sum(exponent, select(abs(exponent) < 750, low, 0))


def _gradients(upstream: Expr, out: Expr, x: Expr, y: Expr) -> list[Expr]:
    """The gradients of xʸ. y·xʸ/x is used where possible, since rounding y - 1 loses digits."""
    is_out_of_range = (abs(out) < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])) | abs(out).equals(math.inf)
    from_out = select(abs(x) < 1, y * out / x, y * (out / x))  # so that no step overflows early
    by_x = select(y.equals(0), 0, select(is_out_of_range, y * power(x, y - 1), from_out))
    by_y = select(x.equals(0) & (y >= 0), 0, out * log(x))
    return [chained(upstream, by_x), chained(upstream, by_y)]


@with_derivatives(_gradients)
def power(x: Expr, y: Expr) -> Expr:
    size = select(y.equals(0) | abs(x).equals(1), 1, _of_size(abs(x), y))
    is_whole, is_even = y.floor().equals(y), (y * 0.5).floor().equals(y * 0.5)
    signed = select(is_whole & ~is_even, with_sign_of(x, size), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
