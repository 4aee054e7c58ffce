"""Make, open, list, save and delete workspaces.

Only caches are held here, so any front end can serve any workspace.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from opserve.calls.caller import Caller
from opserve.calls.turns import Turns
from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError, invalid
from opserve.teams import Teams
from opserve.worker import jobs
from opserve.worker.workspaces import unknown_workspace
from opserve.workspaces import ids
from opserve.workspaces.homes import Homes, lost
from opserve.workspaces.limits import Limits
from opserve.workspaces.opened import OpenWorkspace, summary
from opserve.workspaces.saved import Record
from opserve_kernels.cache import Cache

# Each workspace also counts as some tensors, so that one limit covers both.
MAX_REMEMBERED, _REMEMBERED_TENSORS = 1024, 1 << 17
_WORKSPACE_WEIGHT = _REMEMBERED_TENSORS // MAX_REMEMBERED
_TOUCH_SECONDS = 0.25


class _Remembered(NamedTuple):
    signed_for: tuple[bytes, str]  # the pool's secret and the owner, which passed the check
    state: jobs.WorkspaceState | None


class WorkspaceRegistry:
    def __init__(self, pool: Pool, teams: Teams, most_workspaces: int) -> None:
        self.homes = Homes(pool)
        self.limits = Limits(pool, most_workspaces)
        self._pool = pool
        self._teams = teams
        self._remembered: Cache[_Remembered] = Cache(_REMEMBERED_TENSORS)
        self._turns = Turns()
        self._in_use: Counter[tuple[str, Placement]] = Counter()
        self._is_touch_due = False

    def _tag(self, caller: Caller) -> str:
        return ids.owner_tag(caller.team.owner, self._pool.secret)

    def _is_own(self, workspace_id: str, caller: Caller) -> bool:
        self._pool.check_reachable()
        known = self._remembered.get(workspace_id)
        if known and known.signed_for == (self._pool.secret, caller.team.owner):
            return True
        return ids.is_signed(workspace_id, self._tag(caller), self._pool.secret)

    def _on(self, worker: WorkerHandle, workspace_id: str, caller: Caller) -> OpenWorkspace:
        placement, teams = Placement(incarnation=worker.incarnation), len(self._teams.by_digest)
        return OpenWorkspace(workspace_id, worker, placement, self._pool, caller, teams or 1)

    @asynccontextmanager
    async def open(
        self, workspace_id: str, caller: Caller, if_version: int | None, *, is_change: bool
    ) -> AsyncIterator[OpenWorkspace]:
        """Open a workspace for a request. Changes run in order, and reads may run together."""
        if not self._is_own(workspace_id, caller):
            raise unknown_workspace()
        signed_for = self._pool.secret, caller.team.owner
        space = self._on(await self.homes.find(workspace_id), workspace_id, caller)
        await self._turns.take(workspace_id, is_shared=not is_change)
        known, use = self._remembered.get(workspace_id), (workspace_id, space.placement)
        space.if_version, space.state = if_version, known.state if known else None
        self._in_use[use] += 1
        self._touch_soon()
        try:
            yield space
        except ProblemError as problem:
            if problem.code != "workspace_lost":
                raise
            raise await self.homes.explain_loss(workspace_id) from None
        finally:
            weight = _WORKSPACE_WEIGHT + len(space.tensors)
            self._remembered.put(workspace_id, _Remembered(signed_for, space.state), weight)
            self._turns.pass_on(workspace_id)
            self._in_use[use] -= 1
            if not self._in_use[use]:
                del self._in_use[use]

    def _touch_soon(self) -> None:
        if not self._is_touch_due:
            self._is_touch_due = True
            asyncio.get_running_loop().call_later(_TOUCH_SECONDS, self._touch)

    def _touch(self) -> None:
        """Restart a workspace's expiry timer, so it cannot expire while a request is waiting."""
        self._is_touch_due, by_home = False, defaultdict(list)
        for workspace_id, placement in self._in_use:
            by_home[placement].append(workspace_id)
        for placement, in_use in by_home.items():
            self._pool.post(Ticket(jobs.Touch(in_use), placement))
            self._touch_soon()

    async def create(self, device: str, ttl: float, caller: Caller) -> OpenWorkspace:
        self._pool.check_device(device)
        while True:
            ready = await self._pool.wait_for_candidates(device)
            worker = min(ready, key=lambda w: (w.workspaces, w.usage.workspace_bytes, w.load))
            try:
                return await self._create_on(worker, ttl, caller)
            except ProblemError as problem:
                if problem.code != "workspace_lost":
                    raise

    async def _create_on(self, worker: WorkerHandle, ttl: float, caller: Caller) -> OpenWorkspace:
        secret, tag, team = self._pool.secret, self._tag(caller), caller.team
        space = self._on(worker, ids.new_id(worker.incarnation or "", tag, secret), caller)
        worker.expect_workspaces(+1)
        try:
            await space.ask(jobs.Create(jobs.Identity(space.id, tag, team.name, ttl, secret.hex())))
            await self.limits.count(space.id, team)
        except BaseException:
            worker.expect_workspaces(-1)
            self._pool.post(space.ticket(jobs.Delete(space.access)))
            raise
        return space

    async def delete(self, workspace_id: str, caller: Caller, if_version: int | None) -> None:
        """Delete a workspace. An admin may delete any team's."""
        is_own = self._is_own(workspace_id, caller)
        if not (is_own or (caller.team.is_admin and ids.is_well_formed(workspace_id))):
            raise unknown_workspace()
        async with self._turns.alone(workspace_id):
            while isinstance(found := await self.homes.look_up(workspace_id), Record):
                if if_version is not None:  # which only a worker can check
                    await self.homes.find(workspace_id)
                elif await self.homes.remove(found):
                    if found.checkpoint is None:
                        raise lost(found)
                    return
            space = self._on(found, workspace_id, caller)
            space.if_version = if_version
            await space.ask(jobs.Delete(space.access))
        found.expect_workspaces(-1)
        await self._pool.release_workspaces(self._tag(caller), [workspace_id])

    def _check_can_save(self, workspace_id: str, caller: Caller) -> None:
        if not self._is_own(workspace_id, caller):
            raise unknown_workspace()
        if self._pool.state_dir is None:
            raise invalid("workspace: checkpoints need a service that was started with --state-dir")

    async def checkpoint(
        self, workspace_id: str, caller: Caller, if_version: int | None
    ) -> OpenWorkspace:
        self._check_can_save(workspace_id, caller)
        async with self.open(workspace_id, caller, if_version, is_change=True) as space:
            await space.ask(jobs.Checkpoint(space.access))
        return space

    async def restore(
        self, workspace_id: str, caller: Caller, if_version: int | None
    ) -> OpenWorkspace:
        self._check_can_save(workspace_id, caller)
        was_lost = False
        async with self.limits.alone(caller.team):
            while isinstance(found := await self.homes.look_up(workspace_id), Record):
                if found.checkpoint is None:
                    raise lost(found)
                self.homes.touch(found)
                await self.limits.check_bytes(caller.team, found.checkpoint.bytes)
                await self.homes.load(found)
                was_lost = True
        expected = None if was_lost else if_version
        async with (
            self.open(workspace_id, caller, expected, is_change=True) as space,
            await self.limits.room_to_roll_back(space),
        ):
            await space.ask(jobs.RollBack(space.access))
        return space

    async def describe_all(self, caller: Caller) -> list[dict[str, Any]]:
        """Describe the caller's workspaces, or for an admin everyone's."""
        self._pool.check_reachable()
        team, secret = caller.team, self._pool.secret
        wanted = None if team.is_admin else self._tag(caller)
        entries: dict[str, tuple[jobs.Identity, dict[str, Any]]] = {}
        for record in await self.homes.list_homeless():
            if (saved := record.checkpoint) and wanted in (None, record.owner):
                state = jobs.WorkspaceState(record.ttl, saved.version, 0, None, saved.version)
                entry = summary(record.id, record.device, state, saved.bytes)
                entries[record.id] = record.identity, {**entry, "lost": not record.is_clean}
        for worker, found in await self._pool.ask_every_worker(jobs.Survey(wanted), team.name):
            for identity, nbytes, state in found:
                entry = summary(identity.id, worker.device, state, nbytes)
                entries[identity.id] = identity, {**entry, "lost": False}
        if team.is_admin:
            names = {ids.owner_tag(each.owner, secret): each.name for each in self._teams.all()}
            for identity, entry in entries.values():
                entry["team"] = names.get(identity.owner, identity.team)
        return [entries[key][1] for key in sorted(entries)]
