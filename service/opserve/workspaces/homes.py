"""Find the worker that holds a workspace, and bring saved workspaces back into workers.

A workspace's home is the worker incarnation that holds it, where an incarnation is one run of a
worker process from its start to its exit. Its id names its first home. If that one has ended, or
has let it go, its record in the state folder says what became of it.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from opserve.pool.base import LOST, Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ledger import NO_LIMIT
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError
from opserve.protocol import ids, jobs
from opserve.protocol.refusals import unknown_workspace
from opserve.state.saved_workspaces import (
    DAMAGED,
    DamagedWorkspaceError,
    SavedWorkspaces,
    disk_problem,
)
from opserve.state.workspace_records import NO_HOME, WorkspaceRecord
from opserve.teams import Teams
from opserve.turns import Turns

logger = logging.getLogger(__name__)

T = TypeVar("T")


def gone(record: WorkspaceRecord) -> ProblemError:
    """The error for a workspace whose last version is neither in a worker nor on disk."""
    if record.checkpoint is None:
        return ProblemError("workspace_lost", LOST)
    version = record.checkpoint.version
    cause = "its worker has died" if record.home else "its last version's file was damaged"
    detail = (
        f"workspace: {'it has expired' if record.has_expired else cause}; POST "
        f"/workspaces/{record.id}/restore brings back version {version}, its checkpoint, without "
        "any later change"
    )
    code = "unknown_workspace" if record.has_expired else "workspace_lost"
    return ProblemError(code, detail, {"checkpoint_version": version})


def report_damage(cause: str) -> None:
    logger.error("a saved workspace is damaged: %s", cause)


async def on_disk(work: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise disk_problem(error) from None
    except DamagedWorkspaceError as error:
        report_damage(error.cause)
        raise ProblemError("workspace_lost", DAMAGED) from None


class Homes:
    def __init__(self, pool: Pool, teams: Teams) -> None:
        self._pool = pool
        self._teams = teams
        self._known: dict[str, str] = {}  # the home of each workspace that has a record
        self._unreadable: set[str] = set()  # which have been reported
        self._loading = Turns()

    @property
    def saved(self) -> SavedWorkspaces | None:
        return SavedWorkspaces(self._pool.state_dir) if self._pool.state_dir else None

    async def look_up(
        self, workspace_id: str, *, has_left: bool = False
    ) -> WorkerHandle | WorkspaceRecord:
        """Return the worker that a workspace was last known in, or its record if none holds it.

        `has_left` means that this worker has just said that it does not hold it.
        """
        ended = NO_HOME if has_left else self._known.get(workspace_id, ids.first_home(workspace_id))
        if ended and (worker := await self._pool.find(ended)):
            return worker
        if (saved := self.saved) is None:
            raise unknown_workspace() if has_left else ProblemError("workspace_lost", LOST)
        while record := await on_disk(saved.read, workspace_id):
            self._known[workspace_id] = record.home
            if record.home in (ended, NO_HOME):
                return record
            if worker := await self._pool.find(ended := record.home):
                return worker
        if await on_disk(saved.was_damaged, workspace_id):
            raise ProblemError("workspace_lost", DAMAGED)
        raise unknown_workspace()

    async def load(self, record: WorkspaceRecord, identity: jobs.Identity) -> None:
        """Load a snapshot into a worker, unless its record has changed. Then look it up again."""
        async with self._loading.alone(record.id):
            if await self.look_up(record.id) != record:
                return
            workers = await self._workers_for(record.device)
            for worker in workers:
                try:
                    await self._load_into(worker, record, identity)
                    break
                except ProblemError as problem:
                    if problem.code != "out_of_memory" or worker is workers[-1]:
                        raise

    async def _workers_for(self, device: str) -> list[WorkerHandle]:
        """The workers with the same kind of device as before, if the pool still has that kind."""
        kind = device.partition(":")[0]
        has_kind = any(w.fits(kind) and w.state != "failed" for w in self._pool.workers)
        ready = await self._pool.wait_for_candidates(kind if has_kind else "auto")
        return sorted(ready, key=lambda w: (w.workspaces, w.device != device))

    async def _load_into(
        self, worker: WorkerHandle, record: WorkspaceRecord, identity: jobs.Identity
    ) -> None:
        visit = jobs.Visit(record.id, "", teams=len(self._teams.all()))
        job = jobs.Load(identity, visit, record.model_dump_json())
        ticket = Ticket(job, Placement(incarnation=worker.incarnation))
        try:
            answer = (await self._pool.run(ticket)).answer
        except ProblemError as problem:
            if cause := problem.members.pop("damaged", None):
                report_damage(cause)
            elif problem.code != "workspace_lost":
                raise
            return  # its record now says that it is damaged, or else this worker has died too
        if not answer.is_stale:
            worker.expect_workspaces(+1)
            await self._pool.claim_workspace(identity.owner, record.id, NO_LIMIT)

    async def records(self) -> list[WorkspaceRecord]:
        """Every record that can be read. Each of the others is reported once."""
        if (saved := self.saved) is None:
            return []
        records = await on_disk(self._read_all, saved)
        self._known = {record.id: record.home for record in records}
        return records

    def _read_all(self, saved: SavedWorkspaces) -> list[WorkspaceRecord]:
        records = []
        for workspace_id in saved.list_ids():
            try:
                records.append(saved.read(workspace_id))
            except DamagedWorkspaceError as error:
                report_damage(error.cause)
            except OSError as error:
                self.report_unusable(workspace_id, disk_problem(error))
        return list(filter(None, records))

    def report_unusable(self, workspace_id: str, problem: ProblemError) -> None:
        if workspace_id not in self._unreadable:
            self._unreadable.add(workspace_id)
            logger.error("the saved workspace %s is passed over: %s", workspace_id, problem.detail)

    async def homeless(self, records: list[WorkspaceRecord]) -> list[WorkspaceRecord]:
        """The records of the workspaces that no worker holds."""
        homes = {record.home for record in records} - {NO_HOME}
        living = {home for home in homes if await self._pool.find(home)}
        return [record for record in records if record.home not in living]
