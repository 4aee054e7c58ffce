"""The workspaces in a state folder. Workers and front ends share it, and every method here blocks.

Each workspace has a folder, with a record and at most one checkpoint. The record names the worker
incarnation that holds the workspace, its home. Every change checks the home under a lock, so a
worker that has been given up for dead cannot overwrite its successor's work.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat

from opserve.problems import ProblemError
from opserve.store import durable, tensors
from opserve.worker.jobs import Identity
from opserve.workspaces import ids
from opserve_kernels.dtypes import HostArray, Spec

RECORD = "record.json"
# safetensors has this name for itself. No tensor's own name has a comma.
_RENAMED = {"__metadata__": ",__metadata__"}
_NAMED_BACK = {new: old for old, new in _RENAMED.items()}
DAMAGED = "workspace: its saved files were damaged, and have been set aside; the log has the cause"


class Checkpoint(BaseModel):
    version: NonNegativeInt
    last_request_id: str | None
    file: Annotated[str, Field(pattern=r"^[0-9a-f]+\.safetensors$")]
    crc32: int
    bytes: NonNegativeInt  # of the tensors


class Record(BaseModel):
    id: str
    owner: str
    team: str
    ttl: PositiveFloat
    secret: str
    device: str
    home: str
    checkpoint: Checkpoint | None = None
    is_clean: bool = False  # saved at a clean stop, so no later change was lost

    @classmethod
    def of(cls, identity: Identity, device: str, home: str) -> Self:
        return cls(**identity._asdict(), device=device, home=home)

    @property
    def identity(self) -> Identity:
        return Identity(self.id, self.owner, self.team, self.ttl, self.secret)


class MovedError(Exception):
    """The workspace has been deleted, or has another home than was expected."""


class DamagedError(Exception):
    """A workspace's files were damaged, and have just been moved aside."""

    def __init__(self, cause: str) -> None:
        super().__init__(DAMAGED)
        self.cause = cause  # for the log, since it has paths


class DiskError(ProblemError):
    """The system refused to read or write a file, which may be whole all the same."""


def disk_problem(error: OSError) -> DiskError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        detail = f"workspace: the state folder's disk is full ({error.strerror}); nothing changed"
        return DiskError("out_of_memory", detail)
    detail = f"workspace: the state folder cannot be used just now: {error.strerror}"
    return DiskError("unavailable", detail)


