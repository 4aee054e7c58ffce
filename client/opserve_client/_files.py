"""Helpers for reading and writing files of any format."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    """Refuse the short text file that a clone without Git LFS has in a large file's place."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError("it is a Git LFS pointer; fetch the real file with `git lfs pull`")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and rename it to `path` on success.

    The file gets the mode of the one that it replaces, or else the default mode, whatever mode its
    writer sets.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():  # a device or a pipe would be replaced by a file
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        scratch = Path(folder, path.name)
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        scratch.chmod(mode)
        scratch.replace(target)
