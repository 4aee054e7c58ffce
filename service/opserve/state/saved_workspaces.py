"""The workspaces in a state folder. Workers and front ends share it, and every method here blocks.

Each workspace has a folder, with a record and the snapshots that it names. The record also names
the worker incarnation that holds the workspace, its home. Every change checks the home under a
lock, so a worker that has been given up for dead cannot overwrite its successor's work.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from opserve.problems import ProblemError
from opserve.protocol import ids
from opserve.protocol.jobs import Identity
from opserve.state import durable, tensors
from opserve.state.workspace_records import NO_HOME, WorkspaceRecord, WorkspaceSnapshot
from opserve_kernels.dtypes import HostArray, Spec

RECORD = "record.json"
_RESERVED = ".reserved"  # ends the name of an empty file, whose stem is a number of bytes
_FOLDER_BYTES = 8192  # a block for a workspace's folder, and one for its record
# safetensors has this name for itself. No tensor's own name has a comma.
_RENAMED = {"__metadata__": ",__metadata__"}
_NAMED_BACK = {new: old for old, new in _RENAMED.items()}
DAMAGED = "workspace: its saved files were damaged, and have been set aside; the log has the cause"

Purpose = Literal["checkpoint", "stop", "park"]


class WorkspaceContents(NamedTuple):
    version: int
    last_request_id: str | None
    specs: Mapping[str, Spec]
    read: Callable[[str], HostArray]


class MovedError(Exception):
    """The workspace has been deleted, or has another home or owner than was expected."""


class NoRoomError(Exception):
    """A save needs more of the state folder than it was given."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes  # of all the workspace's files, after the save


class DamagedWorkspaceError(Exception):
    """A workspace's files were damaged, and have just been moved aside."""

    def __init__(self, cause: str) -> None:
        super().__init__(DAMAGED)
        self.cause = cause  # for the log, since it has paths


class DiskError(ProblemError):
    """The system refused to read or write a file, which may be whole all the same."""


def disk_problem(error: OSError) -> ProblemError:
    if isinstance(error, durable.UnsyncedError):
        return error.problem()
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        detail = f"workspace: the state folder's disk is full ({error.strerror}); nothing changed"
        return DiskError("out_of_memory", detail)
    detail = f"workspace: the state folder cannot be used just now: {error.strerror}"
    return DiskError("unavailable", detail)


