"""Einsum, as a batched matrix product of each operand in turn with those before it."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opserve_kernels.dtypes import FLOATS, MAX_RANK, working_dtype
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.tensor import Tensor, check_indexable
from opserve_kernels.onnx.context import Context, broadcast
from opserve_kernels.onnx.model import FileError
from opserve_kernels.onnx.operators.moving import part
from opserve_kernels.onnx.operators.products import product
from opserve_kernels.onnx.operators.table import operator

_MAX_OPERANDS = 8
_LETTERS = f"[a-zA-Z]{{0,{MAX_RANK}}}"
_TERM = re.compile(rf"({_LETTERS})(?:(\.\.\.)({_LETTERS}))?")


class _Operand(NamedTuple):
    tensor: Tensor
    axes: list[str]  # their letters; those that "..." stands for are numbered from the last


def _axes(term: str, hidden: int, equation: str) -> list[str]:
    """`hidden` is how many axes "..." stands for."""
    if not (match := _TERM.fullmatch(term)):
        raise FileError(f"equation: expected letters and one ... in a term, got {quote(equation)}")
    before, dots, after = match.groups("")
    return [*before, *map(str, range(hidden if dots else 0, 0, -1)), *after]


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[_Operand], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",", _MAX_OPERANDS)
    if not len(terms) == len(inputs) <= _MAX_OPERANDS:
        expected = f"a term for each of {len(inputs)} inputs, and at most {_MAX_OPERANDS}"
        raise FileError(f"equation: expected {expected}, got {quote(equation)}")
    operands, most_hidden = [], 0
    for term, x in zip(terms, inputs, strict=True):
        hidden = x.rank - len(_axes(term, 0, equation))
        operands.append(_Operand(x, _axes(term, hidden, equation)))
        if len(operands[-1].axes) != x.rank:
            raise FileError(f"equation: expected a term for {list(x.shape)}, got {quote(term)}")
        most_hidden = max(most_hidden, hidden)
    every = [axis for operand in operands for axis in operand.axes]
    once = "".join(sorted(axis for axis in every if axis.isalpha() and every.count(axis) == 1))
    wanted = _axes(right if arrow else f"...{once}", most_hidden, equation)
    if len(set(wanted)) != len(wanted) or not set(wanted) <= set(every):
        raise FileError(f"equation: expected the inputs' letters once each, got {quote(right)}")
    return operands, wanted


def _arranged(c: Context, operand: _Operand, axes: Sequence[str]) -> Tensor:
    return c.builder.transpose(operand.tensor, [operand.axes.index(axis) for axis in axes])


def _diagonals(c: Context, operand: _Operand) -> _Operand:
    """Take the diagonal for a repeated letter: every (size + 1)th element of the merged axes."""
    x, axes = operand
    while twice := next((axis for axis in axes if axes.count(axis) > 1), None):
        pair = [number for number, axis in enumerate(axes) if axis == twice][:2]
        others = [number for number in range(x.rank) if number not in pair]
        x = c.builder.transpose(x, others + pair)
        if (size := x.shape[-1]) != x.shape[-2]:
            raise OpError(f"expected one size for {twice}, got {x.shape[-2]} and {size}")
        flat = c.builder.reshape(x, (*x.shape[:-2], size * size))
        x = part(c, flat, flat.rank - 1, range(0, size * size, size + 1))
        axes = [*(axes[number] for number in others), twice]
    return _Operand(x, axes)


def _summed(c: Context, operand: _Operand, kept: Collection[str]) -> _Operand:
    x, axes = operand
    if not (gone := [number for number, axis in enumerate(axes) if axis not in kept]):
        return operand
    total = c.builder.convert(c.builder.reduce("sum", x, gone), x.dtype)
    shape = [size for number, size in enumerate(x.shape) if number not in gone]
    return _Operand(c.builder.reshape(total, shape), [axis for axis in axes if axis in kept])


def _multiplied(c: Context, a: _Operand, b: _Operand, later: Collection[str]) -> _Operand:
    """Multiply two operands. `later` has the axes that the output or another operand needs."""
    a, b = _summed(c, a, {*later, *b.axes}), _summed(c, b, {*later, *a.axes})
    sizes = dict(zip(a.axes, a.tensor.shape, strict=True))
    for axis, size in zip(b.axes, b.tensor.shape, strict=True):
        (sizes[axis],) = broadcast((sizes.get(axis, 1),), (size,))
    batch = [axis for axis in a.axes if axis in b.axes and axis in later]
    terms = [axis for axis in a.axes if axis in b.axes and axis not in later]
    rows, columns = ([axis for axis in x.axes if axis not in batch + terms] for x in (a, b))
    shape = tuple(sizes[axis] for axis in batch + rows + columns)
    check_indexable("a product", shape)

    def matrices(x: _Operand, *groups: list[str]) -> Tensor:
        axes = [axis for group in groups for axis in group]
        full = c.builder.expand(_arranged(c, x, axes), tuple(sizes[axis] for axis in axes))
        check_indexable("an operand", full.shape)
        return c.builder.reshape(full, [math.prod(map(sizes.__getitem__, g)) for g in groups])

    out = product(c, matrices(a, batch, rows, terms), matrices(b, batch, terms, columns))
    return _Operand(c.builder.reshape(out, shape), batch + rows + columns)


@operator("Einsum")
def einsum(c: Context, *inputs: Tensor, equation: str) -> Tensor:
    dtype = inputs[0].dtype
    wide = working_dtype(dtype) if dtype in FLOATS else "int64"
    operands, wanted = _parse(equation, [c.builder.convert(x, wide) for x in inputs])
    result, *others = (_diagonals(c, operand) for operand in operands)
    for number, operand in enumerate(others):
        later = {*wanted, *(axis for other in others[number + 1 :] for axis in other.axes)}
        result = _multiplied(c, result, operand, later)
    return c.builder.convert(_arranged(c, _summed(c, result, wanted), wanted), dtype)
