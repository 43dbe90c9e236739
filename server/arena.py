"""The staging memory that each worker pins once, and that every front end cuts its requests' buffers from."""

import fcntl
import mmap
import re

from convserve.server.regions import Region, create_memory

_PAGE_BYTES = 2**14
_FREE = b"\0"


class Arena:
    """Made before the front ends are forked. A lock on its file guards the table of who has each page."""

    def __init__(self, nbytes: int) -> None:
        pages = max(_pages(nbytes), 1)
        self.descriptor = create_memory("staging", pages * _PAGE_BYTES)
        self.region = Region(self.descriptor, pages * _PAGE_BYTES)
        self._table = mmap.mmap(-1, pages)
        self._mark = b"\1"

    def take_row(self, row: int) -> list[tuple[int, int]]:
        """Returns the offsets and sizes that the row's last process left, which a worker may still be using."""
        self._mark = bytes([row + 1])
        left = re.finditer(re.escape(self._mark) + b"+", self._table[:])
        return [(run.start() * _PAGE_BYTES, len(run[0]) * _PAGE_BYTES) for run in left]

    def cut(self, nbytes: int) -> int | None:
        """The lowest offset with room, whose memory is the likeliest to be in a cache."""
        pages = _pages(nbytes)
        if pages > len(self._table):
            return None
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            first = self._table.find(_FREE * pages, 0)
            if first < 0:
                return None
            self._table[first : first + pages] = self._mark * pages
            return first * _PAGE_BYTES
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def rejoin(self, offset: int, nbytes: int) -> None:
        first, pages = offset // _PAGE_BYTES, _pages(nbytes)
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        self._table[first : first + pages] = _FREE * pages
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


def _pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE_BYTES)
