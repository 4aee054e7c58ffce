"""Limits, read from copies of /proc and /sys/fs/cgroup laid out as the kernel lays them out."""

import mmap
import os
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve_kernels.host import private_memory, usable_cores, usable_memory

MIB = 1 << 20
CORES = 64
INSTALLED = psutil.virtual_memory().total
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    """The cores and memory seen on a 64-core machine that has these files."""

    def read(cgroup, mounts, files):
        root = tmp_path_factory.mktemp("root")
        contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        contents["proc/self/cgroup"] = cgroup
        other = "25 1 8:1 / /media/caf\udce9 rw,relatime - vfat /dev/sda1 rw"  # not UTF-8
        contents["proc/self/mountinfo"] = "\n".join([other, *mounts])
        for name, text in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(os.fsencode(f"{text}\n"))
        return usable_cores(root), usable_memory(root)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(CORES), raising=False)
        yield read


def v2(top="/", at=""):
    return [f"30 24 0:26 {top} /sys/fs/cgroup{at} rw,nosuid shared:4 - cgroup2 cgroup2 rw"]


def v1(top="/"):
    return [
        f"31 24 0:27 {top} /sys/fs/cgroup/{names} ro master:9 - cgroup cgroup rw,{names}"
        for names in ("cpuset", "cpu,cpuacct", "memory")
    ]


def v1_member(path):
    return f"5:cpuset:/\n4:memory:{path}\n2:cpu,cpuacct:{path}\n0::/"


def v1_files(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


@pytest.mark.parametrize(
    ("share", "cores"),
    [
        ("200000 100000", 2),
        ("150000 100000", 2),
        ("1000 100000", 1),
        ("200000 50000", 4),
        ("9900000 100000", CORES),
        ("max 100000", CORES),
    ],
)
def test_a_cpu_quota_rounds_up_to_whole_cores(limits, share, cores):
    assert limits("0::/", v2(), {"cpu.max": share}) == (cores, INSTALLED)


@pytest.mark.parametrize(
    ("most", "high", "memory"),
    [
        (512 * MIB, "max", 512 * MIB),
        (512 * MIB, 256 * MIB, 256 * MIB),
        (2 * INSTALLED, "max", INSTALLED),
        ("max", "max", INSTALLED),
    ],
)
def test_memory_is_the_least_of_the_limits(limits, most, high, memory):
    assert limits("0::/", v2(), {"memory.max": most, "memory.high": high}) == (CORES, memory)


def test_a_v1_container_sees_its_own_cgroup_at_the_mount_point(limits):
    files = v1_files(".", 300000, 512 * MIB)
    assert limits(v1_member("/docker/ab12"), v1("/docker/ab12"), files) == (3, 512 * MIB)


def test_v1_without_limits(limits):
    assert limits(v1_member("/"), v1(), v1_files(".", -1, V1_NO_LIMIT)) == (CORES, INSTALLED)


def test_a_nested_v1_cgroup_beside_an_empty_v2_hierarchy(limits):
    files = {
        **v1_files(".", -1, V1_NO_LIMIT),
        **v1_files("slurm/job_7", 400000, 512 * MIB),
        **v1_files("slurm/job_7/step_0", -1, V1_NO_LIMIT),
        **v1_files("slurm/job_8", 100000, MIB),
    }
    mounts = v1() + v2(at="/unified")
    assert limits(v1_member("/slurm/job_7/step_0"), mounts, files) == (4, 512 * MIB)


def test_each_v1_controller_has_its_own_path(limits):
    files = {**v1_files("a", 200000, MIB), **v1_files("b", 100000, 512 * MIB)}
    assert limits("4:memory:/b\n2:cpu,cpuacct:/a", v1(), files) == (2, 512 * MIB)


def test_names_with_escapes_and_colons(limits):
    member = r"0::/my\x2dpods.slice/pod:cri:ab12"
    files = {"pod:cri:ab12/memory.max": 512 * MIB, "cpu.max": "200000 100000"}
    assert limits(member, v2(r"/my\134x2dpods.slice"), files) == (2, 512 * MIB)


def test_a_mount_of_another_cgroup_does_not_count(limits):
    files = {"memory.max": MIB, "cpu.max": "1000 100000"}
    assert limits("0::/docker/ab12", v2("/docker/ab"), files) == (CORES, INSTALLED)


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.none() | st.integers(1, CORES)] * 2), min_size=1, max_size=5))
def test_the_tightest_ancestor_binds_a_nested_v2_cgroup(limits, levels):
    files = {}
    for depth, (cores, mebibytes) in enumerate(levels, 1):
        files["in/" * depth + "cpu.max"] = f"{cores * 1000 if cores else 'max'} 1000"
        files["in/" * depth + "memory.max"] = mebibytes * MIB if mebibytes else "max"
    assert limits("0::" + "/in" * len(levels), v2(), files) == (
        min((cores for cores, _ in levels if cores), default=CORES),
        min((mebibytes * MIB for _, mebibytes in levels if mebibytes), default=INSTALLED),
    )


def test_a_system_with_no_cgroups_or_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (psutil.cpu_count(), INSTALLED)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("sharing", "counted"), [(mmap.MAP_PRIVATE, 64), (mmap.MAP_SHARED, 0)])
def test_private_memory_leaves_out_shared_pages(sharing, counted):
    with mmap.mmap(-1, 64 * MIB, flags=sharing) as pages:
        before = private_memory()
        for offset in range(0, len(pages), mmap.PAGESIZE):
            pages[offset] = 1
        assert (private_memory() - before) / MIB == pytest.approx(counted, abs=16)
