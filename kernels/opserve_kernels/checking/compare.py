"""Compare a port's outputs with the op's in float64, element by element."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opserve_kernels.checking.draws import RANDOMNESS
from opserve_kernels.dtypes import FLOATS, HostArray, working_dtype
from opserve_kernels.errors import OpError
from opserve_kernels.local import run, run_record
from opserve_kernels.ops.bounds import SUM_ROUNDINGS, SUM_SHARE, Arrays, Bound, Case
from opserve_kernels.ops.record import Op

_finfo: Any = ml_dtypes.finfo  # NumPy's, and bfloat16 too
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)


class Tolerance(NamedTuple):
    strict: bool = False
    relative: float = 0  # these two are on top of the op's own bounds
    absolute: float = 0


@dataclass
class Comparison:
    """The arrays are float64, in the output's shape."""

    dtype: str  # the op's own, for this output
    got: HostArray
    truth: HostArray
    error: HostArray  # infinite for a wrong NaN or infinity, and 0 for a right one
    allowed: HostArray
    inputs: dict[str, HostArray]  # those with a value for each element
    excused: int = 0  # NaNs that only the strict bounds refuse
    doubt: str | None = None  # why the draws, each valid, are unlikely as a whole

    @property
    def wrong(self) -> HostArray:
        wrong: HostArray = (self.error > self.allowed) | np.isinf(self.error)
        return wrong

    @property
    def passed(self) -> bool:
        return not (self.doubt or self.wrong.any())


class ShapeMismatchError(Exception):
    pass


def ulp(values: HostArray, dtype: str) -> HostArray:
    """The gap between `dtype`'s numbers at each value."""
    if dtype not in FLOATS:
        return np.ones(values.shape)
    info = _finfo(dtype)
    _, exponent = np.frexp(np.fmax(np.fmin(np.abs(values), float(info.max)), float(info.tiny)))
    return np.asarray(np.ldexp(float(info.eps), exponent - 1))


def _widened(array: HostArray) -> HostArray:
    return array.astype(np.float64) if array.dtype.name in FLOATS else array


def _flushed(array: HostArray) -> HostArray:
    if array.dtype.name not in FLOATS:
        return array
    tiny = np.finfo(working_dtype(array.dtype.name)).tiny
    return np.where(np.abs(array) < tiny, np.zeros((), array.dtype), array)


class _Judge:
    def __init__(
        self, op: Op, inputs: Arrays, attrs: Mapping[str, Any], port: Arrays, shares_seed: bool
    ) -> None:
        self.op = op
        self.own = self._run(op.name, inputs, attrs)
        for name, array in port.items():
            if array.shape != self.own[name].shape:
                shapes = f"{list(self.own[name].shape)}, got {list(array.shape)}"
                raise ShapeMismatchError(f"{name}: expected the shape {shapes}")
        self._given = port
        self.port = {name: port[name].astype(np.float64) for name in self.own if name in port}
        self.inputs = {name: _widened(array) for name, array in inputs.items()}
        self._flushed = {name: _widened(_flushed(array)) for name, array in inputs.items()}
        self.attrs = {**attrs, **({"dtype": "float64"} if attrs.get("dtype") in FLOATS else {})}
        self.random = RANDOMNESS.get(op.name)
        if not self.random and not shares_seed:
            raise OpError(
                "seed: expected the one that the port used, since no output shows its draws; "
                "got none"
            )
        self.has_own_draws = bool(self.random and not shares_seed and not attrs["is_test"])
        if self.random and self.has_own_draws and self.random.output not in port:
            raise OpError(
                f"expected the {self.random.output} that the port drew among its outputs, or the "
                "seed if it draws opserve's stream; got neither"
            )

    def _run(self, name: str, inputs: Arrays, attrs: Mapping[str, Any]) -> dict[str, HostArray]:
        """Run any op by name, including the op under test, which may be a plug-in."""
        is_judged = name == self.op.name
        return run_record(self.op, inputs, attrs) if is_judged else run(name, inputs, attrs)

    def truths(self, inputs: Arrays, attrs: Mapping[str, Any]) -> dict[str, HostArray]:
        truths = self._run(self.op.name, inputs, attrs)
        if random := self.random:
            # The draws are rounded before they are used, so `out` follows from the rounded ones.
            x, drawn = inputs["x"], self.port.get(random.output, self.own[random.output])
            truths["out"] = random.apply(x, drawn.astype(np.float64), attrs)
            if self.has_own_draws:
                truths[random.output] = random.nearest_valid(x, drawn, attrs)
        return {name: np.asarray(truth, np.float64) for name, truth in truths.items()}

    def truths_as_paddle_sees_it(self) -> dict[str, HostArray] | None:
        """The true outputs for Paddle's reading of the call.

        Paddle holds attributes as float32, which 1/(1 - p) magnifies, and reads subnormal inputs as
        0.
        """
        floats = {n: float(np.float32(v)) for n, v in self.attrs.items() if type(v) is float}
        try:
            return self.truths(self._flushed, {**self.attrs, **floats})
        except OpError:  # rounding took an attribute out of its range
            return None

    def compare(self, name: str, truth: HostArray, shift: Any, tolerance: Tolerance) -> Comparison:
        dtype, got = self.own[name].dtype.name, self.port[name]
        error = np.where(np.isfinite(got) & np.isfinite(truth), np.abs(got - truth), np.inf)
        is_same = (got == truth) | (np.isnan(got) & np.isnan(truth))
        allowed, inputs, excused = np.zeros(truth.shape), {}, 0
        if dtype in FLOATS:
            working = working_dtype(dtype)
            case = Case(
                self.op.name, self.inputs, self.attrs, name, truth, working, self._run, dtype
            )
            bound = _capped(self.op.reference.bound(case), case, self.own[name])
            allowed = _allowed(case, bound, dtype, shift, tolerance)
            is_same |= _overflows_alike(got, truth, allowed, self.own[name])
            if not tolerance.strict:
                is_excused = np.isnan(got) & ~is_same
                if is_excused.any():
                    is_excused &= bound.may_be_nan | _is_zero_times_infinity(case)
                is_same, excused = is_same | is_excused, int(is_excused.sum())
            inputs = _aligned(self.inputs, truth.shape) if bound.is_elementwise else {}
        elif dtype == "int64":
            exact = self._run(self.op.name, self.inputs, self.attrs)[name]
            error = _integer_error(self._given[name], exact, error)
            is_same = error == 0
        doubt = None
        if self.random and self.has_own_draws and name == self.random.output:
            doubt = self.random.doubt(self._flushed["x"], got, self.attrs, dtype)
        error = np.where(is_same, 0, error)
        return Comparison(dtype, got, truth, error, allowed, inputs, excused, doubt)


