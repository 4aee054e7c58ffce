"""A kernel: formulas and reductions composed into one pass over rows of elements. It knows dtypes,
and no shapes or strides, so one piece of machine code serves every shape."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from opserve_kernels.cache import cached
from opserve_kernels.dtypes import FLOATS, working_dtype
from opserve_kernels.ir.formula.expr import Formula, Instruction, Tape, identity

# What a launch passes for each kind of operand:
#   tensor     where each element lies
#   scalar     a number
#   draws      a philox.Draws
#   position   nothing: the operand is the element's own index
Kind = Literal["tensor", "scalar", "draws", "position"]
Reducer = Literal["sum", "max", "min"]

# A reduction's order depends on the terms' positions alone, so that neither the hardware, the
# threads, the other rows nor trailing zeros change a bit of it.
#
# Along a row, each block of ROW_BLOCK terms has a total of its own. In a block, term i goes to lane
# i mod LANES, in order. Then the upper half of the lanes is folded onto the lower until one is
# left. Down a column, each block of COLUMN_BLOCK rows is combined in order. Either way, the blocks'
# totals are then reduced by the same rule, in another pass.
LANES = 32
ROW_BLOCK = 4096
COLUMN_BLOCK = 32

_TRACED_BYTES = 32 << 20


class Operand(NamedTuple):
    kind: Kind
    dtype: str


class Stage(NamedTuple):
    formula: Formula
    arguments: tuple[int, ...]  # indices into the operands followed by the stages
    dtype: str  # the result is rounded to this, stored or not, so fusing changes no bit


class Reduction(NamedTuple):
    """A sum, maximum or minimum. The total starts at `neutral`.

    A sum adds each term. A maximum takes the term if that is greater or is NaN, and a minimum
    likewise.
    """

    reducer: Reducer
    along_rows: bool  # else down columns
    term: int  # in a Kernel, an operand or a stage; in a Body, an instruction of the total's dtype


class Kernel(NamedTuple):
    operands: tuple[Operand, ...]
    stages: tuple[Stage, ...]
    results: tuple[int, ...]  # the stages that are stored
    reductions: tuple[Reduction, ...] = ()
    total_dtypes: tuple[str, ...] = ()
    per_row: tuple[int, ...] = ()  # tensor operands that are always the same all along a row


class Body(NamedTuple):
    """What a kernel does to one element. Back ends generate code from this alone."""

    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    reductions: tuple[Reduction, ...]
    per_row: tuple[int, ...]

    @property
    def result_dtypes(self) -> list[str]:
        return [self.instructions[result].dtype for result in self.results]

    @property
    def nbytes(self) -> int:
        """About what Python's objects take, with those of its kernel."""
        return 2048 + 160 * len(self.instructions)


def stored_dtype(dtype: str) -> str:
    """In a Body, "bool" is a comparison's result; a bool in memory is a byte."""
    return "uint8" if dtype == "bool" else dtype


def neutral(reducer: Reducer, dtype: str) -> float:
    if reducer == "sum":
        return 0
    if dtype in FLOATS:
        return -math.inf if reducer == "max" else math.inf
    return int(np.iinfo(dtype).min if reducer == "max" else np.iinfo(dtype).max)


def conversion(source: str, target: str) -> Kernel:
    return Kernel((Operand("tensor", source),), (Stage(identity, (0,), target),), (0,))


def plain_reduction(reducer: Reducer, along_rows: bool, dtype: str) -> Kernel:
    return Kernel(
        (Operand("tensor", dtype),), (), (), (Reduction(reducer, along_rows, 0),), (dtype,)
    )


@cached(_TRACED_BYTES, lambda _, body: body.nbytes)
def trace(kernel: Kernel) -> Body:
    tape = Tape()
    stored, values = [], []  # each operand and stage, as it is in memory and as it is computed with
    for number, operand in enumerate(kernel.operands):
        loaded = tape.record(Instruction("operand", stored_dtype(operand.dtype), immediate=number))
        value = loaded.to(working_dtype(operand.dtype))
        values.append((~value.equals(0)).to("int32") if operand.dtype == "bool" else value)
        stored.append(values[-1].to("uint8") if operand.dtype == "bool" else loaded)
    for formula, arguments, dtype in kernel.stages:
        if formula is identity and stored[arguments[0]].dtype == dtype:  # a copy converts nothing
            stored.append(stored[arguments[0]])
        else:
            stored.append(formula(*(values[i] for i in arguments)).to(stored_dtype(dtype)))
        values.append(stored[-1].to(working_dtype(dtype)))
    results = [stored[len(kernel.operands) + stage].position for stage in kernel.results]
    totals = zip(kernel.reductions, kernel.total_dtypes, strict=True)
    terms = [values[reduction.term].to(dtype).position for reduction, dtype in totals]
    recorded = list(tape.positions)
    moved = {old: new for new, old in enumerate(live_positions(recorded, results + terms))}
    return Body(
        kernel.operands,
        tuple(
            recorded[old]._replace(arguments=tuple(moved[i] for i in recorded[old].arguments))
            for old in moved
        ),
        tuple(moved[old] for old in results),
        tuple(r._replace(term=moved[old]) for r, old in zip(kernel.reductions, terms, strict=True)),
        kernel.per_row,
    )


def live_positions(instructions: Sequence[Instruction], results: Iterable[int]) -> list[int]:
    """The instructions that the results depend on, in order."""
    live = set(results)
    for position in reversed(range(len(instructions))):
        if position in live:
            live.update(instructions[position].arguments)
    return sorted(live)
