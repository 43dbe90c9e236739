"""Numbers that the worker and its front ends all see. Each process writes only its own row, so none needs a lock."""

import mmap


class Ledger:
    """Made before the front ends are forked."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        # This process's row.
        self.row = 0

    def tallies(self, count: int) -> list["Tally"]:
        rows = self._processes
        cells = memoryview(mmap.mmap(-1, 8 * rows * count)).cast("d")
        return [Tally(self, cells[index * rows : (index + 1) * rows]) for index in range(count)]


class Tally:
    def __init__(self, ledger: Ledger, cells: "memoryview[float]") -> None:
        self._ledger = ledger
        self._cells = cells

    def total(self) -> float:
        return sum(self._cells)

    def add(self, amount: float) -> None:
        self._cells[self._ledger.row] += amount

    def claim(self, amount: float, limit: float) -> bool:
        """It adds before it looks, so that of two processes that race for the last room, at most one gets it."""
        self.add(amount)
        if self.total() <= limit:
            return True
        self.add(-amount)
        return False
