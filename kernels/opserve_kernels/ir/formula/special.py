"""exp and the normal tail on limited ranges, which makes them quick. They are
written in primitives, so that every back end gives the same bits."""

import math

from opserve_kernels.ir.formula.coefficients import EXP2, TAIL, TAIL_SLOPE
from opserve_kernels.ir.formula.expr import Expr, fma, polynomial, select

LOG2_E = 1 / math.log(2)
EXPONENT_BIAS = {"float32": 127, "float64": 1023}
FRACTION_BITS = {"float32": 23, "float64": 52}
# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
LN2 = {
    "float32": (0.693359375, -2.1219444005469057e-4),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}
NORMAL_CAP = {"float32": 13.269, "float64": 37.659}  # where exp(-a²/2) reaches 2^-bias


def nearest_whole(x: Expr) -> tuple[Expr, Expr]:
    """round(x) as a float and as an integer. In the sum, the last bit is worth 1."""
    shifter = x.constant(1.5 * 2 ** FRACTION_BITS[x.dtype])
    shifted = x + shifter
    return shifted - shifter, shifted.reinterpret() - shifter.reinterpret()


def _nearest_power(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    """n = round(a·b) and 2ⁿ, for -bias ≤ n ≤ 0. At n = -bias the power is exactly 0."""
    fraction_bits = FRACTION_BITS[a.dtype]
    # In a sum this large the last bit is worth 1, so the low bits hold n + bias.
    shifter = 1.5 * 2**fraction_bits + EXPONENT_BIAS[a.dtype]
    shifted = fma(a, b, shifter)
    return shifted - shifter, (shifted.reinterpret() << fraction_bits).reinterpret()


def exp2_of_product(a: Expr, b: Expr | float) -> Expr:
    """2^(a·b) for -bias ≤ a·b ≤ 0, within 2 units in the last place, and 0 at the lower end."""
    whole, power = _nearest_power(a, b)
    return polynomial(fma(a, b, -whole), EXP2[a.dtype]) * power


def exp_of_negative(x: Expr) -> Expr:
    """eˣ for x ≤ 0, within 3 units in the last place. Subnormal results become 0."""
    lowest = -EXPONENT_BIAS[x.dtype] * math.log(2)
    x = select(x < lowest, lowest, x)
    whole, power = _nearest_power(x, LOG2_E)
    high, low = LN2[x.dtype]
    rest = fma(whole, -low, fma(whole, -high, x))
    return polynomial(rest * LOG2_E, EXP2[x.dtype]) * power


def capped_size(x: Expr, caps: dict[str, float]) -> Expr:
    return select(abs(x) > caps[x.dtype], caps[x.dtype], abs(x))  # NaN passes through


def normal_tail(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a = |x|, and two factors of Φ(-a): a slowly varying ratio, and exp(-a²/2)."""
    a = capped_size(x, NORMAL_CAP)
    t = 1 / fma(a, TAIL_SLOPE[x.dtype], 1)
    return a, t * polynomial(t, TAIL[x.dtype]), exp2_of_product(a * a, -LOG2_E / 2)
