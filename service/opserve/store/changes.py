"""Who may store, replace and delete an op, and what its record then says."""

import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import Field

from opserve.memory import Lease
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid, too_large
from opserve.schema.envelopes import Waiting
from opserve.state import precisions
from opserve.state.versions import Version
from opserve.store.records import (
    Entry,
    Kept,
    Ledger,
    Record,
    check_op_name,
    may_change_any_op,
    seal,
)
from opserve.store.sharing import can_see, check_can_share
from opserve.store.shelf import Contents, Shelf
from opserve.store.snapshot import Snapshot, check_is_current
from opserve.store.store import DiskFullError, Store, disk_errors
from opserve.teams import Team
from opserve_kernels.errors import quote
from opserve_kernels.ir.formats import FULL, Precision

T = TypeVar("T")

MAX_DEPTH = 32  # of stored ops inside stored ops, since lowering them recurses


class Storing(Waiting):
    """An option that is left out is as in the version that is replaced, or else in the base."""

    batch: bool | None = Field(
        None, description="Whether calls may run together, where no row can reach another."
    )
    share: bool | None = Field(
        None, description="Whether every key may call the op, and read its weights."
    )
    truncate: bool | None = Field(
        None, description="Whether a text model cuts a text that is too long, by default."
    )
    precision: Precision | None = Field(
        None, description="How an ONNX or text model multiplies by its stored matrices."
    )


