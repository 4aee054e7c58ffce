"""A workspace while one request is using it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opserve.calls.caller import Caller
from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.worker import jobs
from opserve_kernels.dtypes import Spec


def summary(
    workspace_id: str, device: str, state: jobs.WorkspaceState, nbytes: int
) -> dict[str, Any]:
    saved = state.checkpoint_version
    return {
        "id": workspace_id,
        "device": device,
        "ttl": int(state.ttl) if state.ttl == int(state.ttl) else state.ttl,
        "version": state.version,
        "bytes": nbytes,
        **({} if saved is None else {"checkpoint_version": saved}),
    }


@dataclass
class OpenWorkspace:
    id: str
    worker: WorkerHandle
    placement: Placement
    pool: Pool
    caller: Caller
    teams: int  # how many teams share the worker's quota
    if_version: int | None = None
    state: jobs.WorkspaceState | None = None
    is_fresh: bool = False  # whether `state` came from the worker during this request

    @property
    def access(self) -> jobs.Access:
        layout = self.state.layout if self.state else None
        return jobs.Access(self.id, self.caller.request_id, self.if_version, layout, self.teams)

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

    async def ask(self, job: jobs.Job) -> None:
        self.update((await self.pool.run(self.ticket(job), self.caller.request_id)).answer)

    async def refresh(self) -> None:
        await self.ask(jobs.Describe(self.access))

    def description(self) -> dict[str, Any]:
        assert self.state is not None
        nbytes = sum(spec.nbytes for spec in self.tensors.values())
        tensors = {name: spec._asdict() for name, spec in self.tensors.items()}
        return {**summary(self.id, self.worker.device, self.state, nbytes), "tensors": tensors}
