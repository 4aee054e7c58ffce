"""Each team's limits on workspaces, over all workers: how many, and how many bytes."""

import contextlib
from collections.abc import AsyncIterator

from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ledger import NO_LIMIT
from opserve.pool.ticket import Ticket
from opserve.problems import ProblemError
from opserve.protocol import jobs
from opserve.protocol.ids import owner_tag
from opserve.state.workspace_records import WorkspaceRecord
from opserve.teams import Team
from opserve.turns import Turns
from opserve.workspaces.disk import Disk
from opserve.workspaces.opened import OpenWorkspace


class Limits:
    def __init__(self, pool: Pool, disk: Disk, most_workspaces: int) -> None:
        self._pool = pool
        self._disk = disk
        self._most_workspaces = most_workspaces
        self._turns = Turns()

    async def count(self, workspace_id: str, team: Team) -> None:
        """Count a workspace. Call this after it is made, or a recount would drop it as missing."""
        pool, most = self._pool, self._most_workspaces
        tag = owner_tag(team.owner, pool.secret)
        while (counted := await pool.claim_workspace(tag, workspace_id, most)) is not None:
            living = {listed.identity.id for _, listed in await self._in_memory(team)}
            if not counted:  # the ledger has forgotten them
                for older in living - {workspace_id}:
                    await pool.claim_workspace(tag, older, NO_LIMIT)
            elif living.issuperset(counted):
                raise self._too_many()
            else:
                await pool.release_workspaces(tag, list(set(counted) - living))

    async def _in_memory(self, team: Team) -> list[tuple[WorkerHandle, jobs.Listed]]:
        survey = jobs.ListWorkspaces(owner_tag(team.owner, self._pool.secret))
        answers = await self._pool.ask_every_worker(survey, team.name)
        return [(worker, listed) for worker, found in answers for listed in found]

    def _too_many(self) -> ProblemError:
        return ProblemError(
            "out_of_memory",
            f"workspaces: expected at most {self._most_workspaces} in memory for each API key "
            "(--max-workspaces), and this would be one more; delete one first",
        )

    async def make_room_to_load(self, record: WorkspaceRecord, team: Team) -> None:
        """At --max-workspaces, the team's longest idle workspace moves to disk in its place."""
        if record.is_clean or (snapshot := record.parked or record.checkpoint) is None:
            return  # what a stop saved was within the limits, and lowering them takes nothing away
        await self.check_bytes(team, snapshot.bytes)
        others = [pair for pair in await self._in_memory(team) if pair[1].identity.id != record.id]
        if len(others) >= self._most_workspaces:
            if not (movable := [pair for pair in others if not pair[1].identity.expires]):
                raise self._too_many()
            worker, idlest = max(movable, key=lambda pair: pair[1].idle_seconds)
            try:
                await self._disk.park(worker, idlest.identity)
            except ProblemError as problem:
                if problem.code == "out_of_memory":
                    raise self._too_many() from None
                if problem.code not in ("unknown_workspace", "workspace_lost"):  # gone already
                    raise

    async def check_bytes(self, team: Team, more: int = 0) -> None:
        if team.workspace_bytes is None:
            return
        tally = jobs.Tally(owner_tag(team.owner, self._pool.secret))
        answers = await self._pool.ask_every_worker(tally, team.name)
        if (total := more + sum(nbytes for _, nbytes in answers)) > team.workspace_bytes:
            raise ProblemError(
                "out_of_memory",
                f"workspace: expected this team's workspaces to hold at most "
                f"{team.workspace_bytes} bytes (its workspace_bytes in --keys-file), but they "
                f"would hold {total}",
            )

    def alone(self, team: Team) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold back a team's other growth, between a check of its room and the use of that."""
        return self._turns.alone(team.owner)

    async def room_to_roll_back(
        self, space: OpenWorkspace
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """A checkpoint may be larger than its workspace has since become."""
        if space.caller.team.workspace_bytes is not None:
            await space.refresh()
            assert space.state is not None
            held = sum(spec.nbytes for spec in space.tensors.values())
            if space.state.checkpoint_bytes > held:
                return self.room_for(space, space.state.checkpoint_bytes - held)
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def room_for(self, space: OpenWorkspace, growth: int) -> AsyncIterator[None]:
        """Reserve first and then add up, so that two front ends cannot both take the last bytes."""
        team = space.caller.team

        def reserve(nbytes: int) -> Ticket:
            return space.ticket(jobs.Reserve(space.id, nbytes))

        try:
            async with self._turns.alone(team.owner):
                await self._pool.run(reserve(growth))
                await self.check_bytes(team)
            yield
        except BaseException:
            self._pool.post(reserve(0))
            raise
