"""Evaluate a pass's primitives with NumPy, a block of elements at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opserve_kernels.backends.base import CACHED_KERNEL_BYTES
from opserve_kernels.cache import cached
from opserve_kernels.compiler.tasks import Pass
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, HostArray
from opserve_kernels.ir.formula import philox
from opserve_kernels.ir.formula.kernel import (
    COLUMN_BLOCK,
    ROW_BLOCK,
    Body,
    Kernel,
    Operand,
    Reduction,
    neutral,
    trace,
)

BLOCK = 1 << 14  # elements; a block's temporaries stay in cache
_LOW_WORD = 0xFFFFFFFF
_REDUCERS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _fma(a: HostArray, b: HostArray, c: HostArray) -> Any:
    """NumPy has no fma. A float32 product is exact in float64; a float64 one is rounded."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(a.dtype, copy=False)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "select": np.where,
    "floor": np.floor,
    "or": np.bitwise_or,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
    "not": np.logical_not,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


def draw_block(draws: philox.Draws, first: int, count: int) -> HostArray:
    """The draws of `count` elements from `first`."""
    blocks = np.arange(first // 4, (first + count + 3) // 4, dtype=np.uint64)
    words: list[Any] = [blocks & _LOW_WORD, blocks >> 32, *np.array(draws[1:], np.uint64)]
    key = [draws.seed & _LOW_WORD, draws.seed >> 32]
    for _ in range(philox.ROUNDS):
        left, right = words[0] * philox.MULTIPLIERS[0], words[2] * philox.MULTIPLIERS[1]
        words = [
            (right >> 32) ^ words[1] ^ key[0],
            right & _LOW_WORD,
            (left >> 32) ^ words[3] ^ key[1],
            left & _LOW_WORD,
        ]
        key = [(k + step) & _LOW_WORD for k, step in zip(key, philox.KEY_STEPS, strict=True)]
    in_order: HostArray = np.stack(words, axis=1).reshape(-1)[first % 4 :][:count]
    return (in_order >> 32 - philox.DRAW_BITS).astype(np.int32)


def _span(array: HostArray) -> Any:
    """Something whose slices are the array's elements in row-major order."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def _load(operand: Operand, argument: Any, first: int, count: int) -> Any:
    match operand.kind:
        case "tensor":  # a copy, since a result may overwrite it
            return np.array(_span(argument)[first : first + count])
        case "scalar":
            return np.array([argument], NUMPY_DTYPES[operand.dtype])
        case "draws":
            return draw_block(argument, first, count)
        case "position":
            return np.arange(first, first + count, dtype=np.int64)


@cached(CACHED_KERNEL_BYTES, lambda kernel, _: 2 * trace(kernel).nbytes)
def _prepared(kernel: Kernel) -> tuple[Body, list[Any], list[list[int]]]:
    """The body; a slot for each instruction's value, with the constants filled in; and the values
    that each instruction is the last to use, since a block of every one would take much memory."""
    body = trace(kernel)
    last_use = {source: n for n, i in enumerate(body.instructions) for source in i.arguments}
    lasting = {*body.results, *(reduction.term for reduction in body.reductions)}
    spent: list[list[int]] = [[] for _ in body.instructions]
    for source, user in last_use.items():
        if source not in lasting and body.instructions[source].primitive != "constant":
            spent[user].append(source)
    constants = [
        np.array([i.immediate], f"i{ITEM_BYTES[i.dtype]}").view(i.dtype)
        if i.primitive == "constant"
        else None
        for i in body.instructions
    ]
    return body, constants, spent


def _blocks(task: Pass) -> Iterator[tuple[int, int]]:
    """Each block's first element and count: some whole rows, or part of a long one."""
    columns = task.columns or task.size
    rows = max(1, BLOCK // columns)
    for start in range(0, task.size, rows * columns):
        end = min(start + rows * columns, task.size)
        yield from ((first, min(BLOCK, end - first)) for first in range(start, end, BLOCK))


def _reduce(task: Pass, reduction: Reduction, terms: HostArray, first: int, out: HostArray) -> None:
    combine, (row, column) = _REDUCERS[reduction.reducer], divmod(first, task.columns)
    terms = terms.reshape(-1, min(task.columns, terms.size))
    if reduction.along_rows:
        totals = combine.reduceat(terms, range(0, terms.shape[1], ROW_BLOCK), axis=1)
        blocks = out.reshape(task.size // task.columns, -1)[row : row + len(terms)]
        blocks[:, column // ROW_BLOCK :][:, : totals.shape[1]] = totals
    else:
        group, term = np.divmod(np.arange(row, row + len(terms)), task.terms)
        block = group * -(-task.terms // COLUMN_BLOCK) + term // COLUMN_BLOCK
        totals = combine.reduceat(terms, np.flatnonzero(np.diff(block, prepend=-1)), axis=0)
        rows = out.reshape(-1, task.columns)[block[0] : block[-1] + 1]
        target = rows[:, column : column + terms.shape[1]]
        combine(target, totals, out=target)


def run_pass(
    task: Pass, arguments: Sequence[Any], results: Sequence[HostArray], totals: Sequence[HostArray]
) -> Iterator[None]:
    """Yields after each block. Tensors are views with an element for each of the pass's."""
    body, constants, spent = _prepared(task.kernel)
    values = list(constants)
    for reduction, total in zip(body.reductions, totals, strict=True):
        total[:] = neutral(reduction.reducer, total.dtype.name)
    for first, count in _blocks(task):
        with np.errstate(all="ignore"):
            for index, (primitive, dtype, sources, number) in enumerate(body.instructions):
                if primitive == "operand":
                    values[index] = _load(body.operands[number], arguments[number], first, count)
                elif primitive == "convert":
                    values[index] = values[sources[0]].astype(NUMPY_DTYPES[dtype])
                elif primitive == "reinterpret":
                    values[index] = values[sources[0]].view(dtype)
                elif primitive != "constant":
                    values[index] = _PRIMITIVES[primitive](*[values[i] for i in sources])
                for source in spent[index]:
                    values[source] = None
            for result, index in zip(results, body.results, strict=True):
                _span(result)[first : first + count] = values[index]
            for reduction, total in zip(body.reductions, totals, strict=True):
                _reduce(
                    task, reduction, np.broadcast_to(values[reduction.term], count), first, total
                )
        yield
