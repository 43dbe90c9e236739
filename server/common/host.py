"""Facts about this machine."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_THIS_PROCESS = Path("/proc/self")


def memory_bytes() -> int:
    """Physical memory, or the lower limit that a container, Slurm or systemd has set."""
    total = psutil.virtual_memory().total
    for folder in _cgroups("memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            total = min(total, limit)
    return total


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in v1 and v2. The limits of each apply."""
    with suppress(OSError, LookupError, ValueError):
        memberships = (line.split(":", 2) for line in _lines(_THIS_PROCESS / "cgroup"))
        # The line for v2 names no controller.
        paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
        for line in _lines(_THIS_PROCESS / "mountinfo"):
            mount, _, file_system = line.partition(" - ")
            kind, *_, options = file_system.split(" ")
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                root, mount_point = map(_unescape, mount.split(" ")[3:5])
                path = paths.get(controller if kind == "cgroup" else "", PurePosixPath(root))
                # A container may have only its own part of the tree mounted.
                inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount_point, each) for each in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescape(text: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _numbers(*paths: Path) -> list[int]:
    """Empty if a file is missing, or says "max" for no limit."""
    with suppress(OSError, ValueError):
        return [int(word) for path in paths for word in path.read_text().split()]
    return []


def cpu_count() -> int:
    """The number of cores, or the share of them that a container, Slurm or systemd allows."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            # v1 writes -1 for no limit.
            case [quota, period] if quota > 0 and period > 0:
                count = min(count, -(-quota // period))
    return count


def boot_id() -> str:
    """Empty where the system does not tell one boot from another."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