class SavedWorkspaces:
    """A method that raises `durable.UnsyncedError` has made its change all the same."""

    def __init__(self, state_dir: str | Path) -> None:
        self._state = Path(state_dir)
        self._root = self._state / "workspaces"
        self._damaged = self._state / "damaged"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock a workspace's files. Unlike a POSIX lock, this also excludes other threads."""
        descriptor = os.open(self._state / "workspaces.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def list_ids(self) -> list[str]:
        names = os.listdir(self._root) if self._root.exists() else []
        return sorted(filter(ids.is_well_formed, names))

    def readable_records(self) -> Iterator[WorkspaceRecord]:
        for workspace_id in self.list_ids():
            with contextlib.suppress(ValueError, OSError):
                yield self._parse(workspace_id)

    def secret(self) -> bytes:
        """The secret that most records have. A workspace with another still opens, by its own."""
        found = Counter(record.secret for record in self.readable_records())
        return bytes.fromhex(found.most_common(1)[0][0]) if found else secrets.token_bytes(32)

    def _parse(self, workspace_id: str) -> WorkspaceRecord:
        record = WorkspaceRecord.model_validate_json(
            (self._root / workspace_id / RECORD).read_bytes()
        )
        if record.id != workspace_id or not record.is_sound:
            raise ValueError
        return record

    def read(self, workspace_id: str) -> WorkspaceRecord | None:
        """Read a workspace's record. Raises DamagedWorkspaceError."""
        try:
            return self._parse(workspace_id)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            with self._locked():
                cause = f"{RECORD} is no workspace's record"
                raise self._set_aside(self._root / workspace_id, cause) from None

    def was_damaged(self, workspace_id: str) -> bool:
        return (self._damaged / workspace_id).exists()

    def _set_aside(self, path: Path, cause: str) -> DamagedWorkspaceError:
        self._damaged.mkdir(exist_ok=True)
        target = self._damaged / path.name
        if target.exists():
            target = target.with_suffix(f".{secrets.token_hex(4)}")
        with contextlib.suppress(FileNotFoundError):  # another process has found it too
            path.rename(target)
        return DamagedWorkspaceError(f"{cause}; its files are now in {target}")

    def _bytes_of(self, workspace_id: str, files: Iterable[str], more: int = 0) -> int:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                more += (self._root / workspace_id / file).stat().st_size
        return more and more + _FOLDER_BYTES

    def counted_bytes(self, record: WorkspaceRecord) -> int:
        """What a workspace counts towards --max-stored-bytes, with any save that has begun."""
        marks = (self._root / record.id).glob(f"*{_RESERVED}")
        reserved = [int(mark.stem) for mark in marks if mark.stem.isdecimal()]
        return max([self._bytes_of(record.id, record.files), *reserved])

    def reserve(self, workspace_id: str, nbytes: int) -> None:
        """Make every front end count a workspace as this large, until its next save ends."""
        (self._root / workspace_id / f"{nbytes}{_RESERVED}").touch()

    def release(self, workspace_id: str, nbytes: int) -> None:
        with contextlib.suppress(OSError):
            (self._root / workspace_id / f"{nbytes}{_RESERVED}").unlink()

    def _at_home(self, workspace_id: str, home: str) -> WorkspaceRecord | None:
        """Read the record and check its home, with the lock held. None if it is unreadable."""
        try:
            record = self._parse(workspace_id)
        except (ValueError, FileNotFoundError):
            return None
        if record.home != home:
            raise MovedError
        return record

    def _write(self, record: WorkspaceRecord, **changes: object) -> None:
        text = record.model_copy(update=changes).model_dump_json(indent=2).encode()
        durable.replace(self._root / record.id / RECORD, text)

    def register(self, record: WorkspaceRecord) -> WorkspaceRecord:
        """Give a workspace a record if it has none, and return the one that it has."""
        # Where the shared storage is not mounted, a node may have an empty folder of its own.
        if not (self._state / "format.json").exists():
            raise OSError(errno.ENOENT, "it is not mounted where this workspace's worker runs")
        with self._locked():
            if existing := self._at_home(record.id, record.home):
                return existing
            (self._root / record.id).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(durable.UnsyncedError):  # a save syncs the folder again
                self._write(record)
            return record

    def save(
        self, record: WorkspaceRecord, contents: WorkspaceContents, purpose: Purpose, room: float
    ) -> None:
        """The tensors go to a new file, and replacing the record then commits that.

        Parking keeps the checkpoint too. Raises NoRoomError if the files would grow past `room`.
        """
        folder, record = self._root / record.id, self.register(record)
        snapshot = record.checkpoint
        is_saved = snapshot and snapshot.version == contents.version and _is_whole(folder, snapshot)
        renamed = {_RENAMED.get(name, name): spec for name, spec in contents.specs.items()}
        pieces = tensors.encode_lazily(renamed, lambda n: contents.read(_NAMED_BACK.get(n, n)))
        header, nbytes = next(pieces), sum(spec.nbytes for spec in renamed.values())
        kept = record.files if purpose == "park" else ()
        needed = self._bytes_of(record.id, kept, len(header) + nbytes)
        if not is_saved and needed > max(room, self._bytes_of(record.id, record.files)):
            raise NoRoomError(needed)
        try:
            if not (snapshot and is_saved):
                file = f"{secrets.token_hex(8)}.safetensors"
                snapshot = WorkspaceSnapshot(
                    version=contents.version,
                    last_request_id=contents.last_request_id,
                    file=file,
                    crc32=durable.write(folder / file, chain([header], pieces)),
                    bytes=nbytes,
                )
            for each in (folder, self._root, self._state):
                durable.sync_folder(each)
            with self._locked():
                if not (
                    self._at_home(record.id, record.home) and (folder / snapshot.file).exists()
                ):
                    raise MovedError
                if purpose == "park":
                    self._write(record, parked=snapshot, home=NO_HOME)
                else:
                    self._write(record, checkpoint=snapshot, is_clean=purpose == "stop")
        finally:
            self.clear_leftovers(record.id, record.home)

    def open(
        self, record: WorkspaceRecord
    ) -> tuple[WorkspaceSnapshot, dict[str, Spec], dict[str, HostArray]]:
        """Verify the newest snapshot, and map it. Raises DamagedWorkspaceError or MovedError."""
        folder, snapshot = self._root / record.id, record.parked or record.checkpoint
        if snapshot is None:
            raise MovedError
        with contextlib.suppress(FileNotFoundError):
            if _is_whole(folder, snapshot):
                specs = tensors.read_specs(folder / snapshot.file)
                mapped = tensors.map_flat(folder / snapshot.file)
                names = {name: _NAMED_BACK.get(name, name) for name in specs}
                return (
                    snapshot,
                    {names[name]: spec for name, spec in specs.items()},
                    {names[name]: array for name, array in mapped.items()},
                )
        with self._locked():
            self._check_is_still(record)
            cause = f"{snapshot.file} of {record.id} is missing, or does not match its checksum"
            if len(record.files) == 1:
                raise self._set_aside(folder, cause)
            damage = self._set_aside(folder / snapshot.file, cause)
            self._write(record, parked=None)  # its checkpoint can still be restored
            raise damage

    def _check_is_still(self, record: WorkspaceRecord) -> None:
        if self._at_home(record.id, record.home) != record:
            raise MovedError

    def take_over(self, old: WorkspaceRecord, new: WorkspaceRecord) -> None:
        """Record a new home. The workspace may now change, so no snapshot is its last version."""
        with self._locked(), contextlib.suppress(durable.UnsyncedError):
            self._check_is_still(old)
            self._write(new, checkpoint=old.checkpoint)
        self.clear_leftovers(new.id, new.home)

    def give(self, old: WorkspaceRecord, identity: Identity) -> None:
        """Record a new owner. Raises MovedError."""
        with self._locked():
            self._check_is_still(old)
            self._write(old.given_to(identity))

    def expire(self, workspace_id: str, home: str) -> None:
        """End a workspace, but keep any checkpoint. Raises MovedError."""
        with contextlib.suppress(durable.UnsyncedError):  # it would only expire again
            with self._locked():
                if (record := self._at_home(workspace_id, home)) and record.checkpoint:
                    self._write(record, home=NO_HOME, is_clean=False)
                    return
            if not self.remove(workspace_id, home):
                raise MovedError

    def remove(self, workspace_id: str, home: str) -> bool:
        """Delete a workspace's files. Returns False if it has another home."""
        folder = self._root / workspace_id
        if not folder.exists():
            return True
        with self._locked():
            try:
                self._at_home(workspace_id, home)
            except MovedError:
                return False
            # One rename deletes it, and a crash cannot leave a checkpoint that lacks its record.
            removed = folder.with_suffix(durable.PARTIAL_SUFFIX)
            with contextlib.suppress(FileNotFoundError):
                folder.rename(removed)
            durable.confirm(self._root)
        shutil.rmtree(removed, ignore_errors=True)
        return True

    def clear_leftovers(self, workspace_id: str, home: str) -> None:
        """Remove the files that its record does not name, once no power cut can bring back one
        that does. Its home must not be writing one."""
        folder, ours = (
            self._root / workspace_id,
            (".safetensors", durable.PARTIAL_SUFFIX, _RESERVED),
        )
        with contextlib.suppress(MovedError, OSError):  # the next save or start tries again
            with self._locked():
                if not (record := self._at_home(workspace_id, home)):
                    return
                left = {file.name for file in folder.iterdir() if file.suffix in ours}
            if left - record.files and durable.is_confirmed(folder):
                for name in left - record.files:
                    (folder / name).unlink(missing_ok=True)

    def clear_unfinished(self) -> list[DamagedWorkspaceError]:
        """Remove what crashes have left of workspaces that were being made or deleted."""
        damaged = []
        for removed in self._root.glob(f"*{durable.PARTIAL_SUFFIX}"):
            if durable.is_confirmed(self._root):
                shutil.rmtree(removed, ignore_errors=True)
        for folder in (self._root / workspace_id for workspace_id in self.list_ids()):
            if os.path.exists(folder / RECORD):
                continue
            with contextlib.suppress(OSError), self._locked():  # reading its record reports that
                if (folder / RECORD).exists():
                    continue
                if any(folder.glob("*.safetensors")):
                    damaged.append(self._set_aside(folder, f"{RECORD} is missing"))
                else:
                    shutil.rmtree(folder, ignore_errors=True)
        return damaged


def _is_whole(folder: Path, snapshot: WorkspaceSnapshot) -> bool:
    path = folder / snapshot.file
    return path.exists() and durable.checksum_of(path) == snapshot.crc32
