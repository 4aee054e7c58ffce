"""Read and change the stored ops on disk, in a state folder that front ends may share.

Every method here blocks. A change replaces or removes one record's file. A version's folder is
removed once no record needs it and no front end is using it.
"""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from opserve.problems import StartError
from opserve.store import durable
from opserve.store.records import Record, file_name
from opserve.store.state import StateFolder
from opserve.store.versions import MANIFEST, DamagedError, Version, load_version
from opserve_kernels.ops.registry import Registry

logger = logging.getLogger(__name__)

_ID = re.compile("[0-9a-f]{32}")

Records = Mapping[str, Record]


class Contents(NamedTuple):
    stamp: bytes
    records: Records
    versions: Mapping[str, Version]  # by the op's name; a damaged op has none


class Shelf:
    """The stored ops on disk. One thread at a time may use it, apart from `read_stamp`."""

    def __init__(self, state: StateFolder, ops: Registry) -> None:
        self.state = state
        self.held: set[str] = set()  # the ids of the versions that this process keeps on disk
        self._ops = ops
        self._loaded: dict[str, Version] = {}
        self._damaged: set[str] = set()  # record files and version ids already reported as damaged
        self._unreadable: set[str] = set()  # record files that could not be read last time
        root = state.path / "ops"
        self._names, self._versions, self._stamp = root / "names", root / "versions", root / "stamp"
        # with no records, every version would be deleted as unused
        if not self._names.exists() and any(self._versions.glob("*")):
            raise StartError(
                f"--state-dir: {self._names} is missing; restore it, or make it anew to delete "
                "every stored op"
            )
        for folder in (self._names, self._versions):
            folder.mkdir(parents=True, exist_ok=True)
        self._stamp.touch()
        for folder in (root, state.path):
            durable.sync_folder(folder)

    def open(self) -> Contents:
        """Read the stored ops, and remove whatever a crash has left behind."""
        with self.state.changing():
            records = self._read_records()
            for partial in self._names.glob(f"*{durable.PARTIAL_SUFFIX}"):
                partial.unlink()
            self._remove_unused(list(filter(_ID.fullmatch, os.listdir(self._versions))), records)
            stamp = self.read_stamp()
            self._hold(records)
        return self._contents(stamp, records, verify=True)

    def read_stamp(self) -> bytes:
        """Read the token that each change rewrites. Reopening the file bypasses NFS's cache."""
        return self._stamp.read_bytes()

    def read(self) -> Contents:
        with self.state.changing():
            stamp, records = self.read_stamp(), self._read_records()
            self._hold(records)
        return self._contents(stamp, records)

    def change(self, name: str, decide: Callable[[Records], Record | None]) -> Contents:
        """Atomically give `name` the record that `decide` returns, or delete it for None."""
        path = self._names / file_name(name)
        with self.state.changing():
            records = self._read_records()
            record = decide(records)
            # Write the stamp first, so a crash cannot hide the change, and in place, so it works on
            # a full disk.
            stamp = secrets.token_hex(8).encode()
            with self._stamp.open("r+b") as file:
                file.write(stamp)
            self._hold(records)  # so that the replaced version is later released and removed
            if record is None:
                path.unlink()
                durable.sync_folder(self._names)
                del records[name]
            else:
                durable.replace(path, record.model_dump_json(indent=2).encode())
                records[name] = record
        return self._contents(stamp, records)

    def new_folder(self, version_id: str) -> Path:
        with self.state.changing():
            self.state.hold(version_id)
            self.held.add(version_id)
            (self._versions / version_id).mkdir()
        return self._versions / version_id

    def load(self, version_id: str, *, verify: bool = False) -> Version:
        return load_version(self._versions / version_id, self._ops, self._loaded, verify=verify)

    def is_damaged(self, record: Record) -> bool:
        return record.id in self._damaged

    def has_unreadable_record(self, name: str) -> bool:
        return file_name(name) in self._unreadable

    def let_go(self, ids: Collection[str]) -> None:
        for version_id in ids:
            self.held.discard(version_id)
            self._loaded.pop(version_id, None)
        with self.state.changing():
            self._remove_unused(ids, self._read_records())

    def _remove_unused(self, ids: Collection[str], records: Records) -> None:
        needed = {version_id for record in records.values() for version_id in record.needs}
        # Keep every finished version if a record is unreadable or names a bad one: it may need any.
        spares_finished = self._unreadable or not needed <= set(os.listdir(self._versions))
        for version_id in ids:
            folder = self._versions / version_id
            is_spared = version_id in needed or (spares_finished and (folder / MANIFEST).exists())
            if self.state.let_go(version_id) and not is_spared:
                shutil.rmtree(folder, ignore_errors=True)

    def _hold(self, records: Records) -> None:
        for version_id in {v for record in records.values() for v in record.needs} - self.held:
            self.state.hold(version_id)
            self.held.add(version_id)

    def _read_records(self) -> dict[str, Record]:
        records, self._unreadable = {}, set()
        for entry in sorted(os.listdir(self._names)):
            if not entry.endswith(".json"):
                continue
            try:
                record = Record.model_validate_json((self._names / entry).read_bytes())
                if file_name(record.name) != entry:
                    raise ValueError
            except ValueError:
                self._unreadable.add(entry)
                self._report(entry, f"{self._names / entry} is no record of a stored op")
            else:
                records[record.name] = record
        return records

    def _contents(self, stamp: bytes, records: Records, *, verify: bool = False) -> Contents:
        versions = {}
        for name, record in records.items():
            try:
                if record.id not in self._damaged:
                    versions[name] = self.load(record.id, verify=verify)
            except DamagedError as error:
                self._report(record.id, f"{name}: {error}")
        return Contents(stamp, records, versions)

    def _report(self, key: str, cause: str) -> None:
        if key not in self._damaged:
            self._damaged.add(key)
            logger.error("a stored op is damaged, and is not served; its files stay: %s", cause)
