"""Merge maps and reductions into kernels that pass over memory once.

A step joins the open groups that make or read its operands element for element. A group closes when
some step needs one of its values in any other way. So open groups never depend on each other, any
two may merge, and running each group where its last step stood is a valid order.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from opserve_kernels.compiler.tasks import Access, Pass, Task
from opserve_kernels.dtypes import Shape
from opserve_kernels.ir.formula.expr import identity
from opserve_kernels.ir.formula.kernel import (
    COLUMN_BLOCK,
    ROW_BLOCK,
    Kernel,
    Operand,
    Reduction,
    Stage,
    conversion,
)
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.steps import Alias, Assemble, Constant, Map, Reduce, Step
from opserve_kernels.ir.tensor import Storage, Tensor, row_major, split_layout
from opserve_kernels.ir.views import region_of

# These bound a kernel's compile time, its arguments (4 KiB on a GPU) and the arrays it reads.
MAX_STAGES = 16
MAX_STREAMS = 10
# A cut before a step that reads two of a group's values would store both, so it may run over.
SPARE_STAGES = 4


class _Member(NamedTuple):
    turn: int
    step: Map | Reduce
    sources: Sequence[Access | Parameter]


def _geometry(step: Reduce) -> tuple[int, int]:
    """The columns of its source, and the rows in each total or 0 if it runs along the rows."""
    shape, axes = step.reads[0].shape, step.axes
    terms = math.prod(shape[axes.start : axes.stop])
    return (terms, 0) if axes.stop == len(shape) else (math.prod(shape[axes.stop :]), terms)


@functools.lru_cache(maxsize=256)
def _repeats(own: Shape, shape: Shape) -> int:
    """How many elements in a row share each value, when a tensor is broadcast to `shape`."""
    padded = (1,) * (len(shape) - len(own)) + own
    last = max((axis for axis, size in enumerate(padded) if size != 1), default=-1)
    return math.prod(shape[last + 1 :])


def _has_draws(step: Map) -> bool:
    return len(step.arguments) > len(step.reads) and "draws" in [
        argument.kind for argument in step.arguments if isinstance(argument, Parameter)
    ]


class _Group:
    """Steps over the same number of elements. Their shapes may differ, since a flat index means the
    same to each, and every operand carries its own layout."""

    def __init__(self, turn: int, step: Map | Reduce, per_row: Sequence[Tensor]) -> None:
        self.per_row: set[Access] = set()
        if isinstance(step, Map):
            shape, self.size, self.columns, self.terms = step.out.shape, step.out.size, 0, 0
            if per_row:
                self.columns = min([_repeats(tensor.shape, shape) for tensor in per_row])
                self.per_row = {Access.of(tensor, shape) for tensor in per_row}
            sources = [Access.of(a, shape) if isinstance(a, Tensor) else a for a in step.arguments]
            self.has_draws = _has_draws(step)
        else:
            self.size, (self.columns, self.terms) = step.reads[0].size, _geometry(step)
            sources, self.has_draws = [Access.of(step.reads[0])], False
        self.members = [_Member(turn, step, sources)]
        self.made = {step.out.storage}
        self.streams = {source for source in sources if isinstance(source, Access)}
        self.is_open = True

    def absorb(self, other: "_Group", spare: int) -> bool:
        """Take in another group's steps, if one kernel can do them all."""
        columns = self.columns or other.columns
        if (
            len(self.made) + len(other.made) > MAX_STAGES + spare
            or other.columns not in (0, columns)
            or (self.terms and other.terms and self.terms != other.terms)
            # Random draws come four at a time, so they cannot start afresh at each row.
            or (columns and (self.has_draws or other.has_draws))
        ):
            return False
        made = self.made | other.made
        streams = {access for access in self.streams | other.streams if access.storage not in made}
        if len(streams) > MAX_STREAMS or (
            columns and None in [split_layout(access.layout, columns) for access in streams]
        ):
            return False
        self.members += other.members
        self.per_row |= other.per_row
        self.made, self.streams, self.columns = made, streams, columns
        self.terms, self.has_draws = self.terms or other.terms, self.has_draws or other.has_draws
        other.is_open = False
        return True

    def finish(self, uses: Counter[Storage]) -> tuple[int, Pass]:
        members, inside = sorted(self.members), dict.fromkeys(self.made, 0)
        operands: dict[Access | Parameter, int] = {}
        for member in members:
            for source in member.sources:
                if isinstance(source, Access) and source.storage in inside:
                    inside[source.storage] += 1
                else:
                    operands.setdefault(source, len(operands))
        numbers: dict[object, int] = {}  # of the stages, by their storages
        stages: list[Stage] = []
        stored, results, reductions, totals = [], [], [], []
        for _, step, sources in members:
            arguments = tuple([operands[s] if s in operands else numbers[s[0]] for s in sources])
            storage = step.out.storage
            if isinstance(step, Reduce):
                reductions.append(Reduction(step.reducer, not _geometry(step)[1], arguments[0]))
                totals.append(storage)
                continue
            if uses[storage] > inside[storage]:
                stored.append(len(stages))
                results.append(Access.of(step.out))
            numbers[storage] = len(operands) + len(stages)
            stages.append(_stage(step.formula, arguments, step.out.dtype))
        kernel = Kernel(
            *(tuple(map(_operand, operands)), tuple(stages), tuple(stored), tuple(reductions)),
            total_dtypes=tuple([total.dtype for total in totals]),
            per_row=tuple(sorted([operands[a] for a in self.per_row if a in operands])),
        )
        arrays = tuple(operands), tuple(results), tuple(totals)
        return members[-1].turn, Pass(_shared(kernel), self.size, *arrays, self.columns, self.terms)


