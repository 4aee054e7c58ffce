"""The sizes, operands and maps that several families draw from."""

import numpy as np

from opserve_kernels.backends.numpy.passes import draw_block
from opserve_kernels.ir.formula.expr import seldom, select
from opserve_kernels.ir.formula.philox import Draws

# Sizes at and around a vector, a strip, a square, a panel, a chain of terms and a tile.
TINY = [1, 1, 2, 3]
SHORT = [*TINY, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96]
LONG = [127, 128, 129, 255, 256, 257, 272, 383, 384, 385, 512, 513, 600]
VERY_LONG = [2047, 2048, 2049, 4095, 4096, 4097, 4160, 8200, 16_416]
ANY = [0, *SHORT, *SHORT, *LONG]
VECTORS = [4, 8, 16, 32, 48, 64, 80, 256, 272, 512]


def added(a, b):
    return a + b.to(a.dtype)


def excess(a, b):
    return select(a > b.to(a.dtype), a - b.to(a.dtype), 0)


def _seldom_added(a, b):
    return seldom(a.equals(3), a + seldom(b > 0, b * 2, b), a - 1)


def _add_low_bits(a, bits):
    return a + (bits & 3).to(a.dtype)


def any_batch(case):
    return case.sizes(*[TINY] * case.random.choice([0, 0, 1, 1, 2]))


def any_shape(case, most=40_000):
    lists = [case.random.choice([TINY, ANY, ANY]) for _ in range(case.random.randint(0, 4))]
    if lists and case.random.random() < 0.2:
        lists[case.random.randrange(len(lists))] = VERY_LONG
    return case.sizes(*lists, most=most)


def broadcasts_to(case, dtype, shape):
    own = tuple(size if case.random.random() < 0.7 else 1 for size in shape)
    return case.operand(dtype, own[case.random.choice([0, 0, 1]) :])


def any_span(case, size):
    if not size or case.random.random() < 0.4:
        return range(size)
    first = case.random.randrange(size)
    span = range(first, case.random.randint(first + 1, size), case.random.choice([1, 1, 2, 3]))
    return span[:: case.random.choice([1, 1, -1])]


def mapped(case, x):
    """Some map of x, with the same shape and dtype."""
    builder, choice = case.builder, case.random.randrange(7)
    if choice == 0:
        places = builder.position(), np.arange(x.values.size).reshape(x.shape)
        return case.map(_add_low_bits, lambda a, b: a + b % 4, x, places)
    if choice == 1:
        draws = Draws(case.random.getrandbits(64), 5, 1)
        bits = builder.draws(lambda _: draws), draw_block(draws, 0, x.values.size).reshape(x.shape)
        return case.map(_add_low_bits, lambda a, b: a + b % 4, x, bits)
    if choice == 2:
        return case.map(added, np.add, x, (builder.number(2), 2))
    if choice == 3:
        mask = broadcasts_to(case, case.dtype(["bool", "uint8"]), x.shape)
        return case.map(excess, lambda a, b: np.maximum(a - b, 0), x, mask)
    other = broadcasts_to(case, x.dtype, x.shape)
    if choice == 4:
        return case.map(
            _seldom_added, lambda a, b: np.where(a == 3, a + b + b * (b > 0), a - 1), x, other
        )
    return case.map(added, np.add, x, other)


def weight(case, dtype, shape):
    *_, terms, columns = shape
    is_transposed = case.random.random() < 0.5
    w = case.operand(dtype, (columns, terms) if is_transposed else shape[-2:], views=["plain"])
    case.weights.append(list(case.inputs)[-1])
    w = case.transpose(w) if is_transposed else w
    if case.random.random() < 0.1:
        w = case.slice(w, (range(terms), range(columns)[::-1]))
    return case.expand(w, shape)
