"""Batch the queued calls to one stored op, by concatenating their rows.

A batch has a power of two of rows, so an op is planned for few shapes. A shape is planned in the
background once it has been needed a few times. Until then, smaller batches or single calls run.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from opserve.worker import jobs
from opserve.worker.executables import Compiled
from opserve.worker.runner import Runner
from opserve.worker.tasks import Steps, Task
from opserve_kernels.cache import Cache
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray, Spec
from opserve_kernels.errors import DeviceLostError

WANTS_BEFORE_PLANNING = 3
# Every call waits for all of its batch, so the calls' estimates may add up to no more than this.
_MOST_SECONDS = 2.0
_REMEMBERED_FAMILIES = 1024


@dataclass
class _Family:
    """The calls that have one structure, apart from their number of rows."""

    one_row: bytes  # that structure
    stacked: tuple[str, ...]  # the inputs that have rows
    structures: dict[int, bytes] = field(default_factory=dict)  # by the rows of a batch
    wants: Counter[int] = field(default_factory=Counter)
    most_rows: int = jobs.MAX_BATCH_ROWS
    is_checked: bool = False
    planning: Future[None] | None = None

    def structure(self, rows: int) -> bytes:
        if rows not in self.structures:
            graph, specs, uses = jobs.unpack_structure(self.one_row)
            for name in self.stacked:
                specs[name] = Spec(specs[name].dtype, (rows, *specs[name].shape[1:]))
            self.structures[rows] = jobs.pack_structure(graph, specs, uses)
        return self.structures[rows]


def _rows_of(task: Task) -> int:
    rows: int = task.job.rows[2]
    return rows


def _row_specs(program: Program, rows: int) -> dict[str, Spec] | None:
    """The dtype and shape of one row of each result, if they all have that many rows."""
    if all(result.shape[:1] == (rows,) for result in program.results.values()):
        return {name: Spec(t.dtype, t.shape[1:]) for name, t in program.results.items()}
    return None


class Batcher:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._executables = runner.executables
        # The bits of NumPy's matrix products depend on how many rows they have.
        self._is_on = runner.backend.name != "numpy"
        self._waiting: dict[Hashable, dict[Task, None]] = {}
        self._families: Cache[_Family] = Cache(_REMEMBERED_FAMILIES)

    def add(self, task: Task) -> None:
        if self._is_on:
            one_row, stacked, _ = task.job.rows
            shared = [array.tobytes() for name, array in task.inputs.items() if name not in stacked]
            task.batch_key = (one_row, stacked, *task.outputs, *shared)
            self._waiting.setdefault(task.batch_key, {})[task] = None

    def discard(self, task: Task) -> None:
        if task.batch_key is not None:
            del self._waiting[task.batch_key][task]
            if not self._waiting[task.batch_key]:
                del self._waiting[task.batch_key]
            task.batch_key = None

    def gather(self, first: Task, pause: HostArray) -> Task | None:
        """Make a batch of this task and matching queued ones, or return None to run it alone."""
        company = self._waiting[first.batch_key]
        self.discard(first)
        if not company or not (alone := self._executables.find(first.job.structure)):
            return None
        key = first.job.rows[:2]
        if (family := self._families.get(key)) is None:
            self._families.put(key, family := _Family(*key))
        most_rows = min(family.most_rows, int(_MOST_SECONDS / first.cost * _rows_of(first)))
        tasks = [first, *islice(company, most_rows)]
        waiting = sum(map(_rows_of, tasks))
        # The largest power of two that the calls fill, or else the next, with spare rows.
        rows = 1 << waiting.bit_length() >> 1
        rows = rows if len(_fill(tasks, rows)) > 1 else 2 * rows
        rows = min(rows, 1 << most_rows.bit_length() >> 1)
        is_largest = True
        while rows > _rows_of(first):
            if len(members := _fill(tasks, rows)) > 1:
                if compiled := self._executables.find(family.structure(rows)):
                    return self._batch(members, compiled, family, rows, pause)
                if is_largest:
                    self._want(family, rows, first, alone.program)
                is_largest = False
            rows //= 2
        return None

    def _want(self, family: _Family, rows: int, task: Task, alone: Program) -> None:
        if family.planning and family.planning.done():
            planning, family.planning = family.planning, None
            if isinstance(error := planning.exception(), DeviceLostError):
                raise error
        family.wants[rows] += 1
        if family.wants[rows] >= WANTS_BEFORE_PLANNING and family.planning is None:
            family.wants[rows] = 0
            attrs, row_specs = task.job.attrs, _row_specs(alone, _rows_of(task))
            family.planning = self._executables.in_background(
                "", "batch", lambda: self._plan(family, rows, attrs, row_specs)
            )

    def _plan(
        self, family: _Family, rows: int, attrs: bytes, row_specs: Mapping[str, Spec] | None
    ) -> None:
        """Plan a batch size, and check that the op can be batched.

        An input's first axis may equal the number of rows by chance, and would then clash with
        another axis once stacked. Trying two different numbers of rows is sure to reveal that.
        """
        most_rows, family.most_rows = family.most_rows, rows // 2  # until it has passed
        if not family.is_checked:
            probe = self._executables.lower(family.structure(rows + 1), attrs)
            family.is_checked = _row_specs(probe, rows + 1) == row_specs
        if family.is_checked:
            compiled = self._executables.compile(family.structure(rows), attrs)
            fits = compiled.held_bytes <= self._runner.budget.limit
            if fits and _row_specs(compiled.program, rows) == row_specs:
                family.most_rows = most_rows

    def _batch(
        self, members: list[Task], compiled: Compiled, family: _Family, rows: int, pause: HostArray
    ) -> Task:
        first = members[0]
        batch = Task(None, first.team, first.cost, first.job, {}, {})
        batch.members = members
        batch.steps = self._run(batch, compiled, family.stacked, rows, pause)
        for member in members:
            self.discard(member)
            member.leader = batch
        return batch

    def _run(
        self, batch: Task, compiled: Compiled, stacked: tuple[str, ...], rows: int, pause: HostArray
    ) -> Steps[jobs.Answer]:
        """Run a batch on copies of the inputs, since a cancelled member frees its memory."""
        members = list(batch.members or ())
        inputs = {}
        for name, array in members[0].inputs.items():
            parts = [member.inputs[name] for member in members] if name in stacked else [array]
            inputs[name] = np.concatenate(parts)
            if inputs[name].size < (size := compiled.program.inputs[name].size):
                inputs[name] = np.resize(inputs[name], size)  # spare rows repeat real ones
        results = {name: compiled.program.results[name] for name in members[0].outputs}
        outputs = {name: np.empty(t.size, NUMPY_DTYPES[t.dtype]) for name, t in results.items()}
        yield from self._runner.compute(batch, compiled, inputs, outputs, pause)
        row = 0
        for member in members:
            for name, own in member.outputs.items() if not member.is_over else ():
                own[:] = outputs[name][row * (outputs[name].size // rows) :][: own.size]
            row += _rows_of(member)
        return jobs.Answer(batch=len(members))


def _fill(tasks: list[Task], rows: int) -> list[Task]:
    """The tasks that fit, in order, or none if over a quarter of the rows would be padding."""
    members, room = [], rows
    for task in tasks:
        if _rows_of(task) <= room:
            members.append(task)
            room -= _rows_of(task)
    return members if 4 * room <= rows else []