# Plans for many shapes are kept at once. Sharing their equal parts keeps them small, and spares
# the garbage collector.
_stage = functools.lru_cache(maxsize=4096)(Stage)
_operand_of_kind = functools.cache(Operand)


@functools.lru_cache(maxsize=1024)
def _shared(kernel: Kernel) -> Kernel:
    return kernel


def _operand(source: Access | Parameter) -> Operand:
    if isinstance(source, Access):
        return _operand_of_kind("tensor", source.storage.dtype)
    return _operand_of_kind(source.kind, str(source.dtype))


def _copies(step: Assemble) -> Iterator[Pass]:
    out = step.out
    if sum(part.size for part in step.reads) < out.size:
        zero = Parameter("scalar", "int32", 0, lambda _: 0)
        kernel = Kernel((_operand(zero),), (Stage(identity, (0,), out.dtype),), (0,))
        yield Pass(kernel, out.size, (zero,), (Access.of(out),))
    for part, region in zip(step.reads, step.regions, strict=True):
        if part.size:
            accesses = (Access.of(part),), (Access.of(region_of(out, region)),)
            yield Pass(conversion(part.dtype, out.dtype), part.size, *accesses)


class _Fuser:
    def __init__(self, uses: Counter[Storage]) -> None:
        self._uses = uses
        self._turns = itertools.count()
        self._new_ids = itertools.count(-1, -1)
        self._tasks: list[tuple[int, Task]] = []
        self._makers: dict[Storage, _Group] = {}
        self._readers: dict[Storage, _Group] = {}
        self._totals: set[Storage] = set()
        self._row_values: set[Storage] = set()  # totals along rows, and what is made of them
        # The rest of a long reduction waits until its result is used, so that the passes round its
        # first part stay together.
        self._postponed: dict[Storage, Reduce] = {}

    def add(self, step: Step) -> None:
        for tensor in step.reads if self._postponed else ():
            self._finish_reduction(tensor.storage)
        if isinstance(step, Map):
            self._join(step, [t for t in step.reads if t.shape == step.out.shape and t.is_whole])
        elif isinstance(step, Reduce):
            first = self._first_part(step)
            self._totals.add(first.out.storage)
            self._join(first, [t for t in step.reads if t.is_whole])
        elif not isinstance(step, Alias | Constant):
            for tensor in step.reads:
                self._close(self._makers.get(tensor.storage))
            tasks = _copies(step) if isinstance(step, Assemble) else [step]
            self._tasks += [(next(self._turns), task) for task in tasks]

    def tasks(self) -> list[Task]:
        for storage in list(self._postponed):
            self._finish_reduction(storage)
        for group in self._makers.values():
            self._close(group)
        return [task for _, task in sorted(self._tasks, key=lambda entry: entry[0])]

    def _first_part(self, step: Reduce) -> Reduce:
        """One pass reduces only within blocks. Their totals are the terms of another."""
        columns, terms = _geometry(step)
        blocks = -(-terms // COLUMN_BLOCK) if terms else -(-columns // ROW_BLOCK)
        if blocks == 1:
            return step
        out = step.out
        shape = (out.size // columns, blocks, columns) if terms else (out.size, blocks)
        storage = Storage(next(self._new_ids), out.dtype, out.size * blocks)
        totals = Tensor(storage.id, out.dtype, shape, storage.size, storage, row_major(shape))
        self._postponed[out.storage] = Reduce(out, (totals,), step.reducer, range(1, 2))
        return step._replace(out=totals)

    def _finish_reduction(self, storage: Storage) -> None:
        while rest := self._postponed.pop(storage, None):
            self.add(rest)

    def _join(self, step: Map | Reduce, aligned: Sequence[Tensor]) -> None:
        """`aligned` are the tensors that the step reads element for element."""
        makers = []
        for tensor in step.reads:
            if (maker := self._makers.get(tensor.storage)) and maker.is_open:
                if tensor in aligned and tensor.storage not in self._totals:
                    makers.append(maker)
                else:
                    self._close(maker)
        group = _Group(next(self._turns), step, self._per_row_operands(step))
        for maker in sorted(makers, key=_length) if len(makers) > 1 else makers:
            if maker.is_open and not group.absorb(maker, SPARE_STAGES * (makers.count(maker) > 1)):
                self._close(maker)
        readers = self._readers
        for tensor in aligned:
            if (reader := readers.get(tensor.storage)) and reader.is_open:
                group.absorb(reader, 0)
        for storage in group.made:
            self._makers[storage] = group
        if len(group.made) > 1:  # it takes the place of the groups that it has absorbed
            for storage, _, _ in group.streams:
                if (reader := readers.get(storage)) and not group.made.isdisjoint(reader.made):
                    readers[storage] = group
        for tensor in aligned:
            readers[tensor.storage] = group

    def _per_row_operands(self, step: Map | Reduce) -> list[Tensor]:
        """The values such as a row's mean that a map spreads along the row. Its kernel holds them
        in registers. They are known by their origin, which unlike a stride is the same for any
        shape."""
        if isinstance(step, Reduce):
            if not _geometry(step)[1]:
                self._row_values.add(step.out.storage)
            return []
        known = [tensor for tensor in step.reads if tensor.storage in self._row_values]
        if not known:
            return []
        if step.out.shape in [tensor.shape for tensor in known]:
            self._row_values.add(step.out.storage)
        if _has_draws(step):
            return []
        return [t for t in known if t.shape[-1:] == (1,) and step.out.shape[-1] > 1]

    def _close(self, group: _Group | None) -> None:
        if group and group.is_open:
            group.is_open = False
            self._tasks.append(group.finish(self._uses))


def _length(group: _Group) -> int:
    return len(group.members)


def fuse(steps: Sequence[Step], wanted: Collection[Storage]) -> list[Task]:
    fuser = _Fuser(Counter([*wanted, *(tensor.storage for step in steps for tensor in step.reads)]))
    for step in steps:
        fuser.add(step)
    return fuser.tasks()
