"""Keep the versions that a workspace's calls have pinned, for as long as the workspace exists."""

import asyncio
import contextlib
from collections.abc import Collection

from opserve.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.survey import SurveyFields
from opserve.pool.base import Pool
from opserve.problems import ProblemError
from opserve.protocol.jobs import ListWorkspaces
from opserve.schema.envelopes import Computing
from opserve.store.records import Entry, Hold, Ledger, seal
from opserve.store.snapshot import Snapshot
from opserve.store.store import Store, disk_errors
from opserve.workspaces.registry import WorkspaceRegistry

MOST_HELD = 256  # versions, by one workspace
SWEEP_SECONDS = 2


def _lacks(hold: Hold | None, entry: Entry) -> bool:
    return hold is None or all(kept.spelling != entry.spelling for kept in hold.versions)


class Holds:
    def __init__(self, store: Store, workspaces: WorkspaceRegistry, pool: Pool) -> None:
        self._store = store
        self._workspaces = workspaces
        self._pool = pool

    async def add(
        self,
        snapshot: Snapshot,
        options: Computing | SurveyFields,
        spellings: Collection[str],
        caller: Caller,
    ) -> None:
        """Hold the versions that a call pins. Only a workspace's first use of one writes a file."""
        workspace, team = options.workspace, caller.team
        if workspace is None or not snapshot.versions:
            return
        hold = self._store.contents.ledger.holds.get(workspace)
        pinned = snapshot.used_by(spelling for spelling in spellings if "@" in spelling)
        if not (
            new := [snapshot.kept(key) for key in pinned if _lacks(hold, snapshot.records[key])]
        ):
            return

        def decide(now: Ledger) -> Ledger:
            maker = seal(team.owner) if team.owner else None
            hold = now.holds.get(workspace) or Hold(maker=maker, team=team.name, versions=[])
            versions = [*hold.versions, *(kept for kept in new if _lacks(hold, kept))]
            if len(versions) > MOST_HELD:
                detail = f"workspace: expected at most {MOST_HELD} pinned versions of stored ops"
                raise ProblemError("out_of_memory", f"{detail}, but it would hold more")
            held = hold.model_copy(update={"versions": versions})
            after = now._replace(holds={**now.holds, workspace: held})
            self._store.room.check_pins(now, after, team.owner)
            return after

        opened = self._workspaces.open(workspace, caller, None, is_change=False)
        async with Deadline(options.timeout), opened as space:
            await space.refresh()  # which shows that it exists
            await self._store.change(lambda shelf: shelf.change(decide), caller.lease)

    async def release_if_gone(self, workspaces: Collection[str]) -> None:
        """Let go of what these held, if they no longer exist. If this fails, a sweep does it."""
        with contextlib.suppress(ProblemError):
            gone = await self._gone(self._store.contents.ledger.holds.keys() & workspaces)

            def decide(now: Ledger) -> Ledger:
                return now._replace(holds={k: h for k, h in now.holds.items() if k not in gone})

            if gone:
                await self._store.change(lambda shelf: shelf.change(decide))

    async def _not_on_disk(self, workspaces: set[str]) -> set[str]:
        if workspaces and (saved := self._workspaces.homes.saved):
            with disk_errors():
                return workspaces.difference(await asyncio.to_thread(saved.list_ids))
        return workspaces

    async def _gone(self, workspaces: set[str]) -> set[str]:
        """A workspace has files from its start, unless the disk was full or there is no folder."""
        if missing := await self._not_on_disk(workspaces):
            self._pool.check_reachable()
            for _, found in await self._pool.ask_every_worker(ListWorkspaces(None)):
                missing.difference_update(listed.identity.id for listed in found)
        return await self._not_on_disk(missing)

    async def keep_sweeping(self) -> None:
        while True:
            await self.release_if_gone(self._store.contents.ledger.holds)
            await asyncio.sleep(SWEEP_SECONDS)
