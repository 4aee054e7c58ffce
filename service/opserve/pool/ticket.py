"""A job on its way through the pool, and the fair queue that it waits in."""

import asyncio
import heapq
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from opserve.memory import Arena
from opserve.worker.jobs import Answer, Job
from opserve.worker.link import Place

LEAST_COST = 5e-5


class Placement(NamedTuple):
    device: str = "auto"
    incarnation: str | None = None  # only this worker will do, and only in this life


class Outcome(NamedTuple):
    answer: Answer
    device: str = ""
    backend: str = ""
    seconds: float = 0  # from joining the queue to the answer


@dataclass(eq=False)
class Ticket:
    job: Job
    placement: Placement
    arena: Arena
    owner: str
    inputs: Mapping[str, Place] = field(default_factory=dict)
    outputs: Mapping[str, Place] = field(default_factory=dict)
    cost: float = LEAST_COST  # an estimate, in seconds
    workers_lost: int = 0
    suspect_node: str | None = None  # where it lost one

    def __post_init__(self) -> None:
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.stop_flag = self.arena.take(1)
        self.stop_flag.view[0] = 0
        self._created = time.perf_counter()

    def finish(self, answer: Answer, device: str = "", backend: str = "") -> None:
        if not self.outcome.done():
            seconds = time.perf_counter() - self._created
            self.outcome.set_result(Outcome(answer, device, backend, seconds))

    def fail(self, code: str, detail: str) -> None:
        self.finish(Answer((code, detail, {})))


class FairQueue:
    """Self-clocked fair queueing (Golestani, 1994). Each API key's calls of each order of size make
    a flow, and flows get equal time. So a small call waits for one call of a large flood."""

    def __init__(self) -> None:
        self.cost = 0.0
        self._heap: list[tuple[float, int, Ticket]] = []
        self._clock = 0.0
        self._last_finish: dict[Hashable, float] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._heap)

    def push(self, ticket: Ticket) -> None:
        flow = ticket.owner, int(ticket.cost / LEAST_COST).bit_length() // 3
        finish = max(self._clock, self._last_finish.get(flow, 0)) + ticket.cost
        self._last_finish[flow] = finish
        self.cost += ticket.cost
        heapq.heappush(self._heap, (finish, next(self._arrivals), ticket))

    def pop(self) -> Ticket:
        self._clock, _, ticket = heapq.heappop(self._heap)
        self._account_for(ticket)
        return ticket

    def discard(self, ticket: Ticket) -> None:
        rest = [entry for entry in self._heap if entry[2] is not ticket]
        if len(rest) < len(self._heap):
            heapq.heapify(rest)
            self._heap = rest
            self._account_for(ticket)

    def _account_for(self, removed: Ticket) -> None:
        self.cost -= removed.cost
        if not self._heap:
            self.cost = self._clock = 0
            self._last_finish.clear()
