"""Decide where each value lives, and when it is freed."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opserve_kernels.graph.fuse import Launch, Task
from opserve_kernels.steps import Tensor


class Write(NamedTuple):
    id: int
    home: int  # the id of the last value that lives in the same memory
    dtype: str
    size: int


class Plan(NamedTuple):
    tasks: Sequence[Task]
    writes: Sequence[Sequence[Write]]  # for each task, the values that it makes
    frees: Sequence[Sequence[int]]  # after each task, the values that are done with
    streamed: frozenset[int]  # values that one kernel touches, once per element, and nothing else


def _results(task: Task) -> tuple[Tensor, ...]:
    return task.writes if isinstance(task, Launch) else (task.out,)


def make_plan(tasks: Sequence[Task], wanted: set[int]) -> Plan:
    """A kernel overwrites an intermediate that it is the last to read. A chain of any length then
    lives in the memory of its final result."""
    last_use = {tensor.id: index for index, task in enumerate(tasks) for tensor in task.reads}
    homes = {tensor.id: tensor.id for task in tasks for tensor in _results(task)}
    frees: list[list[int]] = [[] for _ in tasks]
    for index, task in reversed(list(enumerate(tasks))):
        dying = {t.id: t for t in task.reads if last_use[t.id] == index and t.id not in wanted}
        frees[index] = list(dying)
        if isinstance(task, Launch):
            spare = [t for t in dying.values() if t.id in homes and t.size == task.size]
            for result in task.writes:
                reused = next((t for t in spare if t.dtype == result.dtype), None)
                if reused is not None:
                    spare.remove(reused)
                    homes[reused.id] = homes[result.id]
    touches = Counter(
        homes.get(t.id, t.id) for task in tasks for t in (*task.reads, *_results(task))
    )
    streamed = frozenset(
        tensor.id
        for task in tasks
        if isinstance(task, Launch)
        for tensor in (*task.reads, *task.writes)
        if tensor.size == task.size and touches[tensor.id] == 1
    )
    made = [[Write(t.id, homes[t.id], t.dtype, t.size) for t in _results(task)] for task in tasks]
    return Plan(tasks, made, frees, streamed)
