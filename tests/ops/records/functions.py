"""The elementwise functions of one input."""

import numpy as np
from scipy import special

from tests.ops.accuracy import WIDE, Near, epsilon, floor, within
from tests.ops.record import Record


def _sigmoid(x):
    return special.expit(x)


def _bell(x):
    return _sigmoid(x) * _sigmoid(-x)


def _limited(x):
    """Past this, silu and its slope are at their limits. It keeps ∞·0 out of their formulas."""
    return np.clip(x, -5000, 5000)


# The function, its slope, and the epsilons that the function may be off by.
FUNCTIONS = {
    "abs": (np.abs, np.sign, 0),
    "floor": (np.floor, np.zeros_like, 0),
    "relu": (lambda x: np.maximum(x, 0), lambda x: np.where(x <= 0, 0, 1), 0),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x), 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: -0.5 / (x * np.sqrt(x)), 2),
    "exp": (np.exp, np.exp, 4),
    "log": (np.log, lambda x: 1 / x, 4),
    "erf": (
        lambda x: special.erf(x.astype(float)).astype(WIDE),
        lambda x: np.exp(-x * x) / np.sqrt(np.arctan(WIDE(1))),
        4,
    ),
    "sin": (np.sin, np.cos, 4),
    "cos": (np.cos, lambda x: -np.sin(x), 4),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2, 4),
    "sigmoid": (_sigmoid, _bell, 4),
    "silu": (
        lambda x: np.where(x < 0, _limited(x), x) * _sigmoid(x),
        lambda x: _sigmoid(x) + _limited(x) * _bell(x),
        4,
    ),
}


def allowed_error(dtype, name, true):
    epsilons = FUNCTIONS[name][2]
    if epsilons < 4:
        return within(dtype, true, abs(true), epsilons).error * bool(epsilons)
    size = np.ones_like(true) if name in ("sin", "cos") else abs(true)
    return np.maximum(epsilons * epsilon(dtype) * size, floor(dtype))


def allowed_slope_error(dtype, name, x, slope):
    """silu's slope is a sum of two terms, which cancel near x = -1.28."""
    if name in ("sin", "cos"):
        return np.full_like(slope, 5 * epsilon(dtype))
    size = np.maximum(abs(slope), _sigmoid(x)) if name == "silu" else abs(slope)
    return np.maximum(8 * epsilon(dtype) * size, floor(dtype)) * bool(FUNCTIONS[name][2])


def _records(name):
    function, slope, _ = FUNCTIONS[name]

    def forward(dtype, /, x):
        true = function(x)
        return Near(true, allowed_error(dtype, name, true))

    def backward(dtype, /, x, out_grad):
        true = slope(x)
        return Near(out_grad * true, abs(out_grad) * allowed_slope_error(dtype, name, x, true))

    record = Record(forward)
    return {name: record, f"{name}_grad": record.gradient(backward)}


FAMILY = {op: record for name in FUNCTIONS for op, record in _records(name).items()}
