"""Regions of memory that a client on this host shares with the worker: the host's, or a GPU's.

The server makes each region, so it opens nothing that a client names. Every span is checked against
the client's own regions, and a region stays mapped while a request uses it.
"""

import itertools
import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from convserve.core.errors import InvalidArgumentError, OverloadedError, TooLargeError, UnavailableError
from convserve.core.records import GPU_REGION_MULTIPLE
from convserve.core.units import format_bytes
from convserve.server.common.shared_memory import create_memory
from convserve.server.ipc.spans import check_spans
from convserve.server.ipc.worker_protocol import FRONTEND, Span
from convserve.server.metrics.shared_counters import SharedCounter
from convserve.server.requests.worker_client import WorkerClient
from convserve.server.requests.worker_pool import WorkerPool

# A minimum charge makes the limit bound the number of regions too.
_MIN_CHARGE = 2**20

_client_numbers = itertools.count(FRONTEND + 1)


@dataclass
class _Shared:
    nbytes: int
    # One for each request that uses the region, and one for the client until it unmaps it.
    references: int = 1
    # The worker that made it, if it is in a GPU's memory. That worker counts it, and it ends with that worker.
    worker: WorkerClient | None = None
    # For one in the host's memory. This process maps it only once a job's bytes pass through it.
    descriptor: int = -1
    view: memoryview | None = None


class ClientRegions:
    """The regions of one client, whose lanes all reach this front end."""

    def __init__(self, workers: WorkerPool, held: SharedCounter, limit: int) -> None:
        self._workers = workers
        self._held = held
        self._limit = limit
        self._mapped: dict[int, _Shared] = {}
        self._usable: set[int] = set()
        self.lanes = 0
        self.client = next(_client_numbers)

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
        region = self._workers.add_region(descriptor, nbytes, self.client)
        self._mapped[region] = _Shared(nbytes, descriptor=descriptor)
        self._usable.add(region)
        return region, descriptor

    async def map_on_gpu(self, uuid: bytes, nbytes: int) -> tuple[int, int]:
        """Makes a region. Returns its number, and a descriptor that the caller must close."""
        if not nbytes or nbytes % GPU_REGION_MULTIPLE:
            raise InvalidArgumentError(f"map_bytes is {nbytes}; with map_gpu, use a multiple of {GPU_REGION_MULTIPLE}")
        worker, region = self._workers.on_gpu(uuid), self._workers.new_region_number()
        try:
            descriptor = await worker.export(region, nbytes, self.client)
        except BaseException as error:
            worker.unmap(region)
            if isinstance(error, OSError) and not isinstance(error, UnavailableError):
                raise OverloadedError(f"the server cannot pass device memory on: {error}") from error
            raise
        self._mapped[region] = _Shared(nbytes, worker=worker)
        self._usable.add(region)
        return region, descriptor

    def worker_for(self, spans: Iterable[Span]) -> WorkerClient | None:
        """The worker in whose device's memory some of the spans lie."""
        workers = {shared.worker for region, _ in spans if (shared := self._mapped.get(region)) and shared.worker}
        if not all(worker.is_up for worker in workers):
            raise UnavailableError("a span's region has ended with its worker; map another, and try again")
        if len(workers) > 1:
            raise InvalidArgumentError("the spans lie in the memory of several GPUs")
        return workers.pop() if workers else None

    def unmap(self, region: int) -> None:
        if region in self._usable:
            self._usable.remove(region)
            self._decref(region)

    def acquire(self, spans: Sequence[Span], sizes: Sequence[int], operands: int) -> None:
        """Checks a request's spans and holds their regions. The first `operands` spans are inputs, the rest results."""
        check_spans(spans, sizes, operands, self._usable_bytes)
        for region, _ in spans:
            self._mapped[region].references += 1

    def release(self, spans: Iterable[Span]) -> None:
        for region, _ in spans:
            self._decref(region)

    @contextmanager
    def viewed(self, region: int) -> Iterator[memoryview | None]:
        """Holds a region of the host's memory. Gives None if the client has no such region."""
        if region not in self._usable or (shared := self._mapped[region]).worker:
            yield None
            return
        shared.references += 1
        try:
            with suppress(OSError):
                shared.view = shared.view or memoryview(mmap.mmap(shared.descriptor, shared.nbytes))
            yield shared.view
        finally:
            self._decref(region)

    def close(self) -> None:
        for region in list(self._usable):
            self.unmap(region)

    def _usable_bytes(self, region: int) -> int | None:
        return self._mapped[region].nbytes if region in self._usable else None

    def _decref(self, region: int) -> None:
        shared = self._mapped[region]
        shared.references -= 1
        if not shared.references:
            del self._mapped[region]
            if shared.worker:
                shared.worker.unmap(region)
            else:
                self._workers.drop_region(region)
                self._held.add(-max(shared.nbytes, _MIN_CHARGE))


class ClientSpans(NamedTuple):
    """Where a request on a lane has its chunked operands, and wants its results."""

    regions: ClientRegions
    operands: list[Span]
    results: list[Span]
