"""A kernel's reductions as vector IR, in the order that `formula/kernel.py` fixes."""

from collections.abc import Sequence
from typing import NamedTuple

from opserve_kernels.backends.llvm.loops import Loops
from opserve_kernels.backends.llvm.vectors import TYPES, constant, splat, vector_of, vector_type
from opserve_kernels.dtypes import FLOATS
from opserve_kernels.ir.formula.expr import constant_of
from opserve_kernels.ir.formula.kernel import LANES, Reducer, neutral

_FLAGS = vector_type("bool")
_RARELY = '!prof !{!"branch_weights", i32 1, i32 99}'


class Total(NamedTuple):
    stream: int
    reducer: Reducer
    along_rows: bool
    dtype: str
    term: str  # the value that this turn of the loop adds

    @property
    def name(self) -> str:
        return f"%total{self.stream}"

    @property
    def neutral(self) -> str:
        return constant(constant_of(neutral(self.reducer, self.dtype), self.dtype))

    @property
    def may_miss_nan(self) -> bool:
        """`combine` ignores a NaN term in a maximum or a minimum, to be one instruction."""
        return self.reducer != "sum" and self.dtype in FLOATS

    def combine(self, name: str, total: str, term: str, lanes: int = LANES) -> list[str]:
        kind, is_float = vector_type(self.dtype, lanes), self.dtype in FLOATS
        if self.reducer == "sum":
            return [f"{name} = {'fadd' if is_float else 'add'} {kind} {total}, {term}"]
        test = ("fcmp o" if is_float else "icmp s") + ("gt" if self.reducer == "max" else "lt")
        return [
            f"{name}.wins = {test} {kind} {term}, {total}",
            f"{name} = select <{lanes} x i1> {name}.wins, {kind} {term}, {kind} {total}",
        ]


def _down_columns(loops: Loops, total: Total) -> None:
    """The totals so far are in memory."""
    at, name, kind = loops.element(total.stream, total.dtype), total.name, vector_type(total.dtype)
    loops.turn += [
        f"{name}.stored = load {kind}, ptr {at}, align 1",
        f"{name}.old = select i1 %is.first, {kind} {total.neutral}, {kind} {name}.stored",
        *total.combine(name, f"{name}.old", total.term),
    ]
    if total.may_miss_nan:
        loops.turn += [
            f"{name}.nan = fcmp uno {kind} {total.term}, {total.term}",
            f"{name}.new = select {_FLAGS} {name}.nan, {kind} {total.term}, {kind} {name}",
        ]
        name += ".new"
    loops.turn.append(f"store {kind} {name}, ptr {at}, align 1")


def _mask_terms(loops: Loops, totals: Sequence[Total]) -> None:
    """Makes each total's NAME.term. Past the end of a row, it is a value that changes nothing."""
    masking = [
        "%left.narrow = trunc i64 %left to i32",
        *splat("%lefts", "i32", "%left.narrow", LANES),
        f"%inside = icmp slt {vector_type('int32')} {vector_of('i32', [*range(LANES)])}, %lefts",
    ]
    choices = []
    for total in totals:
        name, kind = total.name, vector_type(total.dtype)
        either = f"{kind} {total.term}, {kind} {total.neutral}"
        masking.append(f"{name}.masked = select {_FLAGS} %inside, {either}")
        choices.append(
            f"{name}.term = phi {kind} [{total.term}, %{loops.block}], [{name}.masked, %ragged]"
        )
    loops.turn += [
        "%left = sub i64 %columns, %i",
        f"%is.ragged = icmp ult i64 %left, {LANES}",
        f"br i1 %is.ragged, label %ragged, label %add, {_RARELY}",
        *("ragged:", *masking, "br label %add", "add:", *choices),
    ]


def _fold(total: Total) -> list[str]:
    """From NAME.32 by way of NAME.16 and so on, makes the number NAME."""
    name, lines, lanes = total.name, [], LANES
    while lanes > 1:
        kind = vector_type(total.dtype, lanes)
        whole, lanes = f"{kind} {name}.{lanes}, {kind} poison", lanes // 2
        halves = f"{name}.lower{lanes}", f"{name}.upper{lanes}"
        for half, first in zip(halves, (0, lanes), strict=True):
            picked = vector_of("i32", list(range(first, first + lanes)))
            lines.append(f"{half} = shufflevector {whole}, <{lanes} x i32> {picked}")
        lines += total.combine(f"{name}.{lanes}", *halves, lanes)
    return [*lines, f"{name} = extractelement {vector_type(total.dtype, 1)} {name}.1, i32 0"]


def _along_rows(loops: Loops, total: Total) -> None:
    at, name, kind = loops.stream(total.stream), total.name, vector_type(total.dtype)
    element, lanes, term = TYPES[total.dtype], f"{name}.{LANES}", f"{name}.term"
    loops.phis.append(f"{name}.old = phi {kind} [{total.neutral}, %row], [{lanes}, %turn.end]")
    loops.turn += total.combine(lanes, f"{name}.old", term)
    loops.row_end += _fold(total)
    if total.may_miss_nan:
        loops.phis.append(f"{name}.had = phi i1 [false, %row], [{name}.has, %turn.end]")
        loops.turn += [
            f"{name}.nans = fcmp uno {kind} {term}, {term}",
            f"{name}.any = call i1 @llvm.vector.reduce.or.v{LANES}i1({_FLAGS} {name}.nans)",
            f"{name}.has = or i1 {name}.had, {name}.any",
        ]
        nan = f"{element} 0x7FF8000000000000"
        loops.row_end.append(f"{name}.last = select i1 {name}.has, {nan}, {element} {name}")
        name += ".last"
    loops.row_end.append(f"store {element} {name}, ptr {at}.start, align 1")


def render_totals(loops: Loops, totals: Sequence[Total]) -> None:
    if along_rows := [total for total in totals if total.along_rows]:
        _mask_terms(loops, along_rows)
    for total in totals:
        (_along_rows if total.along_rows else _down_columns)(loops, total)
