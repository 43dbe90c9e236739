"""Facts about this machine."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


def memory_bytes() -> int:
    """Physical memory, or the container's share of it."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def used_memory_bytes() -> int | None:
    with suppress(OSError, LookupError, ValueError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return 1024 * (int(fields["MemTotal:"]) - int(fields["MemAvailable:"]))
    return None


class Utilisation:
    """The share of time that the machine's cores are busy."""

    def __init__(self) -> None:
        self._busy = self._total = 0

    def since_last_asked(self) -> float | None:
        with suppress(OSError, ValueError, ZeroDivisionError):
            user, nice, system, idle, waiting, *others = map(int, Path("/proc/stat").read_text().split()[1:9])
            busy = user + nice + system + sum(others)
            share = (busy - self._busy) / (busy + idle + waiting - self._total)
            self._busy, self._total = busy, busy + idle + waiting
            return min(max(share, 0.0), 1.0)
        return None


class ProcessUse(NamedTuple):
    private_bytes: int
    threads: int
    descriptors: int
    cpu_seconds: float


def process_use(pid: int) -> ProcessUse | None:
    """None if there is no such process, and outside Linux."""
    with suppress(OSError, LookupError, ValueError):
        folder = Path(f"/proc/{pid}")
        resident, shared = map(int, (folder / "statm").read_text().split()[1:3])
        # From the third field on, since the second may hold spaces.
        stat = (folder / "stat").read_text().rpartition(")")[2].split()
        nbytes, ticks = (resident - shared) * os.sysconf("SC_PAGE_SIZE"), int(stat[11]) + int(stat[12])
        return ProcessUse(nbytes, int(stat[17]), len(os.listdir(folder / "fd")), ticks / os.sysconf("SC_CLK_TCK"))
    return None


def cpu_count() -> int:
    """The cores, or the container's share of them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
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
