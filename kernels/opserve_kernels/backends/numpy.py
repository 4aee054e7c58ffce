"""The fallback back end: it evaluates a kernel's primitives with NumPy, a block at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve_kernels.backends.base import CACHED_KERNELS
from opserve_kernels.backends.cpu import CpuBackend
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, HostArray
from opserve_kernels.formula import philox
from opserve_kernels.formula.kernel import Kernel, Layout, Operand, stored_dtype, trace

BLOCK = 1 << 14  # elements; a block's temporaries stay in cache
_LOW_WORD = 0xFFFFFFFF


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
    "equal": np.equal,
    "select": np.where,
    "or": np.bitwise_or,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


def draw_block(draws: philox.Draws, first: int, count: int) -> HostArray:
    """The draws of `count` elements from `first`, a multiple of 4."""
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
    in_order: HostArray = np.stack(words, axis=1).reshape(-1)[:count]
    return (in_order >> 32 - philox.DRAW_BITS).astype(np.int32)


def _gather(array: HostArray, layout: Layout, first: int, count: int) -> HostArray:
    rest = np.arange(first, first + count)
    offsets = np.zeros(count, np.int64)
    for size, stride in layout:
        rest, digit = np.divmod(rest, size)
        offsets += digit * stride
    return array[offsets]


def _load(operand: Operand, argument: Any, first: int, count: int) -> Any:
    dtype = NUMPY_DTYPES[stored_dtype(operand.dtype)]
    match operand.kind:
        case "dense":  # a copy, since a result may overwrite it
            return argument[first : first + count].view(dtype).copy()
        case "broadcast":
            return _gather(argument[0], argument[1], first, count).view(dtype)
        case "scalar":
            return np.array([argument], dtype)
        case "draws":
            return draw_block(argument, first, count)
        case "position":
            return np.arange(first, first + count, dtype=dtype)


@functools.lru_cache(maxsize=CACHED_KERNELS)
def _constants(kernel: Kernel) -> list[Any]:
    """One place for each instruction's value, with the constants filled in."""
    return [
        np.array([i.immediate], f"i{ITEM_BYTES[i.dtype]}").view(i.dtype)
        if i.primitive == "constant"
        else None
        for i in trace(kernel).instructions
    ]


class NumpyBackend(CpuBackend):
    name = "numpy"

    def launch(
        self, kernel: Kernel, size: int, arguments: Sequence[Any], results: Sequence[HostArray]
    ) -> None:
        body = trace(kernel)
        values = list(_constants(kernel))
        with np.errstate(all="ignore"):
            for first in range(0, size, BLOCK):
                count = min(BLOCK, size - first)
                for index, (primitive, dtype, sources, number) in enumerate(body.instructions):
                    if primitive == "operand":
                        operand = kernel.operands[number]
                        values[index] = _load(operand, arguments[number], first, count)
                    elif primitive == "convert":
                        values[index] = values[sources[0]].astype(NUMPY_DTYPES[dtype])
                    elif primitive == "reinterpret":
                        values[index] = values[sources[0]].view(dtype)
                    elif primitive != "constant":
                        values[index] = _PRIMITIVES[primitive](*[values[i] for i in sources])
                for result, index in zip(results, body.results, strict=True):
                    result[first : first + count] = values[index]
