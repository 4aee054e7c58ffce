"""Save live workspaces to the state folder, within --max-stored-bytes."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.protocol import ids, jobs
from opserve.state.saved_workspaces import SavedWorkspaces
from opserve.store.store import Store
from opserve.teams import Teams
from opserve.workspaces.homes import on_disk

logger = logging.getLogger(__name__)


class Disk:
    def __init__(self, pool: Pool, teams: Teams, store: Store) -> None:
        self._pool = pool
        self._teams = teams
        self._store = store
        self._reserving = asyncio.Lock()  # or two saves could each refuse the other
        store.room.other_bytes = self._bytes_by_owner

    def _owner_of(self, identity: jobs.Identity) -> str:
        """Its `Team.owner`, or "" if it belongs to no present team."""
        return next((t.owner for t in self._teams.all() if ids.belongs_to(identity, t.owner)), "")

    def _bytes_by_owner(self) -> Counter[str]:
        """This blocks."""
        held: Counter[str] = Counter()
        if self._pool.state_dir:
            saved = SavedWorkspaces(self._pool.state_dir)
            for record in saved.readable_records():
                held[self._owner_of(record.identity)] += saved.counted_bytes(record)
        return held

    async def save(
        self,
        workspace_id: str,
        owner: str,
        send: Callable[[int], Awaitable[jobs.Answer]],
        *,
        may_drop: bool = True,
    ) -> None:
        """`send` gives a worker some room to save in. If that is too little, it asks for more.

        With `may_drop`, stored ops' old versions that nothing needs make way.
        """
        answer = await send(0)
        while answer.is_stale:
            async with self._room_for(workspace_id, owner, answer.found, may_drop=may_drop):
                answer = await send(answer.found)

    async def park(self, worker: WorkerHandle, identity: jobs.Identity) -> None:
        """Move a workspace from its worker to the disk."""

        async def send(room: int) -> jobs.Answer:
            job = jobs.Park(jobs.Visit(identity.id, ""), room)
            ticket = Ticket(job, Placement(incarnation=worker.incarnation), identity.team)
            return (await self._pool.run(ticket)).answer

        await self.save(identity.id, self._owner_of(identity), send, may_drop=False)
        worker.expect_workspaces(-1)
        logger.info("the workspace %s has moved to disk until its next request", identity.id)

    @contextlib.asynccontextmanager
    async def _room_for(
        self, workspace_id: str, owner: str, nbytes: int, *, may_drop: bool
    ) -> AsyncIterator[None]:
        assert self._pool.state_dir is not None
        saved = SavedWorkspaces(self._pool.state_dir)
        async with self._reserving:
            try:
                await on_disk(saved.reserve, workspace_id, nbytes)
                await self._store.make_room("workspace", owner, nbytes, may_drop=may_drop)
            except BaseException:
                await asyncio.to_thread(saved.release, workspace_id, nbytes)
                raise
        try:
            yield
        finally:
            await asyncio.to_thread(saved.release, workspace_id, nbytes)
