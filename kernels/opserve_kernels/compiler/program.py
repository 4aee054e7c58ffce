"""A program is the steps that some results need. Its plan is how a back end runs them."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve_kernels.compiler.block import block
from opserve_kernels.compiler.fuse import fuse
from opserve_kernels.compiler.memory import Place, aligned, lay_out
from opserve_kernels.compiler.tasks import Task
from opserve_kernels.compiler.tile import count_uses, tile
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.origins import Origins
from opserve_kernels.ir.steps import Alias, Check, Constant, Product, Reduce, Step
from opserve_kernels.ir.tensor import Storage, Tensor


class Plan(NamedTuple):
    tasks: Sequence[Task]
    inputs: Sequence[Storage]  # and then the constants, in the slots after the arena's
    results: Sequence[Storage]  # those that the tasks write, in the slots after the inputs'
    places: Mapping[Storage, Place]
    arena_bytes: int


def _needed(steps: Sequence[Step], wanted: set[Storage]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if step.out.storage not in wanted or isinstance(step, Alias):
            continue
        if step.out.size or isinstance(step, Check):
            kept.append(step)
            wanted.update([tensor.storage for tensor in step.reads])
    return kept[::-1]


class Program:
    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        results: Mapping[str, Tensor],
        steps: Sequence[Step],
        origins: Origins | None = None,
    ) -> None:
        """Each result is all of its storage, which may be an input's or another result's."""
        self.inputs = inputs
        self.results = results
        self.origins = origins
        needed = _needed(steps, {tensor.storage for tensor in results.values()})
        self.steps = [step for step in needed if not isinstance(step, Constant)]
        self.constants = {s.out.storage: s.values for s in needed if isinstance(s, Constant)}
        self._arena_bytes: dict[bool, int] = {}

    @functools.cached_property
    def flops(self) -> int:
        """Of the matrix products."""
        products = (step for step in self.steps if isinstance(step, Product))
        return sum(2 * step.out.size * step.reads[0].shape[-1] for step in products)

    @functools.cached_property
    def bytes_touched(self) -> int:
        """What the steps would read and write if none were fused."""
        tensors = [tensor for step in self.steps for tensor in (step.out, *step.reads)]
        return sum(t.size * ITEM_BYTES[t.dtype] for t in tensors or self.results.values())

    def plan(self, *, tiled: bool) -> Plan:
        inputs = [*(tensor.storage for tensor in self.inputs.values()), *self.constants]
        wanted = dict.fromkeys(tensor.storage for tensor in self.results.values())
        given = set(inputs)
        results = [storage for storage in wanted if storage not in given]
        tasks = fuse(self.steps, wanted)
        if tiled:
            uses = count_uses(tasks, wanted)
            tasks = tile(block(tasks, uses), uses)
        return Plan(tasks, inputs, results, *lay_out(tasks, inputs, results))

    def bytes_past(self, limit: int, *, tiled: bool) -> int | None:
        """The most memory that a run holds at once beyond its inputs, if that is over `limit`."""
        results = sum(tensor.storage.nbytes for tensor in self.results.values())
        if results + self._unshared_bytes <= limit:  # so most programs need not be planned for this
            return None
        if tiled not in self._arena_bytes:
            self._arena_bytes[tiled] = self.plan(tiled=tiled).arena_bytes
        peak = results + self._arena_bytes[tiled]
        return peak if peak > limit else None

    @functools.cached_property
    def _unshared_bytes(self) -> int:
        """Every step's result at once. A reduction's partial totals take under a byte a term."""
        partial = sum(aligned(s.reads[0].size) * 2 for s in self.steps if isinstance(s, Reduce))
        return partial + sum(aligned(step.out.storage.nbytes) for step in self.steps)
