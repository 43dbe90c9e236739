"""The host's limits, from file trees laid out as proc(5) and cgroups(7) describe."""

import os

import pytest

from convserve.server.common import host

MIB = 2**20
CORES = 64
PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
V2 = "35 24 0:30 {root} {top} rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "36 27 0:32 / {top} rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 {root} {top}/cpu,cpuacct rw shared:3 master:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "39 36 0:35 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "40 36 0:36 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / {top}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_UNLIMITED = 9223372036854771712

# The lines of /proc/self/cgroup, the mounts, their root, the files below them, and the memory and cores to expect.
LAYOUTS = {
    "systemd, v2": (
        "0::/system.slice/conv.service",
        V2,
        "/",
        {
            "system.slice/memory.max": 300 * MIB,
            "system.slice/cpu.max": "max 100000",
            "system.slice/conv.service/memory.max": 200 * MIB,
            "system.slice/conv.service/cpu.max": "250000 100000",
            "system.slice/other.service/memory.max": MIB,
        },
        (200 * MIB, 3),
    ),
    "Slurm, v2: the job has the limit, and the task none": (
        "0::/slurm/job_7/step_0/task_0",
        V2,
        "/",
        {
            "slurm/cpu.max": "50000 100000",
            "slurm/job_7/memory.max": 100 * MIB,
            "slurm/job_7/step_0/task_0/memory.max": "max",
        },
        (100 * MIB, 1),
    ),
    "Slurm, v1": (
        "4:memory:/slurm/job_7/step_0\n3:cpuset:/other\n2:cpu,cpuacct:/slurm/job:8\n0::/",
        V1,
        "/",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 100 * MIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": MIB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job:8/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/slurm/job:8/cpu.cfs_period_us": 50000,
        },
        (100 * MIB, 4),
    ),
    "container with a cgroup namespace": (
        "0::/",
        V2,
        "/",
        {"memory.max": 64 * MIB, "cpu.max": "200000 100000"},
        (64 * MIB, 2),
    ),
    "container with part of the tree mounted": (
        "4:memory:/pod\\x2d1/inner",
        V1,
        "/pod\\134x2d1",
        {"memory/memory.limit_in_bytes": 64 * MIB, "memory/inner/memory.limit_in_bytes": 32 * MIB},
        (32 * MIB, CORES),
    ),
    "no limit": ("0::/a", V2, "/", {"a/memory.max": "max", "a/cpu.max": "max 100000"}, (PHYSICAL, CORES)),
    "unknown format": ("nonsense", V2, "/", {}, (PHYSICAL, CORES)),
}


@pytest.fixture(autouse=True)
def process(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_THIS_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(CORES), raising=False)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_lowest_limit_of_the_cgroup_and_its_ancestors(tmp_path, name):
    memberships, mounts, root, files, expected = LAYOUTS[name]
    top = tmp_path / "cgroup tree"
    (tmp_path / "cgroup").write_text(f"{memberships}\n")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=str(top).replace(" ", "\\040")))
    for path, content in files.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text(f"{content}\n")
    assert (host.memory_bytes(), host.cpu_count()) == expected


def test_a_system_with_no_proc():
    assert (host.memory_bytes(), host.cpu_count()) == (PHYSICAL, CORES)
