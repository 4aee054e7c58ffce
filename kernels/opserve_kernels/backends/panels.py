"""Stored weights, packed once into the order in which a CPU's products read them.

A packed matrix is [panels, terms, width]: each panel is some columns of every row, and the last is
filled up with zeros.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels.compiler.program import Plan, Program
from opserve_kernels.compiler.tasks import Tiled
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, HostArray
from opserve_kernels.ir.formats import GROUP, LEAST_PEAK, LEVELS, Precision
from opserve_kernels.ir.steps import Product
from opserve_kernels.ir.tensor import Tensor

LEAST_SIDE = 64  # a smaller matrix is not worth keeping packed
_NARROWED_AT_ONCE = 1 << 16  # elements, whose temporaries then stay in the cache


class Narrowing(NamedTuple):
    """How a CPU packs a weight whose product narrows it. The terms are filled up to whole groups of
    `formats.GROUP`. In int8, each panel ends with its columns' scales."""

    precision: Precision
    width: int
    together: int  # the terms that lie side by side: in bfloat16, the later one first
    bias: int


def panel_bytes(terms: int, narrowing: Narrowing) -> int:
    column = (terms + -terms % GROUP) * ITEM_BYTES[narrowing.precision]
    return narrowing.width * (column + 4 * (narrowing.precision == "int8"))


class Packing(NamedTuple):
    """A weight that is the right operand of a product."""

    name: str  # as an input of the program
    terms: int
    columns: int
    is_transposed: bool  # it is stored as [columns, terms]
    width: int  # the columns in a panel
    narrowing: Narrowing | None = None

    def dtype(self, stored: str) -> str:
        return "uint8" if self.narrowing else stored

    @property
    def size(self) -> int:
        if self.narrowing:
            return -(-self.columns // self.width) * panel_bytes(self.terms, self.narrowing)
        return self.terms * (self.columns + -self.columns % self.width)


class Resident(NamedTuple):
    """The inputs of a program that are the same in every run."""

    names: Collection[str]
    # returns the same as `pack`, perhaps from a cache, or None for a weight that stays unpacked
    packed: Callable[[Sequence[Packing]], Sequence[HostArray | None]]


def _narrowed(matrix: HostArray, narrowing: Narrowing) -> HostArray:
    """The bytes of some whole panels, with the bits that narrowing them in a product gives."""
    (terms, columns), (precision, width, together, bias) = matrix.shape, narrowing
    wide = np.zeros((columns + -columns % width, terms + -terms % GROUP), np.float32)
    wide[:columns, :terms] = matrix.T
    panels, ends = len(wide) // width, []
    if precision == "int8":
        peaks = np.maximum(np.abs(wide).max(1, keepdims=True), np.float32(LEAST_PEAK))
        exact = wide * (LEVELS / peaks).astype(np.float64)
        narrow = np.rint(exact, out=exact).astype(np.int8).view(np.uint8) + np.uint8(bias)
        scales = np.where(np.isinf(peaks), np.nan, peaks * np.float32(1 / LEVELS))
        ends = [scales.reshape(panels, width).view(np.uint8)]
    else:
        wide *= ~(np.abs(wide) < np.finfo(np.float32).tiny)
        narrow = wide.astype(NUMPY_DTYPES[precision]).reshape(len(wide), -1, together)[..., ::-1]
    lanes = np.ascontiguousarray(narrow).view(f"u{together * narrow.itemsize}")
    turned = np.ascontiguousarray(lanes.reshape(panels, width, -1).swapaxes(1, 2))
    return np.hstack([turned.reshape(panels, -1).view(np.uint8), *ends]).ravel()


def pack(weight: HostArray, packing: Packing) -> HostArray:
    _, terms, columns, is_transposed, width, narrowing = packing
    matrix = weight.reshape(columns, terms).T if is_transposed else weight.reshape(terms, columns)
    if narrowing:
        step = width * max(1, _NARROWED_AT_ONCE // (terms * width))
        with np.errstate(all="ignore"):
            parts = (matrix[:, first : first + step] for first in range(0, columns, step))
            return np.concatenate([_narrowed(part, narrowing) for part in parts])
    panels = np.zeros(packing.size, weight.dtype).reshape(-1, terms, width)
    for panel, first in zip(panels, range(0, columns, width), strict=True):
        panel[:, : columns - first] = matrix[:, first : first + width]
    return panels.ravel()


def _packing(name: str, weight: Tensor, step: Product, width: int | Narrowing) -> Packing | None:
    """How to pack an operand. Only a whole matrix or its transpose is, which bounds the copies."""
    right = step.reads[1]
    (terms, columns), (*batch, down, along) = right.shape[-2:], right.strides
    is_shared = all(size == 1 or not step for size, step in zip(right.shape, batch, strict=False))
    if not is_shared or (isinstance(width, int) and min(terms, columns) < LEAST_SIDE):
        return None
    plain, transposed = ((terms, columns), columns, 1), ((columns, terms), 1, terms)
    sides = (*weight.shape[:1], math.prod(weight.shape[1:]))  # a filter's axes count as one
    if (sides, down, along) not in (plain, transposed):
        return None
    is_transposed = (sides, down, along) != plain  # one column has its transpose's strides
    if isinstance(width, Narrowing):
        return Packing(name, terms, columns, is_transposed, width.width, width)
    return Packing(name, terms, columns, is_transposed, width)


def packed_operands(
    program: Program, plan: Plan, resident: Resident, panels: Callable[[Product], int | Narrowing]
) -> dict[Tensor, HostArray]:
    """The packed form of each right operand that is a resident weight, by its product's result.
    `panels` gives a product's panels' width, or how it narrows them."""
    names = {x.storage: name for name, x in program.inputs.items() if name in resident.names}
    products = (task.product if isinstance(task, Tiled) else task for task in plan.tasks)
    packings = {
        step.out: packing
        for step in products
        if isinstance(step, Product)
        and (name := names.get(step.reads[1].storage))
        and (packing := _packing(name, program.inputs[name], step, panels(step)))
    }
    distinct = list(dict.fromkeys(packings.values()))
    arrays = dict(zip(distinct, resident.packed(distinct), strict=True))
    found = ((out, arrays[packing]) for out, packing in packings.items())
    return {out: array for out, array in found if array is not None}
