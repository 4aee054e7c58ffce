"""A workspace while one request is using it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opserve.caller import Caller
from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError
from opserve.protocol import jobs
from opserve_kernels.dtypes import Spec

MOST_MOVES = 3  # of a workspace during one request, which then stops following it


def summary(
    workspace_id: str, device: str, state: jobs.WorkspaceState, nbytes: int
) -> dict[str, Any]:
    saved = state.checkpoint_version
    return {
        "id": workspace_id,
        "device": device,
        "ttl": int(state.ttl) if state.ttl == int(state.ttl) else state.ttl,
        **({} if state.expires else {"expires": False}),
        "version": state.version,
        "bytes": nbytes,
        **({} if saved is None else {"checkpoint_version": saved}),
    }


@dataclass(eq=False)
class OpenWorkspace:
    id: str
    worker: WorkerHandle
    pool: Pool
    caller: Caller
    teams: int  # how many teams share the worker's quota
    owner: str  # the caller's tag
    find_again: Callable[[], Awaitable[WorkerHandle]]  # once it has left `worker`
    if_version: int | None = None
    state: jobs.WorkspaceState | None = None
    is_fresh: bool = False  # whether `state` came from the worker during this request
    moves: int = 0

    def __post_init__(self) -> None:
        self.placement = Placement(incarnation=self.worker.incarnation)

    @property
    def visit(self) -> jobs.Visit:
        layout = self.state.layout if self.state else None
        request_id = self.caller.request_id
        return jobs.Visit(self.id, request_id, self.if_version, layout, self.teams, self.owner)

    @property
    def tensors(self) -> Mapping[str, Spec]:
        return (self.state and self.state.tensors) or {}

    @property
    def version(self) -> int:
        return self.state.version if self.state else 0

    def update(self, answer: jobs.Answer) -> None:
        state = answer.workspace
        if state is not None and state.tensors is None and self.state is not None:
            state = state._replace(tensors=self.state.tensors)
        self.state, self.is_fresh = state, True

    def ticket(self, job: jobs.Job) -> Ticket:
        return Ticket(job, self.placement, self.caller.team.name)

    async def follow(self, problem: ProblemError) -> None:
        """If a job failed because the workspace had left its worker, find it. Otherwise raise."""
        if problem.code != "unknown_workspace" or self.moves == MOST_MOVES:
            raise problem
        self.moves += 1
        self.worker = await self.find_again()
        self.placement = Placement(incarnation=self.worker.incarnation)

    async def ask(self, job: jobs.Job) -> jobs.Answer:
        while True:
            try:
                answer = (await self.pool.run(self.ticket(job), self.caller.request_id)).answer
            except ProblemError as problem:
                await self.follow(problem)
            else:
                self.update(answer)
                return answer

    async def refresh(self) -> None:
        await self.ask(jobs.Describe(self.visit))

    def description(self) -> dict[str, Any]:
        assert self.state is not None
        nbytes = sum(spec.nbytes for spec in self.tensors.values())
        tensors = {name: spec._asdict() for name, spec in self.tensors.items()}
        return {**summary(self.id, self.worker.device, self.state, nbytes), "tensors": tensors}
