"""Find the worker that holds a workspace, and bring saved workspaces back into workers.

A workspace's home is the worker incarnation that holds it, where an incarnation is one run of a
worker process from its start to its exit. Its id names its first home. If that one has ended, its
record in the state folder says whether it was saved, restored elsewhere, or lost.
"""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Container
from typing import TypeVar

from opserve.calls.turns import Turns
from opserve.pool.base import LOST, Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError
from opserve.worker import jobs
from opserve.worker.workspaces import unknown_workspace
from opserve.workspaces import ids
from opserve.workspaces.saved import (
    DAMAGED,
    DamagedError,
    DiskError,
    Record,
    SavedWorkspaces,
    disk_problem,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

SWEEP_SECONDS = 2


def lost(record: Record) -> ProblemError:
    if record.checkpoint is None:
        return ProblemError("workspace_lost", LOST)
    version = record.checkpoint.version
    detail = (
        f"workspace: its worker has died; POST /workspaces/{{id}}/restore brings back version "
        f"{version}, its checkpoint, without any later change"
    )
    return ProblemError("workspace_lost", detail, {"checkpoint_version": version})


def _report_damage(cause: str) -> None:
    logger.error("a saved workspace is damaged: %s", cause)


class Homes:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._known: dict[str, str] = {}  # the home of each workspace that has a record
        self._lost_since: dict[tuple[str, str], float] = {}  # by id and home, for expiry
        self._failed_loads: set[str] = set()  # which are tried again only when a caller asks
        self._unreadable: set[str] = set()  # which have been reported
        self._loading = Turns()

    @property
    def saved(self) -> SavedWorkspaces | None:
        return SavedWorkspaces(self._pool.state_dir) if self._pool.state_dir else None

    async def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.to_thread(work, *arguments)
        except OSError as error:
            raise disk_problem(error) from None
        except DamagedError as error:
            _report_damage(error.cause)
            raise ProblemError("workspace_lost", DAMAGED) from None

    def _last_known(self, workspace_id: str) -> str:
        return self._known.get(workspace_id) or ids.first_home(workspace_id)

    async def look_up(self, workspace_id: str, dead: Container[str] = ()) -> WorkerHandle | Record:
        """Return a workspace's worker, or its saved record if no worker holds it.

        `dead` has homes that are already known to have ended.
        """
        ended = self._last_known(workspace_id)
        if ended not in dead and (worker := await self._pool.find(ended)):
            return worker
        if (saved := self.saved) is None:
            raise ProblemError("workspace_lost", LOST)
        while record := await self._on_disk(saved.read, workspace_id):
            if record.home == ended:
                return record
            self._known[workspace_id] = ended = record.home
            if worker := await self._pool.find(record.home):
                return worker
        if await self._on_disk(saved.was_damaged, workspace_id):
            raise ProblemError("workspace_lost", DAMAGED)
        raise unknown_workspace()

    async def find(self, workspace_id: str) -> WorkerHandle:
        """Find a workspace's worker, loading it first if a clean stop saved it.

        A lost workspace is loaded only by an explicit restore.
        """
        while isinstance(found := await self.look_up(workspace_id), Record):
            if not found.is_clean:
                raise lost(found)
            self.touch(found)
            await self.load(found)
        return found

    def touch(self, record: Record) -> None:
        """Restart the expiry timer of a workspace that a caller wants, in case it cannot load."""
        if (record.id, record.home) in self._lost_since:
            self._lost_since[record.id, record.home] = time.monotonic()

    async def explain_loss(self, workspace_id: str) -> ProblemError:
        """The error for a request whose worker died before it answered."""
        found = await self.look_up(workspace_id)
        if not isinstance(found, Record):
            detail = "workspace: its worker has died, and another caller has since restored it"
            return ProblemError("workspace_lost", detail)
        if found.is_clean:
            return ProblemError("unavailable", "the pool is shutting down")
        return lost(found)

    async def load(self, record: Record) -> None:
        """Load a checkpoint into a worker, unless its record has changed. Then look it up again."""
        async with self._loading.alone(record.id):
            if await self.look_up(record.id) != record:
                return
            workers = await self._workers_for(record.device)
            for worker in workers:
                try:
                    await self._load_into(worker, record)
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

    async def _load_into(self, worker: WorkerHandle, record: Record) -> None:
        job = jobs.Load(record.identity, jobs.Access(record.id, ""), record.home)
        ticket = Ticket(job, Placement(incarnation=worker.incarnation))
        try:
            answer = (await self._pool.run(ticket)).answer
        except ProblemError as problem:
            if cause := problem.members.pop("damaged", None):
                _report_damage(cause)
            elif problem.code == "workspace_lost":  # this worker has died too
                return
            raise
        if not answer.is_stale:
            worker.expect_workspaces(+1)
            await self._pool.claim_workspace(record.owner, record.id, sys.maxsize)

    async def remove(self, record: Record) -> bool:
        """Delete a workspace that no worker holds. Returns False if a worker has just loaded it."""
        assert self.saved is not None
        return await self._on_disk(self.saved.remove, record.id, record.home)

    async def list_homeless(self) -> list[Record]:
        """The workspaces in the state folder that no worker holds."""
        if (saved := self.saved) is None:
            return []
        records, listed = [], await self._on_disk(saved.list_ids)
        dead: set[str] = set()  # on Ray, finding that out takes a call to the keeper
        for workspace_id in listed:
            try:
                if isinstance(found := await self.look_up(workspace_id, dead), Record):
                    records.append(found)
                    dead.add(found.home)
            except DiskError as error:
                self._report_unreadable(workspace_id, error)
            except ProblemError as problem:
                if problem.code not in ("unknown_workspace", "workspace_lost"):
                    raise
        self._known = {key: self._known[key] for key in listed if key in self._known}
        return records

    def _report_unreadable(self, workspace_id: str, error: DiskError) -> None:
        if workspace_id not in self._unreadable:
            self._unreadable.add(workspace_id)
            logger.error("the saved workspace %s is passed over: %s", workspace_id, error.detail)

    async def sweep(self) -> None:
        """Load what a clean stop saved, and remove the files of what has expired."""
        if (saved := self.saved) is None:
            return
        with contextlib.suppress(ProblemError):  # the next sweep tries again
            self._pool.check_reachable()
            for damage in await self._on_disk(saved.clear_unfinished):
                _report_damage(damage.cause)
            records, earlier, now = await self.list_homeless(), self._lost_since, time.monotonic()
            self._lost_since = {(r.id, r.home): earlier.get((r.id, r.home), now) for r in records}
            for record in records:
                try:
                    if (record.id, record.home) not in earlier:
                        await self._on_disk(saved.clear_leftovers, record.id, record.home)
                    if now - self._lost_since[record.id, record.home] > record.ttl:
                        await self.remove(record)
                    elif record.is_clean and record.id not in self._failed_loads:
                        await self._load_or_report(record)
                except DiskError as error:
                    self._report_unreadable(record.id, error)

    async def _load_or_report(self, record: Record) -> None:
        try:
            await self.load(record)
        except ProblemError as problem:
            if problem.code == "out_of_memory":
                self._failed_loads.add(record.id)
                logger.warning("the workspace %s stays on disk: %s", record.id, problem.detail)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await self.sweep()
