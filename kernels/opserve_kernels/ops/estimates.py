"""Arithmetic on true values that also tracks a bound on a kernel's rounding error."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opserve_kernels.dtypes import HALVES, NUMPY_DTYPES, working_dtype
from opserve_kernels.ops.bounds import FLOOR

_finfo: Any = ml_dtypes.finfo  # NumPy's, and bfloat16 too


class Estimate(NamedTuple):
    """A value and its error, in float64. A comparison's error is 1 if it might go either way."""

    value: Any
    error: Any = 0.0


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


# Monotonic functions, each with the start of its domain. The ends of a range of arguments give the
# ends of the range of results.
_MONOTONIC: Mapping[str, tuple[Callable[[Any], Any], float]] = {
    "exp": (np.exp, -math.inf),
    "log": (np.log, 0),
    "sqrt": (np.sqrt, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0),
    "erf": (_erf, -math.inf),
    "tanh": (np.tanh, -math.inf),
    "sigmoid": (_sigmoid, -math.inf),
}
_COMPARISONS: Mapping[str, Any] = {
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
}


def _or_zero(error: Any) -> Any:
    """Replace a NaN error by 0. It arises only for ∞ or NaN, which must be exact."""
    return np.where(np.isnan(error), 0, error)


def choose(test: Estimate, a: Estimate, b: Estimate) -> Estimate:
    is_a = test.value != 0
    chosen, error = np.where(is_a, a.value, b.value), np.where(is_a, a.error, b.error)
    if_other = np.abs(a.value - b.value) + np.where(is_a, b.error, a.error)
    return Estimate(chosen, np.where(test.error > 0, np.fmax(error, if_other), error))


class Arithmetic:
    """The functions of a formula's terms, for a kernel that rounds each result to `dtype`."""

    def __init__(self, dtype: str) -> None:
        self._dtype, working = dtype, working_dtype(dtype)
        self._epsilon = float(_finfo(dtype).eps)
        # A 16-bit function is computed in float32 and rounded once.
        self._function_roundings = 0.5 if dtype in HALVES else 4
        self._floor = max(FLOOR[working], float(_finfo(dtype).smallest_subnormal))

    def number(self, value: float) -> Estimate:
        return Estimate(np.float64(value), _or_zero(np.abs(self._nearest(value) - value)))

    def _nearest(self, value: Any) -> Any:
        return np.asarray(value).astype(NUMPY_DTYPES[self._dtype]).astype(np.float64)

    def _rounded(self, value: Any, error: Any, roundings: float = 0.5) -> Estimate:
        error = _or_zero(error)
        rounding = roundings * self._epsilon * (np.abs(value) + error) + self._floor * (value != 0)
        return Estimate(value, np.where(np.isfinite(value), error + rounding, 0))

    def _unless_exact(self, result: Estimate, may_be_exact: Any) -> Estimate:
        """No error where the result is exact, or floor(x + 0.5) would be uncertain at every half.

        float64 has no wider result to compare with, so it always gets the error.
        """
        is_exact = may_be_exact & (self._nearest(result.value) == result.value)
        return result._replace(error=np.where(is_exact & (self._dtype != "float64"), 0, result[1]))

    def add(self, a: Estimate, b: Estimate) -> Estimate:
        total, error = a.value + b.value, a.error + b.error
        loses_nothing = (total - a.value == b.value) & (total - b.value == a.value)
        return self._unless_exact(self._rounded(total, error), loses_nothing & (error == 0))

    def subtract(self, a: Estimate, b: Estimate) -> Estimate:
        return self.add(a, self.negate(b))

    def multiply(self, a: Estimate, b: Estimate, *more: Estimate) -> Estimate:
        error = np.abs(a.value) * b.error + np.abs(b.value) * a.error + a.error * b.error
        product = self._unless_exact(self._rounded(a.value * b.value, error), error == 0)
        return self.multiply(product, *more) if more else product

    def divide(self, a: Estimate, b: Estimate) -> Estimate:
        quotient, least_divisor = a.value / b.value, np.maximum(np.abs(b.value) - b.error, 0)
        return self._rounded(quotient, (a.error + np.abs(quotient) * b.error) / least_divisor, 1)

    def negate(self, a: Estimate) -> Estimate:
        return Estimate(-a.value, a.error)

    def power(self, a: Estimate, b: Estimate) -> Estimate:
        value, size = np.power(a.value, b.value), np.abs(a.value)
        error: Any = 0.0
        for base in (np.maximum(size - a.error, 0), size + a.error):
            for exponent in (b.value - b.error, b.value + b.error):
                error = np.fmax(error, np.abs(np.power(base, exponent) - np.abs(value)))
        may_change_sign = a.error > size
        error = error + 2 * np.abs(value) * may_change_sign
        return self._rounded(value, error, self._function_roundings)

    def apply(self, function: str, *arguments: Estimate) -> Estimate:
        a, b = arguments[0], arguments[-1]
        if function in _MONOTONIC:
            return self._monotonic(function, a)
        if function in _COMPARISONS:
            doubt = a.error + b.error
            is_close = (doubt > 0) & (np.abs(a.value - b.value) <= doubt)
            return Estimate(1.0 * _COMPARISONS[function](a.value, b.value), 1.0 * is_close)
        match function:
            case "add" | "subtract" | "multiply" | "divide" | "negate":
                result: Estimate = getattr(self, function)(*arguments)
                return result
            case "copy":
                return a
            case "fma":  # a port may well round the product
                return self.add(self.multiply(a, arguments[1]), b)
            case "pow":
                return self.power(a, b)
            case "abs":
                return Estimate(np.abs(a.value), a.error)
            case "sin" | "cos":  # their bound is absolute
                rounding = self._function_roundings * self._epsilon
                return Estimate(getattr(np, function)(a.value), np.minimum(a.error, 2) + rounding)
            case "floor":
                steps = np.floor(a.value + a.error) - np.floor(a.value - a.error)
                return Estimate(np.floor(a.value), _or_zero(steps))
            case "silu":
                return self.multiply(a, self.apply("sigmoid", a))
            case "maximum" | "minimum":
                pick = getattr(np, function)
                low, high = (pick(a.value + s * a.error, b.value + s * b.error) for s in (-1, 1))
                value = pick(a.value, b.value)
                return Estimate(value, _or_zero(np.maximum(high - value, value - low)))
            case "where":
                return choose(*arguments)
            case "and":
                return choose(a, b, Estimate(0.0))
            case "or":
                return choose(a, Estimate(1.0), b)
            case "not":
                return Estimate(1 - a.value, a.error)
            case "isfinite":
                return Estimate(1.0 * np.isfinite(a.value))
        raise KeyError(function)

    def _monotonic(self, name: str, a: Estimate) -> Estimate:
        function, start = _MONOTONIC[name]
        value = function(a.value)
        low, high = function(np.maximum(a.value - a.error, start)), function(a.value + a.error)
        error = np.fmax(np.abs(low - value), np.abs(high - value))
        return self._rounded(value, error, 1 if name == "sqrt" else self._function_roundings)
