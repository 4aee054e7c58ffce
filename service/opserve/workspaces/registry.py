"""Make, open, save and delete workspaces.

Only caches are held here, so any front end can serve any workspace. An id alone opens nothing: the
worker that holds the workspace checks its owner, or else its record does.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from opserve.caller import Caller
from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Ticket
from opserve.problems import ProblemError, invalid
from opserve.protocol import ids, jobs
from opserve.protocol.refusals import check_version, has_checkpoint, unknown_workspace
from opserve.state.workspace_records import WorkspaceRecord
from opserve.store.store import Store
from opserve.teams import Teams
from opserve.turns import Turns
from opserve.workspaces.disk import Disk
from opserve.workspaces.homes import Homes, gone, on_disk
from opserve.workspaces.limits import Limits
from opserve.workspaces.opened import MOST_MOVES, OpenWorkspace
from opserve.workspaces.sweeper import Sweeper
from opserve_kernels.cache import Cache

IDLE_SECONDS = 3600  # after which a workspace that was given no ttl leaves memory
# Each workspace also counts as some tensors, so that one limit covers both.
MAX_REMEMBERED, _REMEMBERED_TENSORS = 1024, 1 << 17
_WORKSPACE_WEIGHT = _REMEMBERED_TENSORS // MAX_REMEMBERED
_TOUCH_SECONDS = 0.25


class WorkspaceRegistry:
    def __init__(self, pool: Pool, teams: Teams, store: Store) -> None:
        self.homes = Homes(pool, teams)
        self._disk = Disk(pool, teams, store)
        self.limits = Limits(pool, self._disk, store.settings.max_workspaces)
        self.sweeper = Sweeper(pool, self.homes, self._disk)
        self._pool = pool
        self._teams = teams
        # These two are by id and owner, so a stranger who knows an id shares neither.
        self._remembered: Cache[jobs.WorkspaceState] = Cache(_REMEMBERED_TENSORS)
        self._turns = Turns()
        self._in_use: set[OpenWorkspace] = set()
        self._is_touch_due = False

    def _tag(self, caller: Caller) -> str:
        return ids.owner_tag(caller.team.owner, self._pool.secret)

    async def _look_up(
        self, workspace_id: str, caller: Caller, *, has_left: bool = False, is_admin: bool = False
    ) -> WorkerHandle | WorkspaceRecord:
        self._pool.check_reachable()
        if not ids.is_well_formed(workspace_id):
            raise unknown_workspace()
        try:
            found = await self.homes.look_up(workspace_id, has_left=has_left)
        except ProblemError:
            is_signed = ids.is_signed(workspace_id, self._tag(caller), self._pool.secret)
            if self._pool.state_dir or is_signed or is_admin:
                raise
            raise unknown_workspace() from None
        if isinstance(found, WorkspaceRecord) and not (
            is_admin or ids.belongs_to(found.identity, caller.team.owner)
        ):
            raise unknown_workspace()
        return found

    async def _find(
        self, workspace_id: str, caller: Caller, *, has_left: bool = False
    ) -> WorkerHandle:
        """Find a workspace's worker, loading it first if its last version is on disk."""
        found = await self._look_up(workspace_id, caller, has_left=has_left)
        while isinstance(found, WorkspaceRecord):
            if found.latest is None:
                raise gone(found)
            await self._bring_back(found, caller)
            found = await self._look_up(workspace_id, caller)
        return found

    async def _bring_back(self, record: WorkspaceRecord, caller: Caller) -> None:
        self.sweeper.touch(record)
        team = caller.team
        async with self.limits.alone(team):
            if await self.homes.look_up(record.id) == record:
                await self.limits.make_room_to_load(record, team)
                identity = ids.owned_by(record.identity, team.owner, team.name, self._pool.secret)
                await self.homes.load(record, identity)

    def _on(self, worker: WorkerHandle, workspace_id: str, caller: Caller) -> OpenWorkspace:
        find_again = functools.partial(self._find, workspace_id, caller, has_left=True)
        teams, tag = len(self._teams.by_digest) or 1, self._tag(caller)
        return OpenWorkspace(workspace_id, worker, self._pool, caller, teams, tag, find_again)

    @asynccontextmanager
    async def open(
        self, workspace_id: str, caller: Caller, if_version: int | None, *, is_change: bool
    ) -> AsyncIterator[OpenWorkspace]:
        """Open a workspace for a request. Changes run in order, and reads may run together."""
        space = self._on(await self._find(workspace_id, caller), workspace_id, caller)
        key = f"{workspace_id} {space.owner}"
        await self._turns.take(key, is_shared=not is_change)
        space.if_version, space.state = if_version, self._remembered.get(key)
        self._in_use.add(space)
        self._touch_soon()
        try:
            yield space
        except ProblemError as problem:
            if problem.code != "workspace_lost":
                raise
            raise await self._explain_loss(workspace_id, caller) from None
        finally:
            if space.state:
                self._remembered.put(key, space.state, _WORKSPACE_WEIGHT + len(space.tensors))
            self._turns.pass_on(key)
            self._in_use.remove(space)

    async def _explain_loss(self, workspace_id: str, caller: Caller) -> ProblemError:
        """The error for a request whose worker died before it answered."""
        found = await self._look_up(workspace_id, caller)
        if not isinstance(found, WorkspaceRecord):
            detail = "workspace: its worker has died, and another caller has since restored it"
            return ProblemError("workspace_lost", detail)
        if found.latest:
            return ProblemError(
                "unavailable", "workspace: its worker has stopped, and it is on disk"
            )
        return gone(found)

    def _touch_soon(self) -> None:
        if not self._is_touch_due:
            self._is_touch_due = True
            asyncio.get_running_loop().call_later(_TOUCH_SECONDS, self._touch)

    def _touch(self) -> None:
        """Restart a workspace's expiry timer, so it cannot expire while a request is waiting."""
        self._is_touch_due, by_home = False, defaultdict(set)
        for space in self._in_use:
            by_home[space.placement].add(space.id)
        for placement, in_use in by_home.items():
            self._pool.post(Ticket(jobs.Touch(list(in_use)), placement))
            self._touch_soon()

    async def create(self, device: str, ttl: float | None, caller: Caller) -> OpenWorkspace:
        self._pool.check_device(device)
        while True:
            ready = await self._pool.wait_for_candidates(device)
            worker = min(ready, key=lambda w: (w.workspaces, w.usage.workspace_bytes, w.load))
            try:
                return await self._create_on(worker, ttl, caller)
            except ProblemError as problem:
                if problem.code != "workspace_lost":
                    raise

    async def _create_on(
        self, worker: WorkerHandle, ttl: float | None, caller: Caller
    ) -> OpenWorkspace:
        secret, tag, team = self._pool.secret, self._tag(caller), caller.team
        space = self._on(worker, ids.new_id(worker.incarnation or "", tag, secret), caller)
        expires = ttl is not None or self._pool.state_dir is None
        identity = jobs.Identity(
            space.id, tag, team.name, ttl or IDLE_SECONDS, secret.hex(), expires
        )
        worker.expect_workspaces(+1)
        try:
            await space.ask(jobs.Create(identity))
            await self.limits.count(space.id, team)
        except BaseException:
            worker.expect_workspaces(-1)
            self._pool.post(space.ticket(jobs.Delete(space.visit)))
            raise
        return space

    async def delete(
        self, workspace_id: str, caller: Caller, if_version: int | None, *, unless_checkpoint: bool
    ) -> None:
        """Delete a workspace, without loading it if it is on disk. An admin may delete any."""
        is_admin, tag = caller.team.is_admin, self._tag(caller)
        visit = jobs.Visit(workspace_id, "", if_version, owner=None if is_admin else tag)
        job = jobs.Delete(visit, unless_checkpoint=unless_checkpoint)
        async with self._turns.alone(f"{workspace_id} {tag}"):
            for moves in range(MOST_MOVES + 1):
                found = await self._look_up(
                    workspace_id, caller, has_left=moves > 0, is_admin=is_admin
                )
                if isinstance(found, WorkspaceRecord):
                    if await self._delete_from_disk(found, job):
                        return
                elif await self._delete_from_worker(found, job, caller):
                    return
        raise unknown_workspace()

    async def _delete_from_worker(
        self, worker: WorkerHandle, job: jobs.Delete, caller: Caller
    ) -> bool:
        """Returns False if the worker does not hold it."""
        space = self._on(worker, job.visit.workspace, caller)
        try:
            await self._pool.run(space.ticket(job), caller.request_id)
        except ProblemError as problem:
            has_record = problem.code == "workspace_lost" and self._pool.state_dir
            if problem.code != "unknown_workspace" and not has_record:
                raise
            return False
        worker.expect_workspaces(-1)
        await self._pool.release_workspaces(space.owner, [space.id])
        return True

    async def _delete_from_disk(self, record: WorkspaceRecord, job: jobs.Delete) -> bool:
        """Returns False if a worker has just loaded it."""
        assert self.homes.saved is not None
        if job.unless_checkpoint and record.checkpoint:
            raise has_checkpoint(record.checkpoint.version)
        if job.visit.if_version is not None:
            if record.latest is None:
                raise gone(record)
            check_version(job.visit, record.latest.version, record.latest.last_request_id)
        is_removed = await on_disk(self.homes.saved.remove, record.id, record.home)
        if is_removed and not record.files:
            raise gone(record)
        return is_removed

    def _check_can_save(self) -> None:
        self._pool.check_reachable()
        if self._pool.state_dir is None:
            raise invalid("workspace: checkpoints need a service that was started with --state-dir")

    async def checkpoint(
        self, workspace_id: str, caller: Caller, if_version: int | None
    ) -> OpenWorkspace:
        self._check_can_save()
        async with self.open(workspace_id, caller, if_version, is_change=True) as space:
            await self._disk.save(
                space.id,
                caller.team.owner,
                lambda room: space.ask(jobs.Checkpoint(space.visit, room)),
            )
        return space

    async def restore(
        self, workspace_id: str, caller: Caller, if_version: int | None
    ) -> OpenWorkspace:
        self._check_can_save()
        try:  # only its record tells an expired workspace from a live one
            found = await self._look_up(workspace_id, caller, has_left=True)
        except ProblemError:  # a live one may have none
            found = await self._look_up(workspace_id, caller)
        while isinstance(found, WorkspaceRecord):
            if not found.files:
                raise gone(found)
            await self._bring_back(found, caller)
            # A version from before the loss says nothing of what others have done since.
            if_version = if_version if found.latest else None
            found = await self._look_up(workspace_id, caller)
        async with (
            self.open(workspace_id, caller, if_version, is_change=True) as space,
            await self.limits.room_to_roll_back(space),
        ):
            await space.ask(jobs.RollBack(space.visit))
        return space
