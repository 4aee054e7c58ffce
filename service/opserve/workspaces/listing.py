"""List workspaces, wherever they are. That does not count as using them."""

from typing import Any, NamedTuple

from opserve.pool.base import Pool
from opserve.pool.handle import WorkerHandle
from opserve.protocol import ids, jobs
from opserve.state.workspace_records import WorkspaceRecord
from opserve.teams import Team, Teams
from opserve.workspaces.homes import Homes, on_disk
from opserve.workspaces.opened import summary


class Found(NamedTuple):
    identity: jobs.Identity
    place: WorkerHandle | WorkspaceRecord
    entry: dict[str, Any]  # as the reply has it


async def find_all(pool: Pool, homes: Homes, team: Team) -> list[Found]:
    """A team's workspaces, or for an admin everyone's."""
    pool.check_reachable()
    records = [
        record
        for record in await homes.records()
        if team.is_admin or ids.belongs_to(record.identity, team.owner)
    ]
    found: dict[str, Found] = {}
    survey = jobs.ListWorkspaces(None if team.is_admin else ids.owner_tag(team.owner, pool.secret))
    for record in await homes.homeless(records):
        found |= _on_disk(record)
    for worker, listed in await pool.ask_every_worker(survey, team.name):
        for identity, nbytes, state, _ in listed:
            entry = summary(identity.id, worker.device, state, nbytes) | {"lost": False}
            found[identity.id] = Found(identity, worker, entry)
    if saved := homes.saved:
        for record in records:
            if record.id not in found:  # it has left its worker since its record was read
                found |= _on_disk(await on_disk(saved.read, record.id) if record.home else None)
        sizes = await on_disk(lambda: {r.id: saved.counted_bytes(r) for r in records if r.files})
        for key in sizes.keys() & found.keys():
            found[key].entry["stored_bytes"] = sizes[key]
    return [found[key] for key in sorted(found)]


def _on_disk(record: WorkspaceRecord | None) -> dict[str, Found]:
    if record is None or (snapshot := record.parked or record.checkpoint) is None:
        return {}
    identity, saved = record.identity, record.checkpoint.version if record.checkpoint else None
    state = jobs.WorkspaceState(record.ttl, identity.expires, snapshot.version, 0, None, saved)
    entry = summary(record.id, record.device, state, snapshot.bytes)
    entry |= {"lost": record.latest is None, "on_disk": True}
    return {record.id: Found(identity, record, entry)}


async def describe_all(pool: Pool, homes: Homes, teams: Teams, team: Team) -> list[dict[str, Any]]:
    found = await find_all(pool, homes, team)
    for identity, _, entry in found if team.is_admin else ():
        names = (each.name for each in teams.all() if ids.belongs_to(identity, each.owner))
        entry["team"] = next(names, identity.team)
    return [each.entry for each in found]
