"""The fields of a kernel's Arguments struct: worked out once per plan, and packed on each run."""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from opserve_kernels.backends.base import value_of
from opserve_kernels.compiler.memory import ARENA, Place, aligned
from opserve_kernels.compiler.program import Plan
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, Shape
from opserve_kernels.ir.formula import philox
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Layout, Storage, Tensor, row_major
from opserve_kernels.ops.attrs import Attrs

# A number, an address that is known once the run has its memory, or a value from the attributes.
Field = int | Place | Parameter


class MemoryMap:
    """Where a plan's values lie in device memory.

    It adds what only a GPU needs: scratch space after the plan's part of the arena, and a table of
    the axes that do not fit among a kernel's arguments.
    """

    def __init__(self, plan: Plan) -> None:
        self.arena_bytes = self._scratch_start = self._scratch_end = plan.arena_bytes
        self.table: list[int] = []
        self._table_slot = ARENA + 1 + len(plan.inputs) + len(plan.results)
        self._table_offsets: dict[Layout, int] = {}
        self._places = dict(plan.places)
        self._new_ids = itertools.count(max((s.id for s in plan.places), default=0) + 1)

    def place(self, storage: Storage, offset: int = 0) -> Place:
        slot, start = self._places[storage]
        return Place(slot, start + offset * ITEM_BYTES[storage.dtype])

    def scratch(self, dtype: str, shape: Shape) -> Tensor:
        """A tensor that lasts until `release_scratch`."""
        storage = Storage(next(self._new_ids), dtype, math.prod(shape))
        self._places[storage] = Place(ARENA, self._scratch_end)
        self._scratch_end += aligned(storage.nbytes)
        self.arena_bytes = max(self.arena_bytes, self._scratch_end)
        return Tensor(storage.id, dtype, shape, storage.size, storage, row_major(shape))

    def release_scratch(self) -> None:
        self._scratch_end = self._scratch_start

    def layout(self, layout: Layout) -> list[Field]:
        """The fields of the struct Layout in elements.cuh."""
        if len(layout) < 2:
            return [0, layout[0][1] if layout else 0, 0, 0]
        inner, outer = layout[0], (*layout[1:-1], (0, layout[-1][1]))
        if len(outer) == 1:
            return [*inner, outer[0][1], 0]
        if outer not in self._table_offsets:
            self._table_offsets[outer] = 8 * len(self.table)
            self.table += itertools.chain(*outer)
        return [*inner, 0, Place(self._table_slot, self._table_offsets[outer])]


def _pack_parameter(parameter: Parameter, attrs: Sequence[Attrs]) -> bytes:
    value = value_of(parameter, attrs)
    if parameter.kind == "scalar":
        with np.errstate(over="ignore"):
            return np.array(value, NUMPY_DTYPES[str(parameter.dtype)]).tobytes().ljust(8, b"\0")
    round_keys = [
        (half + turn * step) % 2**32
        for turn in range(philox.ROUNDS)
        for half, step in zip((value.seed, value.seed >> 32), philox.KEY_STEPS, strict=True)
    ]
    return struct.pack(f"{2 + len(round_keys)}I", value.offset, value.stream, *round_keys)


def pack(fields: Iterable[Field], addresses: Sequence[int], attrs: Sequence[Attrs]) -> bytes:
    """Pack the fields as bytes. `addresses` has the start of each slot on the device."""
    parts = []
    for field in fields:
        if isinstance(field, Parameter):
            parts.append(_pack_parameter(field, attrs))
        else:
            number = addresses[field.slot] + field.offset if isinstance(field, Place) else field
            parts.append(struct.pack("q", number))
    return b"".join(parts)
