"""The order in which a worker's tasks get their turns."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import Generic, TypeVar

from opserve.protocol.jobs import Run, size_class
from opserve.worker.tasks import Task

K = TypeVar("K")

_NOT_COMPUTING = -1  # a size class for jobs that compute nothing, so they never wait


class _Shares(Generic[K]):
    """Start-time fair queueing (Goyal and others, 1996), by the time that was really used. The key
    that has used the least goes next, and one that was idle gets no credit for that."""

    def __init__(self) -> None:
        self.used: defaultdict[K, float] = defaultdict(float)
        self._clock = 0.0

    def pick(self, waiting: Collection[K]) -> K:
        used = self.used
        key = min(waiting, key=used.__getitem__)
        used[key] = self._clock = max(used[key], self._clock)
        return key

    def charge(self, key: K, seconds: float) -> None:
        self.used[key] = max(self.used[key], self._clock) + seconds


class FairQueue:
    """Teams get equal time, and so does each size class of one team's tasks. Within a class, tasks
    go in the order that they came. A task that outlasts its estimate moves to a larger class."""

    def __init__(self) -> None:
        self.teams: dict[str, dict[int, OrderedDict[Task, None]]] = {}  # only those that wait
        self._by_team: _Shares[str] = _Shares()
        self._by_class: defaultdict[str, _Shares[int]] = defaultdict(_Shares)

    def push(self, task: Task, *, keeps_place: bool = False) -> None:
        """Queue a task. With `keeps_place`, a paused task stays first in its class."""
        task.flow = _class_of(task)
        flows = self.teams.setdefault(task.team, {})
        if (flow := flows.get(task.flow)) is None:
            flow = flows[task.flow] = OrderedDict()
        flow[task] = None
        if keeps_place:
            flow.move_to_end(task, last=False)

    def pop(self) -> Task:
        team = self._by_team.pick(self.teams)
        flows = self.teams[team]
        task = next(iter(flows[self._by_class[team].pick(flows)]))
        self.discard(task)
        return task

    def discard(self, task: Task) -> None:
        if task.flow is None:
            return
        flows = self.teams[task.team]
        del flows[task.flow][task]
        if not flows[task.flow]:
            del flows[task.flow]
            if not flows:
                del self.teams[task.team]
        task.flow = None

    def has_rivals(self, task: Task) -> bool:
        """Whether a waiting task could go ahead of this one. Those of its own class cannot."""
        own = task.team, _class_of(task)
        return any((team, flow) != own for team, flows in self.teams.items() for flow in flows)

    def charge(self, task: Task, seconds: float) -> None:
        self._by_team.charge(task.team, seconds)
        self._by_class[task.team].charge(_class_of(task), seconds)


def _class_of(task: Task) -> int:
    return size_class(max(task.cost, task.seconds)) if type(task.job) is Run else _NOT_COMPUTING
