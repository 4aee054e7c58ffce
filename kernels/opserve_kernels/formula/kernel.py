"""A kernel: formulas composed into one pass over memory. It knows dtypes, and no shapes."""

import functools
from typing import Literal, NamedTuple

from opserve_kernels.dtypes import Shape, working_dtype
from opserve_kernels.formula.expr import Formula, Instruction, Tape, select

# What a launch passes for each kind of operand:
#   dense      a flat array with an element for each position
#   broadcast  a flat array and its Layout
#   scalar     a number
#   draws      a philox.Draws
#   position   nothing: the operand is the element's own index
Kind = Literal["dense", "broadcast", "scalar", "draws", "position"]

# The (size, stride) of each axis, innermost first. Position p reads the sum of digit·stride over
# p's digits in that mixed radix, so the pattern repeats past the last axis. Stride 0 broadcasts.
Layout = tuple[tuple[int, int], ...]


class Operand(NamedTuple):
    kind: Kind
    dtype: str
    rank: int = 0  # of a broadcast operand's layout


class Stage(NamedTuple):
    formula: Formula
    arguments: tuple[int, ...]  # indices into the operands followed by the stages
    dtype: str  # the result is rounded to this, stored or not, so fusing changes no bit


class Kernel(NamedTuple):
    operands: tuple[Operand, ...]
    stages: tuple[Stage, ...]
    results: tuple[int, ...]  # the stages that are stored

    @property
    def result_dtypes(self) -> list[str]:
        return [self.stages[stage].dtype for stage in self.results]


class Body(NamedTuple):
    """What a kernel does to one element."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


def stored_dtype(dtype: str) -> str:
    """In a Body, "bool" is a comparison's result; a bool in memory is a byte."""
    return "uint8" if dtype == "bool" else dtype


@functools.lru_cache(maxsize=256)
def trace(kernel: Kernel) -> Body:
    tape = Tape()
    values = []
    for number, operand in enumerate(kernel.operands):
        loaded = tape.record(Instruction("operand", stored_dtype(operand.dtype), immediate=number))
        value = loaded.to(working_dtype(operand.dtype))
        values.append(select(value.equals(0), 0, 1) if operand.dtype == "bool" else value)
    rounded = []
    for stage in kernel.stages:
        rounded.append(stage.formula(*(values[i] for i in stage.arguments)).to(stage.dtype))
        values.append(rounded[-1].to(working_dtype(stage.dtype)))
    return _without_dead_code(list(tape.positions), [rounded[i].position for i in kernel.results])


def _without_dead_code(instructions: list[Instruction], results: list[int]) -> Body:
    live = set(results)
    for position in reversed(range(len(instructions))):
        if position in live:
            live.update(instructions[position].arguments)
    moved = {old: new for new, old in enumerate(sorted(live))}
    kept = (instructions[old] for old in moved)
    return Body(
        tuple(i._replace(arguments=tuple(moved[old] for old in i.arguments)) for i in kept),
        tuple(moved[old] for old in results),
    )


def broadcast_layout(shape: Shape, target: Shape) -> Layout:
    """How to read a row-major array of `shape` as if it had been broadcast to `target`."""
    axes: list[tuple[int, int]] = []
    stride = 1
    padded = (1,) * (len(target) - len(shape)) + shape
    for own, size in zip(reversed(padded), reversed(target), strict=True):
        if size == 1:
            continue
        step = stride if own == size else 0
        if axes and bool(axes[-1][1]) == bool(step):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, step))
        stride *= own
    if axes and axes[-1][1] == 0:
        axes.pop()
    return tuple(axes) or ((1, 0),)
