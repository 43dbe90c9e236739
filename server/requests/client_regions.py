"""Regions of memory that a client on this host shares with the worker.

The server makes and seals each region, so it opens nothing that a client names. Every span is checked against
the client's own regions, and a region stays mapped while a request uses it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convserve.core.errors import InvalidArgumentError, OverloadedError, TooLargeError
from convserve.core.messages import SPAN_ALIGNMENT
from convserve.core.units import format_bytes
from convserve.server.common.shared_memory import create_memory
from convserve.server.ipc.worker_protocol import Span
from convserve.server.metrics.shared_counters import SharedCounter
from convserve.server.requests.worker_pool import WorkerPool

# A minimum charge makes the limit bound the number of regions too.
_MIN_CHARGE = 2**20


@dataclass
class _Shared:
    nbytes: int
    # One for each request that uses the region, and one for the client until it unmaps it.
    references: int = 1


class ClientRegions:
    """The regions of one client, whose lanes all reach this front end."""

    def __init__(self, workers: WorkerPool, held: SharedCounter, limit: int) -> None:
        self._workers = workers
        self._held = held
        self._limit = limit
        self._mapped: dict[int, _Shared] = {}
        self._usable: set[int] = set()
        self.lanes = 0

    def map(self, nbytes: int) -> tuple[int, int]:
        """Makes a region. Returns its number, and a descriptor that stays open as long as the region lasts."""
        charge = max(nbytes, _MIN_CHARGE)
        if not nbytes:
            raise InvalidArgumentError("map_bytes is 0; use 1 or more")
        if charge > self._limit or not self._held.try_add(charge, self._limit):
            raise (TooLargeError if charge > self._limit else OverloadedError)(
                f"{format_bytes(nbytes)} more would pass the server's shared_bytes limit of {format_bytes(self._limit)}"
            )
        try:
            descriptor = create_memory("shared", nbytes)
        except OSError as error:
            self._held.add(-charge)
            raise OverloadedError(f"the server cannot make shared memory: {error}") from error
        region = self._workers.add_region(descriptor, nbytes, pin=True)
        self._mapped[region] = _Shared(nbytes)
        self._usable.add(region)
        return region, descriptor

    def unmap(self, region: int) -> None:
        if region in self._usable:
            self._usable.remove(region)
            self._decref(region)

    def acquire(self, spans: Sequence[Span], sizes: Sequence[int], operands: int) -> None:
        """Checks a request's spans and holds their regions. The first `operands` spans are inputs, the rest results."""
        for index, (region, offset) in enumerate(spans):
            if region not in self._usable:
                raise InvalidArgumentError(f"a span names region {region}, which this client has not mapped")
            end = offset + sizes[index]
            if offset % SPAN_ALIGNMENT or end > self._mapped[region].nbytes:
                raise InvalidArgumentError(
                    f"a span of {sizes[index]} bytes starts at {offset}; it must start at a multiple of "
                    f"{SPAN_ALIGNMENT}, and end within its region's {self._mapped[region].nbytes} bytes"
                )
            if index < operands:
                continue
            for earlier in range(index):
                other, start = spans[earlier]
                if other == region and max(start, offset) < min(start + sizes[earlier], end):
                    raise InvalidArgumentError("the span of a result overlaps another span")
        for region, _ in spans:
            self._mapped[region].references += 1

    def release(self, spans: Iterable[Span]) -> None:
        for region, _ in spans:
            self._decref(region)

    def close(self) -> None:
        for region in list(self._usable):
            self.unmap(region)

    def _decref(self, region: int) -> None:
        shared = self._mapped[region]
        shared.references -= 1
        if not shared.references:
            del self._mapped[region]
            self._workers.drop_region(region)
            self._held.add(-max(shared.nbytes, _MIN_CHARGE))


class ClientSpans(NamedTuple):
    """Where a request on a lane has its chunked operands, and wants its results."""

    regions: ClientRegions
    operands: list[Span]
    results: list[Span]
