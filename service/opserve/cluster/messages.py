"""What a front end, its relay, the keeper and the workers tell each other."""

from collections.abc import Mapping
from typing import NamedTuple

from opserve.pool.handle import State
from opserve.worker.jobs import Answer, Hello, Usage
from opserve_kernels.ops.recipe import Recipe


class Plan(NamedTuple):
    """The settings that shape the pool. The front end that starts it decides them."""

    device: str
    cpu_backend: str | None
    cpu_workers: int | None
    threads: int | None
    max_workspace_bytes: int | None
    max_result_bytes: int
    state_dir: str | None
    plugins: tuple[Recipe, ...] = ()  # with no descriptions, which may differ between front ends


class Heartbeat(NamedTuple):
    incarnation: str
    usage: Usage = Usage()
    busy_seconds: Mapping[str, float] = {}  # by front end: the age of its oldest unanswered job
    has_worked: bool = False


class Status(NamedTuple):
    id: str
    device: str
    state: State = "starting"
    hello: Hello | None = None
    node: str = ""
    heartbeat: Heartbeat | None = None  # only while it is ready
    restarts: int = 0
    reason: str = ""  # why it last ended


# From a front end to its relay. A lane carries jobs to one worker, until that restarts.


class Open(NamedTuple):
    lane: int
    worker: str
    incarnation: str
    sender: str  # tells this front end's jobs from the others'


class Route(NamedTuple):
    """Says where the order that follows it goes."""

    lane: int


class Stop(NamedTuple):
    lane: int
    job: int


class Close(NamedTuple):
    lane: int


class Ask(NamedTuple):
    """Call one of the keeper's methods."""

    number: int
    method: str
    arguments: tuple[object, ...]


# From a relay to its front end.


class Joined(NamedTuple):
    cluster: str
    secret: bytes
    plan: Plan


class NotJoined(NamedTuple):
    reason: str
    is_refusal: bool = False  # waiting will not cure it


class Opened(NamedTuple):
    lane: int


class Answered(NamedTuple):
    lane: int
    job: int
    answer: Answer


class Closed(NamedTuple):
    """The relay will never again touch the memory of this lane's jobs."""

    lane: int


class Told(NamedTuple):
    number: int
    value: object
    has_failed: bool = False
