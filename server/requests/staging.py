"""Host memory for tensors on their way between the wire and the device.

It comes from the arena. A request that does not fit there gets a mapping of its own, which is not pinned.
"""

import mmap
import os
from typing import NamedTuple

from convserve.core.errors import OverloadedError, TooLargeError
from convserve.core.units import format_bytes
from convserve.server.common.alignment import aligned
from convserve.server.common.shared_memory import SharedRegion, create_memory
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.worker_protocol import ARENA, FRONTEND, Span
from convserve.server.metrics.shared_counters import SharedCounter
from convserve.server.requests.worker_pool import WorkerPool


class StagedBuffers(NamedTuple):
    """One request's buffers."""

    region: SharedRegion
    spans: list[Span]
    views: list[memoryview]
    charge: int
    aligned_bytes: int

    @property
    def overflows(self) -> bool:
        return self.spans[0][0] != ARENA

    def discard(self, index: int, nbytes: int) -> None:
        """Gives the first bytes of a buffer back to the system, unless they are the arena's."""
        offset = self.spans[index][1]
        start, end = offset + -offset % mmap.PAGESIZE, (offset + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if self.overflows and start < end and hasattr(mmap, "MADV_REMOVE"):
            self.region.mapping.madvise(mmap.MADV_REMOVE, start, end - start)


class Staging:
    def __init__(self, arena: Arena, workers: WorkerPool, held: SharedCounter, limit: int) -> None:
        self.limit = limit
        self.arena = arena
        self._workers = workers
        self._held = held

    def acquire(self, sizes: list[int]) -> StagedBuffers:
        """Takes one buffer for each size, of which there must be at least one. The caller must release them."""
        charge, aligned_bytes = sum(sizes), sum(map(aligned, sizes))
        if charge > self.limit:
            raise TooLargeError(
                f"the request's operands and results take {format_bytes(charge)}, "
                f"and the server's inflight_bytes limit is {format_bytes(self.limit)}"
            )
        if not self.try_charge(charge):
            raise OverloadedError(
                f"other requests hold {format_bytes(int(self._held.total()))} of the server's inflight_bytes limit "
                f"of {format_bytes(self.limit)}; try again"
            )
        number, region, offset = ARENA, self.arena.region, self.arena.allocate(aligned_bytes)
        if offset is None:
            try:
                number, region, offset = *self._map(aligned_bytes), 0
            except OSError as error:
                self.discharge(charge)
                raise OverloadedError(f"the server cannot map host memory for the request: {error}") from error
        spans, views = [], []
        for nbytes in sizes:
            spans.append((number, offset))
            views.append(region.view[offset : offset + nbytes])
            offset += aligned(nbytes)
        return StagedBuffers(region, spans, views, charge, aligned_bytes)

    def release(self, staged: StagedBuffers) -> None:
        number, offset = staged.spans[0]
        self.discharge(staged.charge)
        if staged.overflows:
            self._workers.drop_region(number)
            # A traceback may hold the mapping a while longer, but need not hold its pages.
            staged.discard(0, staged.aligned_bytes)
        else:
            self.arena.free(offset, staged.aligned_bytes)

    def try_charge(self, nbytes: int) -> bool:
        return self._held.try_add(nbytes, self.limit)

    def discharge(self, nbytes: int) -> None:
        self._held.add(-nbytes)

    def _map(self, nbytes: int) -> tuple[int, SharedRegion]:
        descriptor = create_memory("overflow", nbytes)
        try:
            region = SharedRegion(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            raise
        return self._workers.add_region(descriptor, nbytes, FRONTEND), region
