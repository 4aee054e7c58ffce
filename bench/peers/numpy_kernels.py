"""NumPy with SciPy, writing into arrays made beforehand."""

import math

import numpy as np
from scipy.special import ndtr

from bench.cases import CLASSES, EPSILON, LOWER, UPPER, Array, Case, P, Run

_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def prepare(case: Case, inputs: dict[str, Array], threads: int) -> Run | None:
    if case.dtype == "bfloat16" or (case.dtype == "float16" and "mul" in case.op):
        return None
    first = list(inputs.values())[-1]
    x, g, y = (inputs.get(name, first) for name in ("x", "out_grad", "y"))
    if case.op == "mul":
        product = x @ y
        return lambda: [np.matmul(x, y, out=product)]
    if case.op == "mul_grad":
        x_grad, y_grad = np.empty_like(x), np.empty_like(y)
        return lambda: [np.dot(g, y.T, out=x_grad), np.dot(x.T, g, out=y_grad)]
    out, mask = np.empty_like(first), np.empty(first.shape, bool)
    uniform, random = np.empty(first.shape, np.float32), np.random.default_rng(1)

    def dropout() -> list[Array]:
        np.greater_equal(random.random(dtype=np.float32, out=uniform), P, out=mask)
        return [np.multiply(np.multiply(x, 1 / (1 - P), out=out), mask, out=out), mask]

    def rrelu() -> list[Array]:
        slope = random.random(dtype=np.float32, out=uniform)
        slope *= UPPER - LOWER
        slope += LOWER
        noise = np.maximum(slope, x >= 0, dtype=x.dtype)
        return [np.multiply(x, noise, out=out), noise]

    def tanh_grad() -> list[Array]:
        square = x * x
        tanh = np.tanh(x * (_LINEAR + _CUBIC * square))
        return [g * (1 + tanh + x * (1 - tanh * tanh) * (_LINEAR + 3 * _CUBIC * square)) / 2]

    def smooth(label: Array) -> Array:
        return np.multiply(label, 1 - EPSILON, out=out)

    runs: dict[str, Run] = {
        "gelu": lambda: [np.multiply(ndtr(x, out=out), x, out=out)],
        "gelu_tanh": lambda: [x * (1 + np.tanh(x * (_LINEAR + _CUBIC * x * x))) / 2],
        "gelu_grad": lambda: [g * (ndtr(x) + x * np.exp(x * x * -0.5) * (_LINEAR / 2))],
        "gelu_tanh_grad": tanh_grad,
        "dropout": dropout,
        "dropout_grad": lambda: [
            np.multiply(np.divide(g, 1 - P, out=out), inputs["mask"], out=out)
        ],
        "rrelu": rrelu,
        "rrelu_grad": lambda: [np.multiply(g, inputs["noise"], out=out)],
        "label_smooth": lambda: [np.add(smooth(first), EPSILON / CLASSES, out=out)],
        "label_smooth_grad": lambda: [smooth(g)],
    }
    return runs[case.op]


def as_arrays(outputs: list[Array]) -> list[Array]:
    return outputs
