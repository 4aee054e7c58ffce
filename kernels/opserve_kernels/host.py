"""The cores and memory this process may use, container limits included."""

import functools
import math
import os
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")


def _limit(*files: Path) -> list[int]:
    """The numbers in some cgroup files, or nothing where they are absent or say "no limit"."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


@functools.cache
def usable_cores(cgroup: Path = CGROUP_ROOT) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    share = _limit(cgroup / "cpu.max") or _limit(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    return min(cores, math.ceil(share[0] / share[1])) if share else cores


@functools.cache
def usable_memory(cgroup: Path = CGROUP_ROOT) -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _limit(cgroup / "memory.max") + _limit(cgroup / "memory/memory.limit_in_bytes")
    return min([installed, *limits])


def private_memory() -> int:
    """This process's resident memory that is shared with no other, or 0 if that is unknown."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
