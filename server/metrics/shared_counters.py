"""Counters that several processes see. Each process writes only its own row, so none needs a lock."""

import bisect
import math
import os
import weakref
from collections.abc import Sequence

from convserve.server.common.shared_memory import SharedRegion, create_memory

# Only the pages that are used take memory.
_BYTES_PER_PROCESS = 2**20

SECONDS_BUCKETS = (
    *(1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf),
)
SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, math.inf)


class CounterBlock:
    """Shared memory that is handed out piece by piece.

    A forked process shares it. So does one that is given its descriptor, and takes the same pieces in the same order.
    """

    def __init__(self, processes: int = 1, descriptor: int | None = None) -> None:
        nbytes = _BYTES_PER_PROCESS * processes
        self.descriptor = create_memory("counters", nbytes) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.unused = SharedRegion(self.descriptor, nbytes).view
        self.processes = processes
        # This process's row.
        self.row = 0

    def numbers(self, count: int) -> "memoryview[float]":
        return self.take(8 * count).cast("d")

    def take(self, nbytes: int) -> memoryview:
        taken, self.unused = self.unused[:nbytes], self.unused[nbytes:]
        return taken


class SharedCounter:
    """The sum of one number for each process. It serves as a gauge too."""

    def __init__(self, block: CounterBlock) -> None:
        self._block = block
        self._rows = block.numbers(block.processes)

    def total(self) -> float:
        return sum(self._rows)

    def add(self, amount: float) -> None:
        self._rows[self._block.row] += amount

    def set(self, amount: float) -> None:
        """Sets this process's share of the total."""
        self._rows[self._block.row] = amount

    def clear_row(self, row: int) -> None:
        """Drops the share of a process that has ended."""
        self._rows[row] = 0

    def try_add(self, amount: float, limit: float) -> bool:
        """Adds before it checks, so that of two processes that race for the last room, at most one gets it."""
        self._rows[self._block.row] += amount
        if sum(self._rows) <= limit:
            return True
        self.add(-amount)
        return False


class SharedHistogram:
    def __init__(self, block: CounterBlock, buckets: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.buckets = buckets
        self.counts = [SharedCounter(block) for _ in buckets]
        self.sum = SharedCounter(block)

    def observe(self, amount: float) -> None:
        self.counts[bisect.bisect_left(self.buckets, amount)].add(1)
        self.sum.add(amount)


class SharedText:
    """A string that is cut to a fixed number of bytes."""

    def __init__(self, block: CounterBlock, nbytes: int) -> None:
        self._bytes = block.take(nbytes)
        self._written: str | None = None

    def read(self) -> str:
        return bytes(self._bytes).rstrip(b"\0").decode(errors="replace")

    def write(self, text: str) -> None:
        if text != self._written:
            size, self._written = len(self._bytes), text
            self._bytes[:] = text.encode()[:size].ljust(size, b"\0")
