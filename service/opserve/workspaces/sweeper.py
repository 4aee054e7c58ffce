"""Look after the workspaces that nobody is asking for. No checkpoint is ever removed here."""

import asyncio
import contextlib
import logging
import time

from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError
from opserve.protocol import jobs
from opserve.state.saved_workspaces import DiskError, MovedError, SavedWorkspaces
from opserve.state.workspace_records import WorkspaceRecord
from opserve.workspaces.disk import Disk
from opserve.workspaces.homes import Homes, on_disk, report_damage

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 2
_REST_FACTOR = 20  # so that reading the records takes little of the time, however many there are


def _report_expiry(identity: jobs.Identity, checkpoint_version: int | None) -> None:
    kept = f"its checkpoint of version {checkpoint_version} can still be restored"
    logger.info(
        "the workspace %s has expired after %g idle seconds, and %s",
        identity.id,
        identity.ttl,
        "had no checkpoint" if checkpoint_version is None else kept,
    )


class Sweeper:
    def __init__(self, pool: Pool, homes: Homes, disk: Disk) -> None:
        self._pool = pool
        self._homes = homes
        self._disk = disk
        self._homeless_since: dict[tuple[str, str], float] = {}  # by id and home, for expiry
        self._failed_loads: set[str] = set()  # which are tried again only when a caller asks
        self._reading_seconds = 0.0

    def touch(self, record: WorkspaceRecord) -> None:
        """Restart the expiry timer of a workspace that a caller wants, in case it cannot load."""
        if (record.id, record.home) in self._homeless_since:
            self._homeless_since[record.id, record.home] = time.monotonic()

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(max(SWEEP_SECONDS, _REST_FACTOR * self._reading_seconds))
            await self.sweep()

    async def sweep(self) -> None:
        """Whatever fails here is tried again by a later sweep."""
        for worker in [worker for worker in self._pool.workers if worker.usage.has_idle]:
            with contextlib.suppress(ProblemError):
                await self._sweep_worker(worker)
        if saved := self._homes.saved:
            with contextlib.suppress(ProblemError):
                self._pool.check_reachable()
                await self._sweep_folder(saved)

    async def _sweep_worker(self, worker: WorkerHandle) -> None:
        if worker.incarnation is None:
            return
        ticket = Ticket(jobs.CollectIdle(), Placement(incarnation=worker.incarnation))
        idle: list[jobs.Listed] = (await self._pool.run(ticket)).answer.found
        for each in idle:
            if each.identity.expires:
                _report_expiry(each.identity, each.state.checkpoint_version)
                continue
            try:
                await self._disk.park(worker, each.identity)
            except ProblemError as problem:
                if problem.code not in ("unknown_workspace", "workspace_lost"):
                    logger.warning(
                        "the idle workspace %s stays in memory: %s",
                        each.identity.id,
                        problem.detail,
                    )

    async def _sweep_folder(self, saved: SavedWorkspaces) -> None:
        """Load what a clean stop saved, and let what has outlived its ttl expire."""
        started = time.process_time()
        for damage in await on_disk(saved.clear_unfinished):
            report_damage(damage.cause)
        records = await self._homes.records()
        self._reading_seconds = min(time.process_time() - started, len(records) / 1000)
        records = await self._homes.homeless(records)
        earlier, now = self._homeless_since, time.monotonic()
        self._homeless_since = {(r.id, r.home): earlier.get((r.id, r.home), now) for r in records}
        for record in records:
            try:
                if (record.id, record.home) not in earlier:
                    await on_disk(saved.clear_leftovers, record.id, record.home)
                is_overdue = now - self._homeless_since[record.id, record.home] > record.ttl
                # With no checkpoint, a lost workspace's record only says that it was lost.
                if is_overdue and record.home and (record.identity.expires or not record.files):
                    await self._expire(saved, record)
                elif record.is_clean and record.id not in self._failed_loads:
                    await self._load_or_report(record)
            except DiskError as error:
                self._homes.report_unusable(record.id, error)

    async def _expire(self, saved: SavedWorkspaces, record: WorkspaceRecord) -> None:
        with contextlib.suppress(MovedError):
            await on_disk(saved.expire, record.id, record.home)
            if record.checkpoint:
                _report_expiry(record.identity, record.checkpoint.version)

    async def _load_or_report(self, record: WorkspaceRecord) -> None:
        if record.secret != self._pool.secret.hex():
            return  # its owner's tag under the present secret is known only once that one asks
        try:
            await self._homes.load(record, record.identity)
        except ProblemError as problem:
            if problem.code == "out_of_memory":
                self._failed_loads.add(record.id)
                logger.warning("the workspace %s stays on disk: %s", record.id, problem.detail)
