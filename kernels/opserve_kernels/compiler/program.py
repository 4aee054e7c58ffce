"""A program is the steps that some results need. Its plan is how a back end runs them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opserve_kernels.compiler import updates
from opserve_kernels.compiler.block import block
from opserve_kernels.compiler.fuse import fuse
from opserve_kernels.compiler.join import chain, side_by_side
from opserve_kernels.compiler.memory import ARENA, Place, aligned, lay_out
from opserve_kernels.compiler.narrowing import added_bytes, spelled_out
from opserve_kernels.compiler.tasks import Task, reads_of
from opserve_kernels.compiler.tile import count_uses, tile
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.origins import Origins
from opserve_kernels.ir.steps import Alias, Attend, Check, Constant, Product, Reduce, Step
from opserve_kernels.ir.tensor import Storage, Tensor


class Plan(NamedTuple):
    tasks: Sequence[Task]
    inputs: Sequence[Storage]  # and then the constants, in the slots after the arena's
    results: Sequence[Storage]  # those that the tasks write, in the slots after the inputs'
    places: Mapping[Storage, Place]
    arena_bytes: int
    # The results that a run may write over inputs, each with its input. Only the tasks from
    # `first_update` on write them, and none of those tasks is a check.
    overwrites: Mapping[Storage, Storage] = {}
    first_update: int | None = None
    has_late_results: bool = False  # whether those tasks make other results too


def _needed(steps: Sequence[Step], wanted: set[Storage]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if isinstance(step, Alias) or step.out.storage not in wanted:
            continue
        if step.out.size or isinstance(step, Check):
            kept.append(step)
            for tensor in step.reads:
                wanted.add(tensor.storage)
    return kept[::-1]


def _held_for_updates(plan: Plan) -> int:
    """The bytes of the arena that the late tasks read, which is all that making them late costs."""
    read = {storage for task in plan.tasks[plan.first_update :] for storage in reads_of(task)}
    return sum(aligned(storage.nbytes) for storage in read if plan.places[storage].slot == ARENA)


class Style(NamedTuple):
    """The plans that a back end runs."""

    tiled: bool = False  # whether tasks may be `Tiled` and `Blocked`, for a CPU's caches
    joined: bool = False  # whether passes are joined into few launches, for a GPU
    maps_in_place: bool = False  # whether a map may overwrite an input, as `WriteRows` always may


class Program:
    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        results: Mapping[str, Tensor],
        steps: Sequence[Step],
        origins: Origins | None = None,
        replaces: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Each result is all of its storage, which may be an input's or another result's.
        `replaces` has results that are only kept, each with the input whose place it will take."""
        self.inputs = inputs
        self.results = results
        self.origins = origins
        self._replaces = dict(replaces)
        needed = _needed(steps, {tensor.storage for tensor in results.values()})
        self.steps = [step for step in needed if not isinstance(step, Constant)]
        self.constants = {s.out.storage: s.values for s in needed if isinstance(s, Constant)}
        self._judged: dict[Style, Plan] = {}  # what `bytes_past` has planned

    @functools.cached_property
    def flops(self) -> int:
        """Of the matrix products. Attention's are counted as if every sequence were the longest."""
        return sum(step.flops for step in self.steps if isinstance(step, Product | Attend))

    @functools.cached_property
    def bytes_touched(self) -> int:
        """What the steps would read and write if none were fused."""
        tensors = [tensor for step in self.steps for tensor in (step.out, *step.reads)]
        return sum(t.size * ITEM_BYTES[t.dtype] for t in tensors or self.results.values())

    def plan(self, *, tiled: bool, joined: bool = False) -> Plan:
        return self._plan(self.steps, (), (), {}, Style(tiled, joined))

    def plan_in_place(self, style: Style) -> Plan:
        """A plan that overwrites inputs, if that takes less memory than `plan`. It may not, since
        all that the updates read has to be held until they run."""
        if judged := self._judged.get(style):
            return judged
        tiled, joined, with_maps = style
        replaced = updates.replaced_inputs(self.inputs, self.results, self._replaces)
        appends = updates.appends(self.steps, replaced) if replaced else set()
        replaced = {new: old for new, old in replaced.items() if with_maps or new in appends}
        if sum(result.nbytes for result in replaced) < updates.LEAST_SAVED_BYTES:
            return self.plan(tiled=tiled, joined=joined)
        others = {tensor.storage for tensor in self.results.values()}.difference(replaced)
        steps, maps = updates.split(self.steps, others)
        steps, appending = updates.split_at(steps, appends) if appends else (steps, [])
        in_place = self._plan(steps, appending, maps, replaced, style)
        saved = sum(result.nbytes for result in in_place.overwrites)
        if min(in_place.arena_bytes, _held_for_updates(in_place)) < saved:
            return in_place  # the other plan, which takes as long to make, cannot be smaller
        copying, net_bytes = self.plan(tiled=tiled, joined=joined), in_place.arena_bytes - saved
        return in_place if in_place.overwrites and net_bytes < copying.arena_bytes else copying

    def _plan(
        self,
        steps: Sequence[Step],
        append_steps: Sequence[Step],
        update_steps: Sequence[Step],
        replaced: Mapping[Storage, Storage],
        style: Style,
    ) -> Plan:
        inputs = [*(tensor.storage for tensor in self.inputs.values()), *self.constants]
        wanted = dict.fromkeys(tensor.storage for tensor in self.results.values())
        given = set(inputs)
        results = [storage for storage in wanted if storage not in given]
        maps = self._tasks(update_steps, wanted, (), style._replace(tiled=False))
        appending = self._tasks(append_steps, wanted, maps, style)
        late = appending + maps
        early = self._tasks(steps, wanted, late, style)
        tasks, overwrites = early + late, updates.overwrites(appending, maps, replaced)
        places, arena_bytes = lay_out(tasks, inputs, results, overwrites)
        made_late = {step.out.storage for step in append_steps}.difference(replaced)
        when = len(early) if late else None, not made_late.isdisjoint(wanted)
        return Plan(tasks, inputs, results, places, arena_bytes, overwrites, *when)

    def _tasks(
        self, steps: Sequence[Step], wanted: Iterable[Storage], later: Sequence[Task], style: Style
    ) -> list[Task]:
        if not steps:
            return []
        read_later = [*wanted, *(storage for task in later for storage in reads_of(task))]
        tasks = fuse(steps if style.tiled else spelled_out(steps), read_later)
        if style.joined:
            kept = {self.results[name].storage for name in self._replaces}
            return side_by_side(chain(tasks), kept)
        if not style.tiled:
            return tasks
        uses = count_uses(tasks, read_later)
        return tile(block(tasks, uses), uses)

    def bytes_past(self, limit: int, style: Style) -> int | None:
        """The most memory that a run holds at once beyond its inputs, if that is over `limit`."""
        results = sum(tensor.storage.nbytes for tensor in self.results.values())
        if results + self._unshared_bytes <= limit:  # so most programs need not be planned for this
            return None
        plan = self._judged[style] = self.plan_in_place(style)
        if plan.overwrites and results + plan.arena_bytes > limit:  # its arena may be the larger
            plan = self.plan(tiled=style.tiled, joined=style.joined)
        peak = results + plan.arena_bytes
        return peak if peak > limit else None

    @functools.cached_property
    def _unshared_bytes(self) -> int:
        """Every step's result at once. A reduction's partial totals take under a byte a term."""
        partial = sum(aligned(s.reads[0].size) * 2 for s in self.steps if isinstance(s, Reduce))
        own = sum(aligned(step.out.storage.nbytes) + added_bytes(step) for step in self.steps)
        return partial + own
