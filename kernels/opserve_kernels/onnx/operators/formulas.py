"""The arithmetic that ONNX has and our own ops lack: quotients, remainders and integer powers."""

import math

from opserve_kernels.dtypes import FLOATS
from opserve_kernels.ir.formula.derivative import chained, with_derivatives
from opserve_kernels.ir.formula.elementary import with_sign_of
from opserve_kernels.ir.formula.expr import Expr, seldom, select
from opserve_kernels.ir.formula.power import power
from opserve_kernels.ir.formula.special import EXPONENT_BIAS, FRACTION_BITS, nearest_whole

WIDE = "float64"
_SHIFTED_BITS = 5  # the leading bits of an exponent, whose power of 2 a shift can make


def negative(x: Expr) -> Expr:
    return -x if x.dtype in FLOATS else 0 - x


def absolute(x: Expr) -> Expr:
    return abs(x) if x.dtype in FLOATS else select(x < 0, 0 - x, x)


def _rough_quotient(x: Expr, y: Expr) -> Expr:
    return (x.to(WIDE) / y.to(WIDE)).to(x.dtype)


def quotient(x: Expr, y: Expr) -> Expr:
    """Integers are divided toward zero, and give 0 for a divisor of 0."""
    if x.dtype in FLOATS:
        return x / y
    whole = _rough_quotient(x, y)
    if x.dtype == "int64":  # float64 holds only 53 of its bits, so what is left is divided again
        whole = whole + _rough_quotient(x - whole * y, y)
        rest, away = x - whole * y, select((x ^ y) < 0, x.constant(-1), 1)
        is_over = ~rest.equals(0) & ((rest ^ x) < 0)
        is_under = select(rest > 0, 0 - rest, rest) <= select(y > 0, 0 - y, y)
        whole = select(is_over, whole - away, select(is_under, whole + away, whole))
    return select(y.equals(0), 0, whole)


def _digits_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    """m below 2⁵³ and e, such that |x| = m·2ᵉ times the least subnormal."""
    bits, digits = abs(x).reinterpret().to("int64"), FRACTION_BITS[x.dtype]
    exponent = select(bits >> digits > 0, (bits >> digits) - 1, 0)
    return bits - (exponent << digits), exponent


def _product_modulo(a: Expr, b: Expr, modulus: Expr) -> Expr:
    """a·b less a multiple of the modulus, which leaves at most half of that, or a little more.

    The rough quotient is off by only a few, so what it leaves is right though both products wrap.
    """
    inverse = 1 / modulus.to(WIDE)
    rest = a * b - (a.to(WIDE) * b.to(WIDE) * inverse).apply("convert", dtype="int64") * modulus
    return rest - nearest_whole(rest.to(WIDE) * inverse)[1] * modulus


def _long_remainder(x: Expr, y: Expr) -> Expr:
    """For |x| ≥ |y|. In units of y's last bit x is m·2ᵍ, and squaring finds 2ᵍ modulo y."""
    (digits, exponent), (modulus, least) = _digits_and_exponent(x), _digits_and_exponent(y)
    modulus = select(modulus.equals(0), 1, modulus)
    gap = select(exponent > least, exponent - least, 0)
    squarings = (2 * EXPONENT_BIAS[x.dtype]).bit_length() - _SHIFTED_BITS
    one = gap.constant(1)
    factor = _product_modulo(one.apply("shift_left", gap >> squarings), one, modulus)
    for bit in reversed(range(squarings)):
        factor = _product_modulo(factor, factor.apply("shift_left", gap >> bit & 1), modulus)
    rest = _product_modulo(digits, factor, modulus)
    rest = select(rest < 0, rest + modulus, rest).to(x.dtype)
    # The unit is applied in two factors, since it may be subnormal.
    scale = ((least + 1) << FRACTION_BITS[x.dtype]).to(x.reinterpret().dtype).reinterpret()
    return rest * 2.0 ** -FRACTION_BITS[x.dtype] * scale


@with_derivatives(lambda g, out, x, y: [g, chained(g, (out - x) / y)])
def _float_remainder(x: Expr, y: Expr) -> Expr:
    """Exact. A quotient of under 26 bits has an exact product with each half of the divisor."""
    dividend, divisor = abs(x).to(WIDE), abs(y).to(WIDE)
    whole, high = (dividend / divisor).floor(), (divisor.reinterpret() >> 27 << 27).reinterpret()
    rest = (dividend - whole * high) - whole * (divisor - high)
    short = select(rest < 0, rest + divisor, rest).to(x.dtype)
    size = seldom(whole >= 2.0**26, _long_remainder(x, y), short)
    size = select((abs(x) < math.inf) & (abs(y) > 0), size, math.nan)
    return with_sign_of(x, select(abs(x) < abs(y), abs(x), size))


def truncated_remainder(x: Expr, y: Expr) -> Expr:
    """It has the sign of x."""
    if x.dtype in FLOATS:
        return _float_remainder(x, y)
    return select(y.equals(0) | y.equals(-1), 0, x - quotient(x, y) * y)


def floored_remainder(x: Expr, y: Expr) -> Expr:
    """It has the sign of y."""
    rest = truncated_remainder(x, y)
    moved = select(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)
    if x.dtype not in FLOATS:
        return moved
    size = select(moved < 0, -moved, select(moved.equals(0), moved + 0, moved))
    return select(y < 0, -size, size)


def _whole_power(x: Expr, y: Expr) -> Expr:
    """By squaring. Past the 63rd power only 0 and ±1 fit, and for them only the parity matters."""
    bits = select((y < 0) | (y > 63), (y & 1) + 62, y)
    result, square = x.constant(1), x
    for bit in range(6):
        result = select((bits & 1 << bit).equals(0), result, result * square)
        square = square * square
    return select((y < 0) & ~(x.equals(1) | x.equals(-1)), 0, result)


def any_power(x: Expr, y: Expr) -> Expr:
    """The base and the exponent may have different dtypes."""
    if x.dtype not in FLOATS and y.dtype not in FLOATS:
        return _whole_power(x, y)
    if x.dtype == y.dtype:
        return power(x, y)
    result = power(x.to(WIDE), y.to(WIDE))
    if x.dtype in FLOATS:
        return result
    nearest = (result + 0.5).floor()  # a power that is a last bit short must not be cut down by 1
    return select(abs(result - nearest) <= abs(result) * 2.0**-50, nearest, result)
