"""The state folder: its format's number, and the locks of the processes that share it."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import orjson

from opserve.problems import StartError
from opserve.state import durable
from opserve.version import VERSION

FORMAT = 2
_FORMAT_FILE, _LOCK_FILE = "format.json", "lock"
_TEMPORARY_PREFIX = "opserve-temporary-ops-"
# Each lock is one byte of one file, so any number of them take one descriptor. They are POSIX
# locks, which network file systems support, and which end with their process.
_SERVICE, _CHANGE, _FIRST_OTHER = 0, 1, 2


class StateFolder:
    """A state folder and its locks. POSIX locks are per process, so they do not exclude threads."""

    def __init__(self, path: Path, *, is_shared: bool, is_temporary: bool = False) -> None:
        """`is_shared` means that the other front ends of a Ray pool use the folder too."""
        self.path = path.resolve()
        self.is_temporary = is_temporary
        self.path.mkdir(parents=True, exist_ok=True)
        self._locks = os.open(self.path / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        if not self._try(fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX, _SERVICE):
            os.close(self._locks)
            raise StartError(
                f"--state-dir: another service is using {self.path}; give each its own folder"
            )
        with self.changing():
            self._check_format()

    @classmethod
    def temporary(cls) -> "StateFolder":
        """Make a temporary folder, for a service with no --state-dir, and remove abandoned ones."""
        for left in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"):
            with contextlib.suppress(OSError, StartError):
                if left.lstat().st_uid == os.getuid() and (left / _FORMAT_FILE).exists():
                    cls(left, is_shared=False, is_temporary=not left.is_symlink()).close()
        made = tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX)
        # systemd clears old files out of /tmp, but spares a folder that has this kind of lock.
        fcntl.flock(os.open(made, os.O_RDONLY), fcntl.LOCK_SH)
        return cls(Path(made), is_shared=False, is_temporary=True)

    def _check_format(self) -> None:
        file = self.path / _FORMAT_FILE
        if not file.exists():
            durable.replace(file, orjson.dumps({"format": FORMAT}) + b"\n")
            durable.sync_folder(self.path.parent)
        try:
            found = orjson.loads(file.read_bytes())["format"]
        except (ValueError, LookupError, TypeError):
            found = None
        if type(found) is not int or found < 1:
            raise StartError(f'--state-dir: expected {file} to hold {{"format": {FORMAT}}}')
        if found > FORMAT:
            raise StartError(
                f"--state-dir: {self.path} has format {found}, from a later release, and opserve "
                f"{VERSION} opens formats up to {FORMAT}; upgrade, or give another folder"
            )
        if found < FORMAT:
            # Earlier records are read as they are. One digit changes in place, which a crash cannot
            # tear and a full disk cannot refuse.
            with file.open("r+b") as opened:
                os.pwrite(opened.fileno(), b"%d" % FORMAT, opened.read().index(b"%d" % found))
                os.fsync(opened.fileno())

    def _try(self, kind: int, byte: int) -> bool:
        try:
            fcntl.lockf(self._locks, kind | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock that lets one process at a time make a change."""
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, _CHANGE)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _CHANGE)

    def hold(self, key: str) -> None:
        """Tell the other processes that this one uses whatever has this hexadecimal id."""
        fcntl.lockf(self._locks, fcntl.LOCK_SH, 1, _byte_of(key))

    def let_go(self, key: str) -> bool:
        """Release an id, and return whether no other process holds it. Call it while `changing`."""
        is_free = self._try(fcntl.LOCK_EX, _byte_of(key))
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _byte_of(key))
        return is_free

    def close(self) -> None:
        if self.is_temporary:
            shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._locks)


def _byte_of(key: str) -> int:
    return _FIRST_OTHER + int(key[:15], 16)
