"""The staging memory: each worker pins it once, and every front end allocates its requests' buffers from it."""

import fcntl
import mmap
import os
import re
import time

from convserve.server.common.shared_memory import SharedRegion, create_memory

_PAGE_BYTES = 2**14
_FREE = b"\0"
# The lock is held for microseconds, so after this long its holder is taken to be frozen.
_LOCK_SECONDS = 0.05


class Arena:
    """Made before the front ends are forked. A lock on its file guards the table of each page's owner."""

    def __init__(self, nbytes: int) -> None:
        pages = max(_pages(nbytes), 1)
        self.descriptor = create_memory("staging", pages * _PAGE_BYTES)
        self.region = SharedRegion(self.descriptor, pages * _PAGE_BYTES)
        self._table = mmap.mmap(-1, pages)
        self._mark = b"\1"
        # The first page and the length of each run that is free, but not yet marked so.
        self._freed: list[tuple[int, int]] = []
        self._lock_is_stuck = False

    def take_row(self, row: int) -> list[tuple[int, int]]:
        """Makes `row` this process's. Returns the offsets and sizes that its last process left allocated."""
        self._mark = bytes([row + 1])
        left = re.finditer(re.escape(self._mark) + b"+", self._table[:])
        return [(run.start() * _PAGE_BYTES, len(run[0]) * _PAGE_BYTES) for run in left]

    def allocate(self, nbytes: int) -> int | None:
        """Returns the lowest offset with room, whose memory is the likeliest to be cached, or None."""
        pages = _pages(nbytes)
        if pages > len(self._table) or not self._lock():
            return None
        try:
            self._mark_freed()
            first = self._table.find(_FREE * pages, 0)
            if first < 0:
                return None
            self._table[first : first + pages] = self._mark * pages
            return first * _PAGE_BYTES
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def free(self, offset: int, nbytes: int) -> None:
        self._freed.append((offset // _PAGE_BYTES, _pages(nbytes)))
        if self._lock():
            self._mark_freed()
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _mark_freed(self) -> None:
        while self._freed:
            first, pages = self._freed.pop()
            self._table[first : first + pages] = _FREE * pages

    def _lock(self) -> bool:
        """Gives up on a frozen holder, which would otherwise freeze every other front end."""
        deadline = None
        while True:
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                deadline = deadline or time.monotonic() + _LOCK_SECONDS
                if self._lock_is_stuck or time.monotonic() > deadline:
                    self._lock_is_stuck = True
                    return False
                os.sched_yield()
            else:
                self._lock_is_stuck = False
                return True


def _pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE_BYTES)
