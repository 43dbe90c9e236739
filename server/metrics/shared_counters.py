"""Numbers that several processes see. Each process writes only its own row, so none needs a lock."""

import bisect
import math
import os
import weakref

from convserve.server.common.shared_memory import Region, create_memory

# Only the pages that are used take memory.
_BYTES = 2**20
BUCKETS = (
    *(1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf),
)


class Ledger:
    """A fork shares it. So does a process that is given its descriptor, and takes the same parts in the same order."""

    def __init__(self, processes: int = 1, descriptor: int | None = None) -> None:
        self.descriptor = create_memory("ledger", _BYTES * processes) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._unused = Region(self.descriptor, _BYTES * processes).view
        self._processes = processes
        # This process's row.
        self.row = 0

    def tally(self) -> "Tally":
        return Tally(self, self.numbers(self._processes))

    def tallies(self, count: int) -> list["Tally"]:
        return [self.tally() for _ in range(count)]

    def numbers(self, count: int) -> "memoryview[float]":
        return self._take(8 * count).cast("d")

    def text(self, nbytes: int) -> "Text":
        return Text(self._take(nbytes))

    def _take(self, nbytes: int) -> memoryview:
        taken, self._unused = self._unused[:nbytes], self._unused[nbytes:]
        return taken


class Tally:
    def __init__(self, ledger: Ledger, cells: "memoryview[float]") -> None:
        self._ledger = ledger
        self._cells = cells

    def total(self) -> float:
        return sum(self._cells)

    def add(self, amount: float) -> None:
        self._cells[self._ledger.row] += amount

    def set(self, amount: float) -> None:
        """Of this process's row."""
        self._cells[self._ledger.row] = amount

    def claim(self, amount: float, limit: float) -> bool:
        """It adds before it looks, so that of two processes that race for the last room, at most one gets it."""
        self.add(amount)
        if self.total() <= limit:
            return True
        self.add(-amount)
        return False


class Histogram:
    def __init__(self, ledger: Ledger) -> None:
        self.counts = ledger.tallies(len(BUCKETS))
        self.seconds = ledger.tally()

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKETS, seconds)].add(1)
        self.seconds.add(seconds)


class Text:
    """It is cut to fit."""

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    def read(self) -> str:
        return bytes(self._cells).rstrip(b"\0").decode(errors="replace")

    def write(self, text: str) -> None:
        size = len(self._cells)
        self._cells[:] = text.encode()[:size].ljust(size, b"\0")
