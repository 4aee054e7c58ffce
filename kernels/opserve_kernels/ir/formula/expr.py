"""Symbolic scalars. Running a formula on them records the primitives that it uses.

Every primitive is exactly specified by IEEE 754 or two's complement, and no back end may
contract or reorder them. That is why the CPU and the GPU give the same bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels.dtypes import FLOATS, HALVES, NUMPY_DTYPES

_SAME_WIDTH = {"float32": "int32", "float64": "int64", "int32": "float32", "int64": "float64"}


class Instruction(NamedTuple):
    primitive: str
    dtype: str  # of the result; comparisons give "bool"
    arguments: tuple[int, ...] = ()  # earlier instructions
    immediate: int = 0  # which "operand", a "constant"'s bits, or 1 for a `seldom` "select"


def constant_of(value: float, dtype: str) -> Instruction:
    number = np.array(value, NUMPY_DTYPES[dtype])
    return Instruction("constant", dtype, immediate=int(number.view(f"i{number.itemsize}")))


class Tape:
    """A list of instructions in dependency order, with no duplicates."""

    def __init__(self) -> None:
        self.positions: dict[Instruction, int] = {}
        # For the result of a function whose derivatives are declared: its arguments and their rule.
        self.declared: dict[int, tuple[Sequence[Expr], Callable[..., Sequence[Expr]]]] = {}
        self.constants: set[int] = set()
        self.size = 0  # its instructions, less those for extreme values

    def record(self, instruction: Instruction) -> Expr:
        count = len(self.positions)
        position = self.positions.setdefault(instruction, count)
        self.size += position == count
        if instruction.primitive == "constant":
            self.constants.add(position)
        return Expr(self, position, instruction.dtype)

    @contextlib.contextmanager
    def for_extremes(self) -> Iterator[None]:
        """What is recorded here only serves extreme values. It is no part of a formula as its
        author wrote it, and does not count towards the limit on its size."""
        size = self.size
        yield
        self.size = size


class Expr:
    """One element's value. Python numbers mix in as constants of the same type."""

    def __init__(self, tape: Tape, position: int, dtype: str) -> None:
        self.tape = tape
        self.position = position
        self.dtype = dtype

    def constant(self, value: Expr | float, dtype: str | None = None) -> Expr:
        dtype = dtype or self.dtype
        if isinstance(value, Expr):
            if value.dtype != dtype:
                raise TypeError(f"a formula mixes {dtype} and {value.dtype}")
            return value
        return self.tape.record(constant_of(value, dtype))

    def apply(self, primitive: str, *others: Expr | float, dtype: str | None = None) -> Expr:
        arguments = (self.position, *(self.constant(other).position for other in others))
        return self.tape.record(Instruction(primitive, dtype or self.dtype, arguments))

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self.constant(other) - self

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Expr:
        return self.constant(other) / self

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __abs__(self) -> Expr:
        return self.apply("abs")

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply("less", other, dtype="bool")

    def __gt__(self, other: Expr | float) -> Expr:
        return self.constant(other) < self

    def __le__(self, other: Expr | float) -> Expr:
        return self.apply("less_equal", other, dtype="bool")

    def __ge__(self, other: Expr | float) -> Expr:
        return self.constant(other) <= self

    def __or__(self, other: Expr | int) -> Expr:
        """Of integers or of comparisons, like & and ^."""
        return self.apply("or", other)

    def __and__(self, other: Expr | int) -> Expr:
        return self.apply("and", other)

    def __xor__(self, other: Expr | int) -> Expr:
        return self.apply("xor", other)

    def __invert__(self) -> Expr:
        """The opposite of a comparison."""
        return self.apply("not")

    def __lshift__(self, count: int) -> Expr:
        return self.apply("shift_left", count)

    def __rshift__(self, count: int) -> Expr:
        """Arithmetic: the sign is kept."""
        return self.apply("shift_right", count)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use select()")

    def equals(self, other: Expr | float) -> Expr:
        return self.apply("equal", other, dtype="bool")

    def sqrt(self) -> Expr:
        return self.apply("sqrt")

    def floor(self) -> Expr:
        return self.apply("floor")

    def reinterpret(self) -> Expr:
        """The same bits, as an integer if this is a float and as a float otherwise."""
        return self.apply("reinterpret", dtype=_SAME_WIDTH[self.dtype])

    def to(self, dtype: str) -> Expr:
        """Convert, rounding once to nearest even. A comparison gives 0 or 1, an integer wraps
        round, and a float becomes an integer toward zero, saturating, with 0 for NaN."""
        if dtype == self.dtype:
            return self
        if self.dtype == "bool":
            return select(self, 1, 0).to(dtype)
        if self.dtype in FLOATS and dtype not in FLOATS:
            return _saturated(self, dtype)
        if dtype in HALVES and self.dtype != "float32":
            wide = _with_sticky_bit(self) if self.dtype == "int64" else self.to("float64")
            return _round_to_odd(wide).to(dtype)
        return self.apply("convert", dtype=dtype)


Formula = Callable[..., Expr]


def fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    """a·b + c, rounded once."""
    return a.apply("fma", b, c)


def select(condition: Expr, if_true: Expr | float, if_false: Expr | float) -> Expr:
    """Choose between two values. Two plain numbers give an int32."""
    dtype = next((v.dtype for v in (if_true, if_false) if isinstance(v, Expr)), "int32")
    choices = (condition.constant(value, dtype).position for value in (if_true, if_false))
    return condition.tape.record(Instruction("select", dtype, (condition.position, *choices)))


def seldom(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """A select whose first choice is costly and rare. A back end may skip what only that needs."""
    arguments = (condition.position, if_true.position, if_false.position)
    return condition.tape.record(Instruction("select", if_true.dtype, arguments, immediate=1))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def identity(x: Expr) -> Expr:
    return x


def _saturated(x: Expr, dtype: str) -> Expr:
    """Convert a float to an integer, clamping first: the primitive is undefined out of range."""
    whole, info = "int64" if dtype == "int64" else "int32", np.iinfo(dtype)
    is_over, is_under = x >= float(info.max + 1), x < float(info.min)
    fitting = select(is_over | ~x.equals(x), 0, select(is_under, float(info.min), x))
    return select(is_over, info.max, fitting.apply("convert", dtype=whole)).to(dtype)


def _with_sticky_bit(integer: Expr) -> Expr:
    """An int64 as a float64. Past 2⁵³, one bit stands for the low 12, so no tie is invented."""
    nearest, high = integer.to("float64"), integer >> 12 << 12
    sticky = select(high.equals(integer), high, high | 1 << 11)
    return select(abs(nearest) < 2.0**53, nearest, sticky.to("float64"))


def _round_to_odd(wide: Expr) -> Expr:
    """Narrow to float32 with a sticky last bit, so a second rounding acts like the only one."""
    nearest = wide.to("float32")
    size, rounded_size = abs(wide), abs(nearest).to("float64")
    bits = nearest.reinterpret()
    odd = select(rounded_size > size, (bits - 1) | 1, select(rounded_size < size, bits | 1, bits))
    return odd.reinterpret()