def _is_zero_times_infinity(case: Case) -> HostArray | bool:
    """Where an ordinary kernel's gradient is NaN because a 0 meets ∞ or NaN, and ours is not."""
    upstream = {
        name: np.where(array == 0, 1, np.where(np.isinf(array), np.nan, array))
        for name, array in case.inputs.items()
        if name.endswith("_grad")
    }
    return bool(upstream) and np.isfinite(case.truth) & ~np.isfinite(case.again(**upstream))


def _integer_error(got: HostArray, truth: HostArray, rounded: HostArray) -> HostArray:
    """`rounded` is the error in float64, where integers past 2⁵³ that differ may be equal."""
    return np.where(rounded == 0, np.abs(got.astype(np.int64) - truth), rounded)


def _capped(bound: Bound, case: Case, own: HostArray) -> Bound:
    """Cap the bound on a long sum.

    The worst case grows faster than the sum, until even a result of 0 would pass. Real kernels stay
    far below it. opserve's own result always meets the capped bound.
    """
    if bound.summed is None:
        return bound
    cap = np.fmax(SUM_SHARE * np.abs(case.truth), SUM_ROUNDINGS * case.epsilon * bound.summed)
    cap = np.fmax(cap, np.abs(own.astype(np.float64) - case.truth))
    promised = np.minimum(bound.promised, cap)
    return bound._replace(promised=promised, slack=np.minimum(bound.slack, cap - promised))


def _allowed(case: Case, bound: Bound, dtype: str, shift: Any, tolerance: Tolerance) -> HostArray:
    """The tolerance. `shift` is how far the true value moves under Paddle's reading of the call."""
    info = np.finfo(case.working)
    promised = np.where(np.isnan(bound.promised), 0, bound.promised)
    rounding = ulp(np.abs(case.truth) + promised, dtype) / 2
    # A term may be rounded to a subnormal, whose error is absolute.
    allowed = promised + rounding + 2 * float(info.smallest_subnormal)
    if dtype == "float64":
        allowed *= 2  # the reference is no better than the port, and may err the other way
    extras: list[Any] = [tolerance.absolute, tolerance.relative * np.abs(case.truth)]
    if not tolerance.strict:
        extras += [bound.slack, 3 * rounding, float(info.tiny), 2 * shift]
        extras.append(float(_finfo(dtype).eps) * bound.intermediates * (dtype != case.working))
        if float in map(type, case.attrs.values()):  # constants may be formed in float32 too
            extras.append(2 * _SINGLE_EPSILON * bound.terms)
    return np.asarray(allowed + sum(np.where(np.isfinite(extra), extra, 0) for extra in extras))


def _overflows_alike(got: HostArray, truth: HostArray, allowed: HostArray, own: HostArray) -> Any:
    """Where overflow is legitimate: the result, or a step towards it, exceeds the op's dtype."""
    largest = float(_finfo(own.dtype).max)
    is_due = np.isinf(got) & (np.sign(got) * truth + allowed > largest)
    own = own.astype(np.float64)
    is_like_own = (np.isinf(got) & (got == own)) | (np.isnan(got) & np.isnan(own))
    return is_due | is_like_own


def _aligned(inputs: Arrays, shape: tuple[int, ...]) -> dict[str, HostArray]:
    def fits(array: HostArray) -> bool:
        pairs = zip(reversed(array.shape), reversed(shape), strict=False)
        return math.prod(array.shape[: -len(shape) or None]) == 1 and all(
            own in (1, size) for own, size in pairs
        )

    return {
        name: np.broadcast_to(array.reshape(array.shape[-len(shape) :] if shape else ()), shape)
        for name, array in inputs.items()
        if fits(array)
    }


def compare(
    op: Op,
    inputs: Arrays,
    attrs: Mapping[str, Any],
    port: Arrays,
    tolerance: Tolerance,
    *,
    shares_seed: bool,
) -> dict[str, Comparison]:
    """Compare a port's outputs with the true ones. `attrs` has every attribute.

    Unless it `shares_seed`, a port's own draws are taken as given, and checked for their range,
    distribution and independence.
    """
    with np.errstate(all="ignore"):
        judge = _Judge(op, inputs, attrs, port, shares_seed)
        truths = judge.truths(judge.inputs, judge.attrs)
        moved = None if tolerance.strict else judge.truths_as_paddle_sees_it()
        return {
            name: judge.compare(
                name, truths[name], np.abs((moved or truths)[name] - truths[name]), tolerance
            )
            for name in judge.port
        }
