"""Merge elementwise steps into kernels that pass over memory once."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opserve_kernels.formula.kernel import Kernel, Layout, Operand, Stage, broadcast_layout
from opserve_kernels.steps import CheckIndices, Map, Matmul, Parameter, Reduce, Step, Tensor

# These bound a kernel's compile time, its arguments (4 KiB on a GPU) and the arrays it reads.
MAX_STAGES = 16
MAX_STREAMS = 10
# A full kernel may end this many stages early, which is enough not to end inside an op.
_MOST_SHED = 2


class Read(NamedTuple):
    id: int
    layout: Layout | None  # None: dense


class Launch(NamedTuple):
    kernel: Kernel
    size: int
    sources: tuple[Read | Parameter, ...]  # one for each of the kernel's operands
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


Task = Launch | Matmul | Reduce | CheckIndices


class _Group:
    """Maps over the same number of elements. Their shapes may differ, since a flat index means the
    same to each, and a broadcast operand carries its own layout."""

    def __init__(self, maps: Sequence[Map] = ()) -> None:
        self.maps: dict[int, Map] = {}
        self.reads: dict[int, Tensor] = {}
        self.streams: set[Read | Parameter] = set()
        for step in maps:
            self.add(step)

    def has_room(self, step: Map) -> bool:
        streams = self.streams | self._streams_of(step)
        return len(self.maps) < MAX_STAGES and len(streams) <= MAX_STREAMS

    def _streams_of(self, step: Map) -> set[Read | Parameter]:
        return {_source(t, step.out) for t in step.reads if t.id not in self.maps}

    def add(self, step: Map) -> None:
        self.streams |= self._streams_of(step)
        self.reads.update((t.id, t) for t in step.reads if t.id not in self.maps)
        self.maps[step.out.id] = step

    def split_before(self, step: Map, uses: Counter[int]) -> tuple["_Group", "_Group"]:
        """A group to finish and one with room for `step`, cut where the fewest bytes are stored.
        A cut between a mask and its use would cost a long chain memory that a short one saves."""
        maps = list(self.maps.values())
        late = range(len(maps), max(len(maps) - _MOST_SHED - 1, 0), -1)
        cut = min(
            (cut for cut in late if _Group(maps[cut:]).has_room(step)),
            key=lambda cut: sum(maps[i].out.spec.nbytes for i in _stored(maps[:cut], uses)),
        )
        return _Group(maps[:cut]), _Group(maps[cut:])

    def launch(self, uses: Counter[int]) -> Launch:
        maps = list(self.maps.values())
        operands: dict[Read | Parameter, Operand] = {}
        arguments = [[_source(argument, step.out) for argument in step.arguments] for step in maps]
        for source in (source for sources in arguments for source in sources):
            if isinstance(source, Parameter):
                operands[source] = Operand(source.kind, str(source.dtype))
            elif source.id not in self.maps:
                layout, dtype = source.layout, self.reads[source.id].dtype
                operands[source] = (
                    Operand("broadcast", dtype, len(layout)) if layout else Operand("dense", dtype)
                )
        values = [*operands, *(Read(step.out.id, None) for step in maps)]
        number = {value: index for index, value in enumerate(values)}
        stages = tuple(
            Stage(step.formula, tuple(number[source] for source in sources), step.out.dtype)
            for step, sources in zip(maps, arguments, strict=True)
        )
        stored = _stored(maps, uses)
        return Launch(
            Kernel(tuple(operands.values()), stages, tuple(stored)),
            maps[0].out.size,
            tuple(operands),
            tuple(self.reads.values()),
            tuple(maps[i].out for i in stored),
        )


def _stored(maps: Sequence[Map], uses: Counter[int]) -> list[int]:
    """The positions of the maps whose results are used outside them."""
    used_inside = Counter(tensor.id for step in maps for tensor in step.reads)
    return [i for i, step in enumerate(maps) if uses[step.out.id] > used_inside[step.out.id]]


def _source(argument: Tensor | Parameter, out: Tensor) -> Read | Parameter:
    if isinstance(argument, Parameter):
        return argument
    dense = argument.size == out.size
    return Read(argument.id, None if dense else broadcast_layout(argument.shape, out.shape))


def fuse(steps: Sequence[Step], wanted: set[int]) -> list[Task]:
    """One group per size stays open until it is full or a step outside it needs its values.
    Open groups therefore read only finished tasks, and may be finished in any order."""
    uses = Counter(wanted) + Counter(tensor.id for step in steps for tensor in step.reads)
    tasks: list[Task] = []
    open_groups: dict[int, _Group] = {}

    def finish(size: int) -> None:
        tasks.append(open_groups.pop(size).launch(uses))

    for step in steps:
        own_size = step.out.size if isinstance(step, Map) else None
        for tensor in step.reads:
            group = open_groups.get(tensor.size)
            if group and tensor.id in group.maps and tensor.size != own_size:
                finish(tensor.size)
        if isinstance(step, Map):
            size = step.out.size
            if not open_groups.setdefault(size, _Group()).has_room(step):
                full, open_groups[size] = open_groups[size].split_before(step, uses)
                tasks.append(full.launch(uses))
            open_groups[size].add(step)
        else:
            tasks.append(step)
    for size in list(open_groups):
        finish(size)
    return tasks
