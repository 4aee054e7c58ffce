"""Write files so that a crash at any moment leaves the old contents or the new."""

import errno
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from opserve.problems import ProblemError

PARTIAL_SUFFIX = ".partial"
_BLOCK_BYTES = 1 << 22


class UnsyncedError(OSError):
    """A change was made, and every reader sees it, but a power cut may undo it."""

    def problem(self) -> ProblemError:
        return ProblemError(
            "not_durable",
            f"the change was made, but the disk did not confirm it ({self.strerror}), so a power "
            "cut may undo it; the older files are kept",
        )


def write(path: Path, pieces: Iterable[bytes | memoryview], *, sync: bool = True) -> int:
    """Write a file and sync it to disk. Returns its CRC-32."""
    checksum = 0
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    return checksum


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def sync_folder(folder: Path) -> None:
    """Sync a folder, which is what makes a new or renamed file's name durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some SMB and FUSE mounts cannot sync a folder, and have no stronger promise to give.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def confirm(folder: Path) -> None:
    """Sync a folder in which a change has just been made. Raises UnsyncedError."""
    try:
        sync_folder(folder)
    except OSError as error:
        raise UnsyncedError(error.errno, error.strerror, os.fspath(folder)) from None


def is_confirmed(folder: Path) -> bool:
    """Whether a folder's records are durable, so that the files of older ones may be removed."""
    try:
        sync_folder(folder)
    except OSError:
        return False
    return True


def replace(path: Path, contents: bytes) -> None:
    """After UnsyncedError the file has the new contents, and after any other error the old."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        write(partial, [contents])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    confirm(path.parent)
