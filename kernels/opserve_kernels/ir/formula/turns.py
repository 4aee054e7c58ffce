"""Reduce an angle of any size to a fraction of a turn, as Payne and Hanek do.

An angle is a whole number m times 2ᵉ, and only the fraction of m·2ᵉ/2π matters. The bits of 2ᵉ/2π
before the point add whole turns, so m is multiplied by those after it, in integers that wrap round.
"""

import itertools

from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.formula.special import EXPONENT_BIAS, FRACTION_BITS, nearest_whole

LEAST_EXPONENT = 30  # of the angles that it takes

_BITS = 1152
_TURNS_PER_RADIAN = int(  # 2¹¹⁵²/2π, rounded down
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e"
    "909374b801924bba827464873f877ac72c4a69cfba208d7d4baed1213a671c09ad17df90"
    "4e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462d6829b47db4d9fb3"
    "c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742",
    16,
)


def _word(end: int) -> int:
    """The 64 bits of 1/2π that end with the one worth 2^-end, as an int64."""
    return ((_TURNS_PER_RADIAN >> _BITS - end) + 2**63) % 2**64 - 2**63


def _window(place: Expr, first: int, places: int, count: int) -> list[Expr]:
    """`count` words of the fraction of 2^(first + place)/2π, for a place below `places`.

    Each bit of the place chooses between two shifts of the table, so no memory is read.
    """
    stages = range((places // 64).bit_length())
    words = [place.constant(_word(first + 64 * (n + 1))) for n in range(2 ** len(stages) + count)]
    for stage in reversed(stages):
        stays = (place & 64 << stage).equals(0)
        words = [select(stays, *pair) for pair in zip(words, words[1 << stage :], strict=False)]
    shift = place & 63
    return [
        high.apply("shift_left", shift) | (low >> 1 & 2**63 - 1).apply("shift_right", 63 - shift)
        for high, low in itertools.pairwise(words)
    ]


def _from_fraction_bits(bits: Expr) -> Expr:
    """The float64 in [1, 2) that has these last 52 bits."""
    return (bits & 2**52 - 1 | EXPONENT_BIAS["float64"] << 52).reinterpret()


def turns(x: Expr) -> Expr:
    """x/2π less its whole turns, as an int64 in units of 2⁻⁶⁴, for |x| from 2³⁰ up. It is within
    2⁻⁴⁰ for a float32, and 2⁻⁶¹ for a float64."""
    digits, bias = FRACTION_BITS[x.dtype], EXPONENT_BIAS[x.dtype]
    bits = abs(x).reinterpret().to("int64")
    place = (bits >> digits) - (bias + LEAST_EXPONENT)
    count = 2 if x.dtype == "float64" else 1
    high, *low = _window(place, LEAST_EXPONENT - digits, bias - LEAST_EXPONENT, count)
    total = (bits & 2**digits - 1 | 2**digits) * high
    for word in low:  # only the carry from its product is needed, so floats are exact enough
        quarter = _from_fraction_bits(bits) * 2.0**50 * (_from_fraction_bits(word >> 12) - 1)
        total = total + (nearest_whole(quarter)[1] << 2)
    return select(x < 0, 0 - total, total)