class SavedWorkspaces:
    def __init__(self, state_dir: str | Path) -> None:
        self._state = Path(state_dir)
        self._root = self._state / "workspaces"
        self._damaged = self._state / "damaged"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock a workspace's files. Unlike a POSIX lock, this also excludes other threads."""
        descriptor = os.open(self._state / "workspaces.lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def list_ids(self) -> list[str]:
        names = os.listdir(self._root) if self._root.exists() else []
        return sorted(filter(ids.is_well_formed, names))

    def secret(self) -> bytes:
        """The secret that signed the ids. Each record has a copy, in case another is lost."""
        found: Counter[str] = Counter()
        for workspace_id in self.list_ids():
            with contextlib.suppress(ValueError, OSError):
                found[self._parse(workspace_id).secret] += 1
        return bytes.fromhex(found.most_common(1)[0][0]) if found else secrets.token_bytes(32)

    def _parse(self, workspace_id: str) -> Record:
        record = Record.model_validate_json((self._root / workspace_id / RECORD).read_bytes())
        is_signed = ids.is_signed(record.id, record.owner, bytes.fromhex(record.secret))
        if (
            record.id != workspace_id
            or not is_signed
            or (record.is_clean and not record.checkpoint)
        ):
            raise ValueError
        return record

    def read(self, workspace_id: str) -> Record | None:
        """Read a workspace's record. Raises DamagedError."""
        try:
            return self._parse(workspace_id)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            with self._locked():
                raise self._set_aside(workspace_id, f"{RECORD} is no workspace's record") from None

    def was_damaged(self, workspace_id: str) -> bool:
        return (self._damaged / workspace_id).exists()

    def _set_aside(self, workspace_id: str, cause: str) -> DamagedError:
        self._damaged.mkdir(exist_ok=True)
        target = self._damaged / workspace_id
        if target.exists():
            target = target.with_suffix(f".{secrets.token_hex(4)}")
        with contextlib.suppress(FileNotFoundError):  # another process has found it too
            (self._root / workspace_id).rename(target)
        return DamagedError(f"{cause}; its files are now in {target}")

    def _at_home(self, workspace_id: str, home: str) -> Record | None:
        """Read the record and check its home, with the lock held. None if it is unreadable."""
        try:
            record = self._parse(workspace_id)
        except (ValueError, FileNotFoundError):
            return None
        if record.home != home:
            raise MovedError
        return record

    def _write(self, record: Record) -> None:
        text = record.model_dump_json(indent=2).encode()
        durable.replace(self._root / record.id / RECORD, text)

    def register(self, record: Record) -> Record:
        """Give a workspace a record if it has none, and return the one that it has."""
        with self._locked():
            if existing := self._at_home(record.id, record.home):
                return existing
            (self._root / record.id).mkdir(parents=True, exist_ok=True)
            self._write(record)
            durable.sync_folder(self._root)
            durable.sync_folder(self._state)
            return record

    def save(
        self,
        record: Record,
        version: int,
        last_request_id: str | None,
        specs: Mapping[str, Spec],
        read: Callable[[str], HostArray],
        *,
        is_clean: bool,
    ) -> None:
        """The tensors go to a new file, and replacing the record then makes that the checkpoint."""
        folder, checkpoint = self._root / record.id, self.register(record).checkpoint
        try:
            if not (checkpoint and checkpoint.version == version and _is_whole(folder, checkpoint)):
                file = f"{secrets.token_hex(8)}.safetensors"
                renamed = {_RENAMED.get(name, name): spec for name, spec in specs.items()}
                pieces = tensors.encode_lazily(renamed, lambda n: read(_NAMED_BACK.get(n, n)))
                checkpoint = Checkpoint(
                    version=version,
                    last_request_id=last_request_id,
                    file=file,
                    crc32=durable.write(folder / file, pieces),
                    bytes=sum(spec.nbytes for spec in specs.values()),
                )
                durable.sync_folder(folder)
            with self._locked():
                if not (
                    self._at_home(record.id, record.home) and (folder / checkpoint.file).exists()
                ):
                    raise MovedError
                update = {"checkpoint": checkpoint, "is_clean": is_clean}
                self._write(record.model_copy(update=update))
        finally:
            with contextlib.suppress(OSError):
                self.clear_leftovers(record.id, record.home)

    def open(
        self, workspace_id: str, home: str
    ) -> tuple[Checkpoint, dict[str, Spec], dict[str, HostArray]]:
        """Check every byte of a checkpoint, and map it. Raises DamagedError or MovedError."""
        record, folder = self.read(workspace_id), self._root / workspace_id
        if record is None or record.home != home or (checkpoint := record.checkpoint) is None:
            raise MovedError
        with contextlib.suppress(FileNotFoundError):
            if _is_whole(folder, checkpoint):
                specs = tensors.read_specs(folder / checkpoint.file)
                mapped = tensors.map_flat(folder / checkpoint.file)
                names = {name: _NAMED_BACK.get(name, name) for name in specs}
                return (
                    checkpoint,
                    {names[name]: spec for name, spec in specs.items()},
                    {names[name]: array for name, array in mapped.items()},
                )
        with self._locked():
            if self._at_home(workspace_id, home) != record:
                raise MovedError
            cause = f"{checkpoint.file} is missing, or does not match its checksum"
            raise self._set_aside(workspace_id, cause)

    def take_over(self, record: Record, old_home: str, checkpoint: Checkpoint) -> None:
        """Record a new home. The workspace may now change, so its checkpoint is no longer clean."""
        with self._locked():
            old = self._at_home(record.id, old_home)
            if old is None or old.checkpoint != checkpoint:
                raise MovedError
            self._write(record.model_copy(update={"checkpoint": checkpoint}))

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
            durable.sync_folder(self._root)
        shutil.rmtree(removed, ignore_errors=True)
        return True

    def clear_leftovers(self, workspace_id: str, home: str) -> None:
        """Remove the files that its record does not name. Its home must not be writing one."""
        with self._locked(), contextlib.suppress(MovedError):
            record = self._at_home(workspace_id, home)
            files = list((self._root / workspace_id).iterdir()) if record else []
        checkpoint = record.checkpoint if files and record else None
        for file in files:
            is_ours = file.suffix in (".safetensors", durable.PARTIAL_SUFFIX)
            if is_ours and not (checkpoint and file.name == checkpoint.file):
                file.unlink(missing_ok=True)

    def clear_unfinished(self) -> list[DamagedError]:
        """Remove what crashes have left of workspaces that were being made or deleted."""
        damaged = []
        for removed in self._root.glob(f"*{durable.PARTIAL_SUFFIX}"):
            shutil.rmtree(removed, ignore_errors=True)
        for folder in (self._root / workspace_id for workspace_id in self.list_ids()):
            if os.path.exists(folder / RECORD):
                continue
            with contextlib.suppress(OSError), self._locked():  # reading its record reports that
                if (folder / RECORD).exists():
                    continue
                if any(folder.glob("*.safetensors")):
                    damaged.append(self._set_aside(folder.name, f"{RECORD} is missing"))
                else:
                    shutil.rmtree(folder, ignore_errors=True)
        return damaged


def _is_whole(folder: Path, checkpoint: Checkpoint) -> bool:
    path = folder / checkpoint.file
    return path.exists() and durable.checksum_of(path) == checkpoint.crc32
