"""Who may store, replace and delete an op, and within what limits."""

from pathlib import Path

from opserve.memory import Arena
from opserve.problems import ProblemError, invalid, too_large
from opserve.store.records import Record, check_op_name, may_change_any_op, seal
from opserve.store.shelf import Contents, Records, Shelf
from opserve.store.snapshot import Snapshot, check_version
from opserve.store.store import Store
from opserve.store.versions import Version
from opserve.teams import Team
from opserve_kernels.errors import quote

MAX_DEPTH = 32  # of stored ops inside stored ops, since lowering them recurses


class Change:
    """A PUT or DELETE of one stored op.

    It is checked before the upload is read, and again when it is committed, since another change
    may come in between.
    """

    def __init__(self, store: Store, spelling: str, team: Team, arena: Arena) -> None:
        self.store = store
        self.name = spelling.partition("@")[0]
        self.team = team
        self.batch = False
        self.arena = arena
        self.is_durable = store.settings.state_dir is not None
        self._spelling = spelling
        self._settings = store.settings

    async def check_can_put(self) -> None:
        check_op_name(self.name)
        if self._settings.ray_address and not self.is_durable:
            raise invalid("on Ray a stored op needs --state-dir, on storage that every node mounts")
        self._check_put((await self.store.latest()).records)

    def check_bytes(self, total: int) -> None:
        if total > (most := self._settings.stored_bytes):
            raise ProblemError(
                "out_of_memory",
                f"{self.name}: expected the stored ops to hold at most {most} bytes "
                f"(--max-stored-bytes), but they would hold {total}",
            )

    async def commit(self, folder: Path, source: str | None = None) -> Snapshot:
        """Make the version in `folder` current, unless the current one has the same `source`."""

        def change(shelf: Shelf) -> Contents:
            version = shelf.load(folder.name)
            if version.depth > MAX_DEPTH:
                expected = f"expected stored ops nested at most {MAX_DEPTH} deep"
                raise invalid(f"nodes: {expected}, got {version.depth}")
            if (count := version.op.node_count) > (most := self._settings.max_nodes):
                raise too_large("nodes", most, "nodes", "max-nodes", count)
            return shelf.change(self.name, lambda now: self._record(shelf, now, version, source))

        return await self.store.change(change, self.arena)

    async def delete(self) -> None:
        self._check_delete((await self.store.latest()).records)
        await self.store.change(
            lambda shelf: shelf.change(self.name, self._check_delete), self.arena
        )

    def _record(self, shelf: Shelf, records: Records, new: Version, source: str | None) -> Record:
        old = records.get(self.name)
        if old and source and old.source == source and not shelf.is_damaged(old):
            return old
        self._check_put(records)
        if shelf.has_unreadable_record(self.name) and not may_change_any_op(self.team):
            cause = "its record is damaged, so its maker is not known; the log names the file"
            raise ProblemError("forbidden", f"{self.name}: {cause}")
        # A version that several ops use counts once.
        others = {k: n for r in records.values() if r is not old for k, n in r.needs.items()}
        self.check_bytes(sum({**others, **new.needs}.values()))
        maker = old.maker if old else seal(self.team.owner) if self.team.owner else None
        return Record(
            name=self.name,
            version=old.version + 1 if old else 1,
            id=new.id,
            needs=dict(new.needs),
            maker=None if source else maker,
            # A PUT keeps it, so that a restart with the same --op does not undo that PUT.
            source=source or (old.source if old else None),
            batch=self.batch,
        )

    def _existing(self, records: Records) -> Record | None:
        if record := records.get(self.name):
            record.check_can_change(self.team)
            check_version(self._spelling, record.version)
        elif self.name in self.store.builtin.ops:
            raise ProblemError("name_taken", f"{self.name}: this is a built-in op's name")
        return record

    def _check_put(self, records: Records) -> None:
        if self._existing(records):
            return
        check_op_name(self._spelling)  # only an op that exists has a version
        for name in (f"{self.name}_grad", self.name.removesuffix("_grad")):
            if name in records and not records[name].can_be_changed_by(self.team):
                cause = f"another key has stored {name}, and NAME_grad is NAME's gradient"
                raise ProblemError("name_taken", f"{self.name}: {cause}")
        if len(records) >= (most := self._settings.max_stored_ops):
            raise ProblemError(
                "out_of_memory",
                f"{self.name}: expected at most {most} stored ops (--max-stored-ops), and this "
                "would be one more; delete one first",
            )

    def _check_delete(self, records: Records) -> None:
        if not self._existing(records):
            raise ProblemError("unknown_op", f"no stored op is named {quote(self.name)}")
