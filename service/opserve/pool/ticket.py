"""A job on its way through the pool."""

import asyncio
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from opserve.memory import Arena
from opserve.worker.jobs import LEAST_COST, Answer, Job
from opserve.worker.link import Place

_NUMBERS = count()


class Placement(NamedTuple):
    device: str = "auto"
    incarnation: str | None = None  # only this worker will do, and only until it restarts


class Outcome(NamedTuple):
    answer: Answer
    device: str = ""
    backend: str = ""
    seconds: float = 0  # from joining the queue to the answer


@dataclass(eq=False)
class Ticket:
    job: Job
    placement: Placement
    team: str = ""  # the name of the team whose turn it uses
    arena: Arena | None = None  # which holds its tensors
    inputs: Mapping[str, Place] = field(default_factory=dict)
    outputs: Mapping[str, Place] = field(default_factory=dict)
    cost: float = LEAST_COST  # an estimate, in seconds
    workers_lost: int = 0
    suspect_node: str | None = None  # where it lost one
    queue: Hashable = None  # the key of the queue that it joined at its worker

    def __post_init__(self) -> None:
        self.number = next(_NUMBERS)
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._created = time.perf_counter()

    def finish(self, answer: Answer, device: str = "", backend: str = "") -> None:
        if not self.outcome.done():
            seconds = time.perf_counter() - self._created
            self.outcome.set_result(Outcome(answer, device, backend, seconds))

    def fail(self, code: str, detail: str) -> None:
        self.finish(Answer((code, detail, {})))
