"""Functions that are translated to machine code, against the same functions run by Python."""

import ctypes
import itertools
from dataclasses import dataclass

import pytest

from opserve_kernels.backends.llvm.jit import MachineCode
from opserve_kernels.backends.llvm.native import inlined, native, translate
from opserve_kernels.backends.llvm.table import Table

LIMIT = 40


@dataclass
class Item:
    size: int
    is_skipped: bool


@dataclass
class Basket:
    count: int
    items: list[Item]
    favourite: Item
    weights: list[int]


@inlined
def _clamp(value: int, low: int) -> int:
    return max(low, min(value, LIMIT))


@native
def tally(basket: Basket, start: int, step: int) -> int:
    total, other = 0, 1
    for number in range(start, basket.count, step):
        item = basket.items[number]
        if item.is_skipped or not item.size:
            continue
        if total > 2 * LIMIT and number != 3:
            break
        total, other = other + _clamp(item.size, start) * basket.weights[number % 2], total
        item.size -= 1
    while other >= 7:
        other //= 2
    return (total if other < 5 else 0 - total) + (basket.favourite.size & 6 | 16)


def basket():
    sizes = [3, 0, 50, -4, 9, 7, 21, 2]
    return Basket(len(sizes), [Item(size, size == 7) for size in sizes], Item(13, False), [2, 3])


def test_machine_code_gives_what_python_gives():
    code = MachineCode(translate(tally), simplify=True)
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(code.address("tally"))
    own = basket()
    table = Table(basket())
    calls = list(itertools.product(range(9), (1, 2, 5)))
    expected = [tally(own, *call) for call in calls]
    assert [function(table.address, *call) for call in calls] == expected
    assert len(set(expected)) > 10


@native
def halve(number: int) -> float:
    return number * 0.5


def test_what_is_outside_the_subset_is_refused():
    with pytest.raises(SyntaxError, match=r"halve cannot be native: 0\.5"):
        translate(halve)
