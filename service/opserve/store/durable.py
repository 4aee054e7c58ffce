"""Write files so that a crash at any moment leaves the old contents or the new."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_BLOCK_BYTES = 1 << 22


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
    finally:
        os.close(descriptor)


def replace(path: Path, contents: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        write(partial, [contents])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
