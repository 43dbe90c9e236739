"""Host memory for tensors on their way between the wire and the device.

Buffers are cut from one arena, which the engine pins once. What does not fit gets a mapping of its own.
On Linux every mapping is a memfd, which another process can share. Nothing here touches a GPU.
"""

import bisect
import mmap
import os
import threading
from dataclasses import dataclass

import numpy as np

from convserve.core.errors import OverloadedError, TooLargeError
from convserve.core.units import format_bytes
from convserve.server.engines.base import aligned


class Region:
    def __init__(self, nbytes: int) -> None:
        if hasattr(os, "memfd_create"):
            with open(os.memfd_create("convserve-staging"), "r+b", buffering=0) as file:
                file.truncate(nbytes)
                self.mapping = mmap.mmap(file.fileno(), nbytes)
        else:
            self.mapping = mmap.mmap(-1, nbytes)
        self.nbytes = nbytes
        self.address: int = np.frombuffer(self.mapping, np.uint8).ctypes.data


@dataclass(frozen=True)
class HostBuffer:
    region: Region
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.region.address + self.offset

    @property
    def view(self) -> memoryview:
        return memoryview(self.region.mapping)[self.offset : self.offset + self.nbytes]


class Staging:
    """Thread-safe."""

    def __init__(self, arena_bytes: int, limit: int) -> None:
        self.arena = Region(aligned(max(arena_bytes, mmap.PAGESIZE)))
        self.limit = limit
        self.held_bytes = 0
        self._lock = threading.RLock()
        # (start, end), in order and never adjacent.
        self._gaps = [(0, self.arena.nbytes)]

    def acquire(self, sizes: list[int]) -> list[HostBuffer]:
        """All of one request's buffers, or none."""
        total = sum(sizes)
        if total > self.limit:
            raise TooLargeError(
                f"the request's operands and results take {format_bytes(total)}, "
                f"and the server's inflight_bytes limit is {format_bytes(self.limit)}"
            )
        with self._lock:
            if self.held_bytes + total > self.limit:
                raise OverloadedError(
                    f"other requests hold {format_bytes(self.held_bytes)} of the server's inflight_bytes limit "
                    f"of {format_bytes(self.limit)}; try again"
                )
            buffers: list[HostBuffer] = []
            try:
                for nbytes in sizes:
                    buffers.append(self._cut(nbytes))
                    self.held_bytes += nbytes
            except OSError as error:
                self.release(buffers)
                raise OverloadedError(f"the server cannot map host memory for the request: {error}") from error
        return buffers

    def release(self, buffers: list[HostBuffer]) -> None:
        with self._lock:
            for buffer in buffers:
                self.held_bytes -= buffer.nbytes
                if buffer.region is self.arena and buffer.nbytes:
                    self._rejoin(buffer.offset, buffer.offset + aligned(buffer.nbytes))
        for buffer in buffers:
            # A traceback may hold the mapping a while longer, but need not hold its pages.
            if buffer.region is not self.arena and hasattr(mmap, "MADV_REMOVE"):
                buffer.region.mapping.madvise(mmap.MADV_REMOVE)

    def _cut(self, nbytes: int) -> HostBuffer:
        if nbytes == 0:
            return HostBuffer(self.arena, 0, 0)
        for index, (start, end) in enumerate(self._gaps):
            if (rest := start + aligned(nbytes)) <= end:
                self._gaps[index : index + 1] = [(rest, end)] if rest < end else []
                return HostBuffer(self.arena, start, nbytes)
        return HostBuffer(Region(nbytes), 0, nbytes)

    def _rejoin(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
