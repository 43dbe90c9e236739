"""Host memory for tensors on their way between the wire and the device.

It is cut from the arena. A request that does not fit there gets a mapping of its own, which is not pinned.
"""

import mmap
import os
from typing import NamedTuple

from convserve.core.errors import OverloadedError, TooLargeError
from convserve.core.units import format_bytes
from convserve.server.common.alignment import aligned
from convserve.server.common.shared_memory import Region, create_memory
from convserve.server.ipc.arena import Arena
from convserve.server.metrics.shared_counters import Tally
from convserve.server.requests.worker_pool import Crew
from convserve.server.tasks import ARENA


class Staged(NamedTuple):
    """One request's buffers."""

    region: Region
    places: list[tuple[int, int]]
    views: list[memoryview]
    charge: int
    span: int

    @property
    def overflows(self) -> bool:
        return self.places[0][0] != ARENA

    def discard(self, index: int, nbytes: int) -> None:
        """Gives the first bytes of a buffer back to the system, unless they are the arena's."""
        offset = self.places[index][1]
        start, end = offset + -offset % mmap.PAGESIZE, (offset + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if self.overflows and start < end and hasattr(mmap, "MADV_REMOVE"):
            self.region.mapping.madvise(mmap.MADV_REMOVE, start, end - start)


class Staging:
    def __init__(self, arena: Arena, crew: Crew, held: Tally, limit: int) -> None:
        self.limit = limit
        self._arena = arena
        self._crew = crew
        self._held = held

    def acquire(self, sizes: list[int]) -> Staged:
        """At least one size. The caller must release what it gets."""
        charge, span = sum(sizes), sum(map(aligned, sizes))
        if charge > self.limit:
            raise TooLargeError(
                f"the request's operands and results take {format_bytes(charge)}, "
                f"and the server's inflight_bytes limit is {format_bytes(self.limit)}"
            )
        if not self._held.claim(charge, self.limit):
            raise OverloadedError(
                f"other requests hold {format_bytes(int(self._held.total()))} of the server's inflight_bytes limit "
                f"of {format_bytes(self.limit)}; try again"
            )
        number, region, offset = ARENA, self._arena.region, self._arena.cut(span)
        if offset is None:
            try:
                number, region, offset = *self._map(span), 0
            except OSError as error:
                self._held.add(-charge)
                raise OverloadedError(f"the server cannot map host memory for the request: {error}") from error
        places, views = [], []
        for nbytes in sizes:
            places.append((number, offset))
            views.append(region.view[offset : offset + nbytes])
            offset += aligned(nbytes)
        return Staged(region, places, views, charge, span)

    def release(self, staged: Staged) -> None:
        number, offset = staged.places[0]
        self._held.add(-staged.charge)
        if staged.overflows:
            self._crew.drop_region(number)
            # A traceback may hold the mapping a while longer, but need not hold its pages.
            staged.discard(0, staged.span)
        else:
            self._arena.rejoin(offset, staged.span)

    def _map(self, nbytes: int) -> tuple[int, Region]:
        descriptor = create_memory("overflow", nbytes)
        try:
            region = Region(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            raise
        return self._crew.add_region(descriptor, nbytes, pin=False), region
