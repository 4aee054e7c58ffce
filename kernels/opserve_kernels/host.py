"""The cores and memory this process may use, container limits included."""

import ctypes
import functools
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is version 1's


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _limit(*files: Path) -> list[int]:
    """The numbers in some cgroup files, or nothing where one is absent or says "max" or -1."""
    words = [word for file in files for word in _read(file).split() or [""]]
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _unescape(path: str) -> str:
    """mountinfo writes a space or a backslash in octal, and systemd's names have backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and the visible ones above it, since each one's limit binds it.

    A mount shows the hierarchy from some cgroup down: the container's in a container, but the
    machine's under systemd or Slurm, where the limit is several folders below the mount point.
    """
    memberships = re.findall(r"^\d+:(.*?):(/.*)$", _read(root / "proc/self/cgroup"), re.M)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$",
        _read(root / "proc/self/mountinfo"),
        re.M,
    )
    for top, mount_point, kind, options in mounts:
        if kind == "cgroup" and controller not in options.split(","):
            continue
        name = controller if kind == "cgroup" else ""  # version 2 lists no controllers
        for names, path in memberships:
            own = PurePosixPath(path)
            if name in names.split(",") and own.is_relative_to(_unescape(top)):
                below = own.relative_to(_unescape(top))
                yield from (root / _unescape(mount_point) / up for up in (below, *below.parents))


@functools.cache
def usable_cores(root: Path = _ROOT) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu", root):
        share = _limit(folder / "cpu.max") or _limit(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if share:
            quota, period = share
            cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def usable_memory(root: Path = _ROOT) -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    files = (folder / name for folder in _cgroup_folders("memory", root) for name in _MEMORY_FILES)
    return min([installed, *(limit for file in files for limit in _limit(file))])


def release_free_memory() -> None:
    """glibc keeps the memory that has been freed, until it is asked for it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def private_memory() -> int:
    """This process's resident memory that is shared with no other, or 0 if that is unknown."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
