import numpy as np
from scipy import special

from tests.ops.accuracy import WIDE, Near, chained, computed_in
from tests.ops.record import Record, Refusal, with_attrs

# Relative from -3 up, relative below -3, the absolute floor, and the derivative's extra in [-2, 0].
BOUNDS = {"float32": (2e-6, 5e-5, 1e-35, 3e-7), "float64": (1e-14, 1e-12, 1e-300, 1e-15)}


def allowed_error(dtype, x, true, *, derivative):
    central, tail, floor, extra = BOUNDS[computed_in(dtype).dtype.name]
    error = np.maximum(np.where(x >= -3, central, tail) * abs(true), floor)
    return error + extra * (derivative & (x >= -2) & (x <= 0))


def _distribution(x, approximate):
    """F and x·F', for gelu = x·F(x). Both are constant in float64 beyond ±40."""
    x = np.clip(x, -60, 60)
    if not approximate:
        density = np.exp(-x * x / 2) / np.sqrt(2 * WIDE(np.pi))
        return special.ndtr(x.astype(float)).astype(WIDE), x * density
    root, cubic = np.sqrt(2 / WIDE(np.pi)), WIDE("0.044715")
    u = root * (x + cubic * x**3)
    return special.expit(2 * u), x * root * (1 + 3 * cubic * x * x) / (2 * np.cosh(u) ** 2)


def gelu(dtype, /, x, *, approximate=False):
    true = np.where(x < -60, 0, x * _distribution(x, approximate)[0])
    return Near(true, allowed_error(dtype, x, true, derivative=False))


def gelu_grad(dtype, /, x, out_grad, *, approximate=False):
    slope = np.where(x < -59, 0, sum(_distribution(x, approximate)))
    error = allowed_error(dtype, x, slope, derivative=True)
    return Near(chained(out_grad, slope), abs(out_grad) * error)


SAMPLES = [with_attrs(approximate=True)]
GELU = Record(gelu, samples=SAMPLES, refusals=[Refusal("approximate", {}, {"approximate": "tanh"})])
GELU_GRAD = Record(
    gelu_grad, ["x_grad"], samples=SAMPLES, refusals=[Refusal("out_grad", {"out_grad": (5,)})]
)
