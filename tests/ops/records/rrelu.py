import numpy as np

from tests.ops import philox
from tests.ops.accuracy import WIDE, Near, rounded, terms
from tests.ops.record import Record, Refusal, with_attrs


def rrelu(dtype, /, x, *, seed, lower=1 / 8, upper=1 / 3, is_test=False, offset=0):
    u = 0.5 if is_test else np.reshape(philox.uniforms(x.size, seed, offset, philox.RRELU), x.shape)
    slope = terms(dtype, WIDE(lower), (WIDE(upper) - WIDE(lower)) * u)
    noise = Near(np.where(x < 0, slope.value, 1), np.where(x < 0, slope.error, 0))
    # out is x times whichever noise was returned, which test_random.py checks to the bit.
    low, high = (rounded(noise.value + sign * noise.error, dtype) for sign in (-1, 1))
    out = terms(dtype, x * rounded(noise.value, dtype))
    return Near(out.value, out.error + abs(x) * (high - low)), noise


def rrelu_grad(dtype, /, x, noise, out_grad, **_):
    return terms(dtype, np.where(x > 0, out_grad, noise * out_grad))


SAMPLES = [
    with_attrs(is_test=True),
    with_attrs(lower=0, upper=1, offset=2),
    with_attrs(lower=0.3, upper=0.3),
]
REFUSALS = [
    Refusal("lower", {}, {"lower": 0.4, "upper": 0.1}),
    Refusal("lower", {}, {"lower": -0.1}),
    Refusal("upper", {}, {"upper": 1.1}),
]
RRELU = Record(rrelu, ["out", "noise"], {"seed": 6}, SAMPLES, REFUSALS)
RRELU_GRAD = Record(
    rrelu_grad,
    ["x_grad"],
    samples=SAMPLES,
    refusals=[*REFUSALS, *(Refusal(name, {name: (3, 1)}) for name in ("noise", "out_grad"))],
)
