"""Read and change the stored ops on disk, in a state folder that front ends may share.

Every method here blocks. A change replaces or removes a name's record, or a workspace's hold. A
version's folder is removed once none of those needs it and no front end is using it.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from opserve.problems import StartError
from opserve.state import durable, packed
from opserve.state.folder import StateFolder
from opserve.state.versions import MANIFEST, DamagedVersionError, Version, load_version
from opserve.store.numbers import DeletedNames, number_in
from opserve.store.records import Hold, Ledger, Record, file_name
from opserve_kernels.ops.recipe import Recipe
from opserve_kernels.ops.registry import Registry

logger = logging.getLogger(__name__)

_ID = re.compile("[0-9a-f]{32}")

T = TypeVar("T", Record, Hold)


class Contents(NamedTuple):
    stamp: bytes = b""
    ledger: Ledger = Ledger({}, {})
    loaded: Mapping[str, Version] = {}  # by id; a damaged version is left out

    @property
    def records(self) -> Mapping[str, Record]:
        return self.ledger.records

    @property
    def versions(self) -> dict[str, Version]:
        """The current ones, by name."""
        return {name: self.loaded[r.id] for name, r in self.records.items() if r.id in self.loaded}


class Shelf:
    """The stored ops on disk. One thread at a time may use it, apart from `read_stamp`."""

    def __init__(self, state: StateFolder, ops: Registry, plugins: Iterable[Recipe] = ()) -> None:
        self.state = state
        self.held: set[str] = set()  # the ids of the versions that this process keeps on disk
        self._ops = ops
        self._plugins = {recipe.name: recipe for recipe in plugins}
        self._loaded: dict[str, Version] = {}
        self._damaged: set[str] = set()  # record files and version ids already reported as damaged
        self._unreadable: set[str] = set()  # record files that could not be read last time
        root = state.path / "ops"
        self._names, self._versions, self._stamp = root / "names", root / "versions", root / "stamp"
        self._holds, self._deleted = root / "holds", DeletedNames(root / "deleted")
        # with no records, every version would be deleted as unused
        if not self._names.exists() and any(self._versions.glob("*")):
            raise StartError(
                f"--state-dir: {self._names} is missing; restore it, or make it anew to delete "
                "every stored op"
            )
        for folder in (self._names, self._versions, self._holds, self._deleted.folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._stamp.touch()
        for folder in (root, state.path):
            durable.sync_folder(folder)

    def open(self) -> Contents:
        """Read the stored ops, and remove whatever a crash has left behind."""
        with self.state.changing():
            ledger = self._read_ledger()
            for partial in self._names.parent.glob(f"*/*{durable.PARTIAL_SUFFIX}"):
                partial.unlink()
            self._remove_unused(list(filter(_ID.fullmatch, os.listdir(self._versions))), ledger)
            stamp = self.read_stamp()
            self._hold(ledger)
        return self._contents(stamp, ledger, verify=True)

    def read_stamp(self) -> bytes:
        """Read the token that each change rewrites. Reopening the file bypasses NFS's cache."""
        return self._stamp.read_bytes()

    def read(self) -> Contents:
        with self.state.changing():
            stamp, ledger = self.read_stamp(), self._read_ledger()
            self._hold(ledger)
        return self._contents(stamp, ledger)

    def change(self, decide: Callable[[Ledger], Ledger]) -> Contents:
        """Write the files in which the ledger that `decide` returns differs, each atomically."""
        with self.state.changing():
            old = self._read_ledger()
            new, stamp = decide(old), self.read_stamp()
            self._hold(old)  # so that a version that is dropped is later released and removed
            if new != old:
                # Write the stamp first, so a crash cannot hide the change, and in place, so it
                # works on a full disk.
                stamp = secrets.token_hex(8).encode()
                with self._stamp.open("r+b") as file:
                    file.write(stamp)
                self._write(old, new)
        return self._contents(stamp, new)

    def _write(self, old: Ledger, new: Ledger) -> None:
        for workspace in old.holds.keys() - new.holds.keys():
            (self._holds / f"{workspace}.json").unlink()
        for workspace, hold in new.holds.items():
            if hold != old.holds.get(workspace):
                durable.replace(self._holds / f"{workspace}.json", _as_json(hold))
        for name in old.records.keys() - new.records.keys():
            self._deleted.add(self._names / file_name(name))
        for name, record in new.records.items():
            if record != old.records.get(name):
                durable.replace(self._names / file_name(name), _as_json(record))
        with contextlib.suppress(OSError):
            for version_id in old.needs_now() - new.needs_now():
                packed.forget(self._versions / version_id)

    def last_number(self, name: str) -> int:
        """For a name that has no record, or a damaged one."""
        file = file_name(name)
        return max(self._deleted.last_number(file), number_in(self._names / file))

    def last_number_of_twins(self, name: str) -> int:
        """`m_grad@3` may mean m's gradient or an op of that name, so the two count as one."""
        files = map(file_name, {f"{name}_grad", name.removesuffix("_grad")} - {name})
        return max(number_in(at / f) for f in files for at in (self._names, self._deleted.folder))

    def leave_for_packing(self, spare_bytes: int) -> None:
        packed.limit(self._versions, spare_bytes)

    def new_folder(self, version_id: str) -> Path:
        with self.state.changing():
            self.state.hold(version_id)
            self.held.add(version_id)
            (self._versions / version_id).mkdir()
        return self._versions / version_id

    def load(self, version_id: str, *, verify: bool = False) -> Version:
        folder = self._versions / version_id
        return load_version(folder, self._ops, self._loaded, self._plugins, verify=verify)

    def is_damaged(self, record: Record) -> bool:
        return record.id in self._damaged

    def has_unreadable_record(self, name: str) -> bool:
        return file_name(name) in self._unreadable

    def let_go(self, ids: Collection[str]) -> None:
        for version_id in ids:
            self.held.discard(version_id)
            self._loaded.pop(version_id, None)
        with self.state.changing():
            self._remove_unused(ids, self._read_ledger())

    def _remove_unused(self, ids: Collection[str], ledger: Ledger) -> None:
        needed = ledger.needs()
        # Keep every finished version if a record is unreadable, names a bad one, or may be undone
        # by a power cut: it may need any.
        is_sound = not self._unreadable and needed <= set(os.listdir(self._versions))
        spares_finished = not (is_sound and durable.is_confirmed(self._names))
        for version_id in ids:
            folder = self._versions / version_id
            is_spared = version_id in needed or (spares_finished and (folder / MANIFEST).exists())
            if self.state.let_go(version_id) and not is_spared:
                shutil.rmtree(folder, ignore_errors=True)

    def _hold(self, ledger: Ledger) -> None:
        for version_id in ledger.needs() - self.held:
            self.state.hold(version_id)
            self.held.add(version_id)

    def _read_ledger(self) -> Ledger:
        self._unreadable = set()
        records = {record.name: record for record in self._read(self._names, Record).values()}
        return Ledger(records, self._read(self._holds, Hold))

    def _read(self, folder: Path, kind: type[T]) -> dict[str, T]:
        found = {}
        for entry in sorted(os.listdir(folder)):
            if not entry.endswith(".json"):
                continue
            try:
                parsed = kind.model_validate_json((folder / entry).read_bytes())
                if isinstance(parsed, Record) and file_name(parsed.name) != entry:
                    raise ValueError
            except ValueError:
                self._unreadable.add(entry)
                self._report(entry, f"{folder / entry} is no record of a stored op")
            else:
                found[entry.removesuffix(".json")] = parsed
        return found

    def _contents(self, stamp: bytes, ledger: Ledger, *, verify: bool = False) -> Contents:
        loaded = {}
        for entry in reversed(ledger.entries()):
            try:
                if entry.id not in self._damaged:
                    loaded[entry.id] = self.load(entry.id, verify=verify)
            except DamagedVersionError as error:
                self._report(entry.id, f"{entry.spelling}: {error}")
        return Contents(stamp, ledger, loaded)

    def _report(self, key: str, cause: str) -> None:
        if key not in self._damaged:
            self._damaged.add(key)
            logger.error("a stored op is damaged, and is not served; its files stay: %s", cause)


def _as_json(model: Record | Hold) -> bytes:
    return model.model_dump_json(indent=2).encode()
