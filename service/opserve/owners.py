"""Say whose the stored ops and workspaces are, and give one owner's to another.

Records hold only a hash of their owner, and perhaps its name at the time. A team's name can be
checked against that hash. A key that is gone cannot, so what it owned goes by the key's old place.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from opserve.pool.base import Pool
from opserve.pool.ledger import NO_LIMIT
from opserve.pool.ticket import Placement, Ticket
from opserve.problems import ProblemError, invalid
from opserve.protocol import ids, jobs
from opserve.state.saved_workspaces import MovedError
from opserve.state.workspace_records import WorkspaceRecord
from opserve.store.reassign import reassign_ops
from opserve.store.records import Ledger, Owned
from opserve.store.store import Store
from opserve.teams import Team, Teams, owner_named
from opserve.workspaces.homes import Homes, on_disk
from opserve.workspaces.listing import Found, find_all
from opserve.workspaces.opened import MOST_MOVES
from opserve_kernels.errors import quote

logger = logging.getLogger(__name__)

NO_TEAM, UNKNOWN = "(no team)", "(unknown)"


class _Census:
    """Everything that has an owner, at one moment."""

    def __init__(self, teams: Teams, ledger: Ledger, workspaces: list[Found], hint: str) -> None:
        """`hint` is a further name to try, since the ops of 0.3.0 record none."""
        self.ledger, self.workspaces = ledger, workspaces
        recorded = {each.identity.team for each in workspaces} | {e.team for e in ledger.entries()}
        named = [Team(name, owner_named(name)) for name in sorted({*recorded, hint} - {""})]
        self._candidates = [*teams.all(), *named]
        self.fixed = {name for name, record in ledger.records.items() if record.source}  # by --op

    def _name(self, belongs_to: Callable[[Team], bool], recorded: str) -> str:
        if name := next((team.name for team in self._candidates if belongs_to(team)), None):
            return name
        return f"(former {recorded.strip('()')})" if recorded else UNKNOWN

    def of_op(self, owned: Owned) -> str:
        return NO_TEAM if owned.maker is None else self._name(owned.is_made_by, owned.team)

    def of_workspace(self, identity: jobs.Identity) -> str:
        if ids.belongs_to(identity, ""):
            return NO_TEAM
        return self._name(lambda team: ids.belongs_to(identity, team.owner), identity.team)

    def by_owner(self) -> dict[str, dict[str, list[str]]]:
        owned: dict[str, dict[str, list[str]]] = defaultdict(lambda: {"ops": [], "workspaces": []})
        for name, record in sorted(self.ledger.records.items()):
            if name not in self.fixed:
                owned[self.of_op(record)]["ops"].append(name)
        for identity, _, _ in self.workspaces:
            owned[self.of_workspace(identity)]["workspaces"].append(identity.id)
        return dict(sorted(owned.items()))

    def workspaces_of(self, old: str) -> list[Found]:
        return [
            each
            for each in self.workspaces
            if old in (self.of_workspace(each.identity), f"workspace:{each.identity.id}")
        ]

    def ops_of(self, old: str) -> Callable[[str, Owned], bool]:
        """A test of an op's version by its name, or of a workspace's hold by its id."""
        record = self.ledger.records.get(old.removeprefix("op:")) if old[:3] == "op:" else None

        def is_old(name: str, owned: Owned) -> bool:
            if owned.maker is None and name in self.fixed:
                return False
            is_named = record is not None and (name, owned.maker) == (record.name, record.maker)
            return is_named or old in (self.of_op(owned), f"workspace:{name}")

        return is_old


class Owners:
    def __init__(self, pool: Pool, teams: Teams, store: Store, homes: Homes) -> None:
        self._pool = pool
        self._teams = teams
        self._store = store
        self._homes = homes

    async def _census(self, admin: Team, hint: str = "") -> _Census:
        if not admin.is_admin:
            detail = "expected the key of an admin: a team with `admin = true` in --keys-file"
            raise ProblemError("forbidden", f"owners: {detail}")
        workspaces = await find_all(self._pool, self._homes, admin)
        await self._store.refresh()
        return _Census(self._teams, self._store.contents.ledger, workspaces, hint)

    async def describe(self, admin: Team) -> list[dict[str, Any]]:
        present, census = {team.name for team in self._teams.all()}, await self._census(admin)
        return [{"name": n, "has_key": n in present, **own} for n, own in census.by_owner().items()]

    async def reassign(self, old: str, new_name: str, admin: Team) -> dict[str, list[str]]:
        """Each op and workspace changes hands at once, so a repeat finishes a failed call."""
        census, teams = await self._census(admin, old), {t.name: t for t in self._teams.all()}
        if (new := teams.get(new_name)) is None:
            raise invalid(f"new: expected a team that has a key, got {quote(new_name)}")
        if old == new_name:
            raise invalid(f"old: expected another owner than the new one; {_choices(census)}")
        names = {census.of_workspace(each.identity) for each in census.workspaces_of(old)}
        if new.is_admin and (present := names & teams.keys()):
            detail = (
                f"an admin may not take the workspaces of {quote(min(present))}, which has a key"
            )
            raise ProblemError("forbidden", f"new: {detail}")
        ops = await reassign_ops(self._store, census.ops_of(old), new)
        workspaces = await self._give_all(old, new, admin)
        if not (ops or workspaces):
            raise ProblemError("not_found", f"old: {quote(old)} owns nothing; {_choices(census)}")
        counts = len(ops), len(workspaces)
        logger.warning(
            "%r gave %d ops and %d workspaces of %r to %r", admin.name, *counts, old, new.name
        )
        return {"ops": sorted(ops), "workspaces": sorted(workspaces)}

    async def _give_all(self, old: str, new: Team, admin: Team) -> set[str]:
        """A workspace may move to or from the disk meanwhile, so look until none is left."""
        given: set[str] = set()
        for _ in range(MOST_MOVES + 2):
            found = (await self._census(admin, old)).workspaces_of(old)
            if not (left := [e for e in found if not ids.belongs_to(e.identity, new.owner)]):
                return given
            given.update([each.identity.id for each in left if await self._give(each, new)])
        raise ProblemError(
            "unavailable", "workspaces: some keep moving, and are not yet reassigned"
        )

    async def _give(self, found: Found, new: Team) -> bool:
        identity = ids.owned_by(found.identity, new.owner, new.name, self._pool.secret)
        try:
            if isinstance(found.place, WorkspaceRecord):
                assert self._homes.saved is not None
                await on_disk(self._homes.saved.give, found.place, identity)
                return True
            job = jobs.Give(jobs.Visit(identity.id, "", owner=found.identity.owner), identity)
            await self._pool.run(Ticket(job, Placement(incarnation=found.place.incarnation or "")))
        except MovedError:
            return False
        except ProblemError as problem:
            if problem.code not in ("unknown_workspace", "workspace_lost"):
                raise
            return False
        await self._pool.claim_workspace(identity.owner, identity.id, NO_LIMIT)
        return True


def _choices(census: _Census) -> str:
    return f"the owners are {', '.join(map(quote, census.by_owner())) or 'none'}"