class Change:
    """A PUT or DELETE of one stored op.

    It is checked before the upload is read, and again when it is committed, since another change
    may come in between.
    """

    def __init__(self, store: Store, spelling: str, team: Team, lease: Lease) -> None:
        self.store = store
        self.name = spelling.partition("@")[0]
        self.team = team
        self.options = Storing.parse(())
        self.lease = lease
        self.is_durable = store.settings.state_dir is not None
        self.is_new = False  # whether the name had no op, once the change is made
        self._spelling = spelling
        self._settings = store.settings

    async def check_can_put(self) -> None:
        check_op_name(self.name)
        if self._settings.ray_address and not self.is_durable:
            raise invalid("on Ray a stored op needs --state-dir, on storage that every node mounts")
        await self.store.refresh()
        self._check_put(self.store.contents.ledger)

    async def share_files_of(self, spelling: str) -> Snapshot:
        """Make a version that has another's folder, or in another precision links to its files."""
        base = (await self.store.latest(self.team)).find_base(spelling)
        self.store.use(self.lease, base.needs)
        version = self.store.contents.loaded[base.id]
        precision = await self._precision(version.folder, version.precision)
        if precision == version.precision:
            return await self._commit(base.id, base.inner, None, base)
        folder = await self.store.new_folder(self.lease)
        await self._on_disk(
            lambda: precisions.link(folder, version.folder, precision, sync=self.is_durable)
        )
        return await self._commit(folder.name, (), None, base)

    async def _on_disk(self, work: Callable[[], T]) -> T:
        with disk_errors():
            return await run_work(self.lease, work, is_long=True)

    async def _precision(self, folder: Path, own: Precision) -> Precision:
        """What the new version is to have, whose files are in this folder."""
        old = self.store.contents.versions.get(self.name)
        wanted = self.options.precision or (old.precision if old else own)
        is_possible = wanted == own or await self._on_disk(lambda: precisions.has_choice(folder))
        return wanted if is_possible else own

    def inherit_from(self, base: Entry) -> None:
        """A new adapter runs as its base does, but is not shared just because that is."""
        if self.name not in self.store.contents.records:
            unset = (name for name in ("batch", "truncate") if getattr(self.options, name) is None)
            self.options = self.options.model_copy(update={n: getattr(base, n) for n in unset})

    async def write(self, folder: Path, nbytes: int, write: Callable[[], Awaitable[T]]) -> T:
        """Fill a new version's folder. On a full disk, earlier versions may give way to it."""

        def free(shelf: Shelf) -> Contents:
            for file in folder.iterdir():
                file.unlink()
            lacking = max(1, nbytes - shutil.disk_usage(folder).free)
            return shelf.change(lambda now: trim(now, lacking))

        def trim(now: Ledger, lacking: int) -> Ledger:
            room, old = self.store.room, now.records.get(self.name)
            owner = room.owner_of(old) if old else self.team.owner
            return room.free_disk(self.name, now, owner, lacking)

        try:
            return await write()
        except DiskFullError:
            before = self.store.contents.ledger.needs()
            if before <= (await self.store.change(free, self.lease)).ledger.needs():
                raise
        await self.store.let_go_of_unused()
        return await write()

    async def commit(
        self, folder: Path, inner: Sequence[Entry] = (), source: str | None = None
    ) -> Snapshot:
        """Make the version in `folder` current, unless the op came from the same `source`."""
        if (precision := await self._precision(folder, FULL)) != FULL:
            await self._on_disk(
                lambda: precisions.set_precision(folder, precision, sync=self.is_durable)
            )
        return await self._commit(folder.name, inner, source, None)

    async def _commit(
        self, version_id: str, inner: Sequence[Entry], source: str | None, base: Kept | None
    ) -> Snapshot:
        def change(shelf: Shelf) -> Contents:
            version = shelf.load(version_id)
            if version.depth > MAX_DEPTH:
                expected = f"expected stored ops nested at most {MAX_DEPTH} deep"
                raise invalid(f"nodes: {expected}, got {version.depth}")
            if (count := version.op.stored.node_count) > (most := self._settings.max_nodes):
                raise too_large("nodes", most, "nodes", "max-nodes", count)
            return shelf.change(lambda now: self._put(shelf, now, version, inner, source, base))

        return Snapshot(
            self.store.builtin.ops, await self.store.change(change, self.lease), self.team
        )

    async def delete(self) -> None:
        await self.store.refresh()
        self._delete(self.store.contents.ledger)
        await self.store.change(lambda shelf: shelf.change(self._delete), self.lease)

    def _put(
        self,
        shelf: Shelf,
        now: Ledger,
        version: Version,
        inner: Sequence[Entry],
        source: str | None,
        base: Kept | None,
    ) -> Ledger:
        old = now.records.get(self.name)
        if old and source:
            is_whole = not shelf.is_damaged(old)
            is_same = old.source == source or (
                not old.maker and old.fingerprint == version.fingerprint
            )
            if is_whole and is_same:
                return now
            if old.source is None:
                cause = "an op of this name was stored by a PUT; delete it, or give another name"
                raise ProblemError("name_taken", cause)
        self._check_put(now)
        if shelf.has_unreadable_record(self.name) and (source or not may_change_any_op(self.team)):
            cause = "its record is damaged, so its maker is not known; the log names the file"
            raise ProblemError("forbidden", f"{self.name}: {cause}")
        last = old.version if old else shelf.last_number(self.name)
        number = 1 + max(last, shelf.last_number_of_twins(self.name))
        new = Kept.of(self._entry(number, version, old, base), version, inner)
        if new.share:
            check_can_share(new, base, self.team, now, is_asked=bool(self.options.share))
        versions = [new, *(old.versions if old else ())][: self._settings.keep_versions]
        # A PUT keeps the source, so that a restart with the same --op does not undo that PUT.
        record = Record.of_versions(versions, source or (old.source if old else None))
        self.is_new, room = old is None, self.store.room
        return room.fit(self.name, now, now.with_record(record), room.owner_of(record))

    def _entry(self, number: int, version: Version, old: Record | None, base: Kept | None) -> Entry:
        batch, share, owner, like = (
            self.options.batch,
            self.options.share,
            self.team.owner,
            old or base,
        )
        is_borrowed = old.is_share_borrowed if old else bool(base and not self._is_own(base))
        if (truncate := self.options.truncate) and version.text is None:
            raise invalid("truncate: only a text model has this option")
        if (precision := self.options.precision) not in (None, version.precision):
            raise invalid(
                "precision: only an ONNX file or a whole text model has this option, got "
                f"{precision}; the ops inside a graph and an adapter's base keep their own"
            )
        return Entry(
            name=self.name,
            version=number,
            id=version.id,
            fingerprint=base.fingerprint_of(version)
            if base and base.id == version.id
            else version.fingerprint,
            formulas=version.formulas,
            maker=old.maker if old else seal(owner) if owner else None,
            team=old.team if old and old.maker else self.team.name,
            batch=(like is None or like.batch) if batch is None else batch,
            share=(like.share if like else not owner) if share is None else share,
            truncate=bool(like and like.truncate) if truncate is None else truncate,
            is_share_borrowed=is_borrowed and share is None,
            is_upload=base is None,
        )

    def _is_own(self, entry: Entry) -> bool:
        return not self.team.owner or entry.is_made_by(self.team)

    def _existing(self, ledger: Ledger) -> Record | None:
        record = ledger.records.get(self.name)
        if record and can_see(self.team, record):
            if not record.can_be_changed_by(self.team):
                cause = "only the team that made it, or an admin, may replace or delete it"
                raise ProblemError("forbidden", f"{self.name}: {cause}")
            check_is_current(self._spelling, record)
            return record
        if self.name in self.store.builtin.ops:
            raise ProblemError("name_taken", f"{self.name}: this is a built-in op's name")
        return None

    def _check_put(self, ledger: Ledger) -> None:
        if self._existing(ledger):
            return
        records = ledger.records
        if self.name in records:
            raise ProblemError("name_taken", f"{self.name}: another team has an op of this name")
        check_op_name(self._spelling)  # only an op that exists has a version
        for name in (f"{self.name}_grad", self.name.removesuffix("_grad")):
            if name in records and not records[name].can_be_changed_by(self.team):
                cause = f"another key has stored {name}, and NAME_grad is NAME's gradient"
                raise ProblemError("name_taken", f"{self.name}: {cause}")
        self.store.room.check_one_more_op(self.name, ledger, self.team.owner)

    def _delete(self, ledger: Ledger) -> Ledger:
        if not self._existing(ledger):
            raise ProblemError("unknown_op", f"no stored op is named {quote(self.name)}")
        return ledger.without(self.name)
