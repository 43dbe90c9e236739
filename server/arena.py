"""The staging memory that the worker pins once, and that every front end cuts its requests' buffers from."""

import fcntl
import mmap

from convserve.server.regions import Region, create_memory

_PAGE_BYTES = 2**14
_FREE, _TAKEN = b"\0", b"\1"


class Arena:
    """Made before the front ends are forked. A lock on its file guards the table of its pages."""

    def __init__(self, nbytes: int) -> None:
        pages = max(_pages(nbytes), 1)
        self._descriptor = create_memory("staging", pages * _PAGE_BYTES)
        self.region = Region(self._descriptor, pages * _PAGE_BYTES)
        self._table = mmap.mmap(-1, pages)

    def cut(self, nbytes: int) -> int | None:
        """The lowest offset with room, whose memory is the likeliest to be in a cache."""
        pages = _pages(nbytes)
        if pages > len(self._table):
            return None
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            first = self._table.find(_FREE * pages, 0)
            if first < 0:
                return None
            self._table[first : first + pages] = _TAKEN * pages
            return first * _PAGE_BYTES
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def rejoin(self, offset: int, nbytes: int) -> None:
        first, pages = offset // _PAGE_BYTES, _pages(nbytes)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        self._table[first : first + pages] = _FREE * pages
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE_BYTES)
