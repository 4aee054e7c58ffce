"""Save live workspaces to the state folder, within --max-stored-bytes."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.store.store import Store
from opserve.teams import Teams
from opserve.worker import jobs
from opserve.workspaces import ids
from opserve.workspaces.homes import on_disk
from opserve.workspaces.saved import SavedWorkspaces

logger = logging.getLogger(__name__)


class Disk:
    def __init__(self, pool: Pool, teams: Teams, store: Store) -> None:
        self._pool = pool
        self._teams = teams
        self._store = store

    def owner_of(self, identity: jobs.Identity) -> str:
        """Its `Team.owner`, or "" if it belongs to no present team."""
        return next((t.owner for t in self._teams.all() if ids.belongs_to(identity, t.owner)), "")

    def bytes_by_owner(self) -> Counter[str]:
        """This blocks."""
        held: Counter[str] = Counter()
        if self._pool.state_dir:
            saved = SavedWorkspaces(self._pool.state_dir)
            for record in saved.readable_records():
                held[self.owner_of(record.identity)] += saved.counted_bytes(record)
        return held

    async def save(
        self, workspace_id: str, send: Callable[[int], Awaitable[jobs.Answer]]
    ) -> jobs.Answer:
        """`send` gives a worker some room to save in. If that is too little, it asks for more."""
        answer = await send(0)
        while answer.is_stale:
            async with self._room_for(workspace_id, answer.found):
                answer = await send(answer.found)
        return answer

    async def park(self, worker: WorkerHandle, identity: jobs.Identity) -> None:
        """Move a workspace from its worker to the disk."""

        async def send(room: int) -> jobs.Answer:
            job = jobs.Park(jobs.Access(identity.id, ""), room)
            ticket = Ticket(job, Placement(incarnation=worker.incarnation), identity.team)
            return (await self._pool.run(ticket)).answer

        await self.save(identity.id, send)
        worker.expect_workspaces(-1)
        logger.info("the workspace %s has moved to disk until its next request", identity.id)

    @contextlib.asynccontextmanager
    async def _room_for(self, workspace_id: str, nbytes: int) -> AsyncIterator[None]:
        assert self._pool.state_dir is not None
        saved = SavedWorkspaces(self._pool.state_dir)
        mark = await on_disk(saved.reserve, workspace_id, nbytes)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(mark.unlink)
