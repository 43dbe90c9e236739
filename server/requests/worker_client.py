"""A front end's end of the seam to one worker."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convserve.core.errors import ConvError, OverloadedError, UnavailableError
from convserve.server.ipc.async_socket import Pipe
from convserve.server.ipc.messages import Facts
from convserve.server.metrics.shared_counters import Tally
from convserve.server.tasks import ARENA, Ask, Job

OnDone = Callable[[Any], None]


class WorkerStuckError(UnavailableError):
    """The task has failed, but its worker has not exited and may still write to the task's buffers."""


class Mappable(NamedTuple):
    descriptor: int
    nbytes: int
    pin: bool


class Link:
    """When its socket ends it takes no more, but frees no buffer until `end`: a dying GPU may still write."""

    def __init__(
        self, connection: socket.socket, facts: Facts, queued: Tally, queue_length: int, regions: Mapping[int, Mappable]
    ) -> None:
        self.facts = facts
        self.queued = queued
        self._pipe = Pipe(connection, self._receive, on_closed=lambda: None)
        self._queue_length = queue_length
        self._regions = regions
        self._mapped = {ARENA}
        self._numbers = itertools.count(1)
        self._waiting: dict[int, OnDone] = {}
        self._running: set[int] = set()

    @property
    def is_up(self) -> bool:
        return not self._pipe.closed

    def run(self, task: bytes, job: Job, on_done: OnDone) -> int:
        """Returns a ticket. The worker may use the job's places until `on_done` is called, cancelled or not.

        A call of `on_done` with WorkerStuckError does not count: another follows once the worker has gone.
        """
        if self._pipe.closed:
            raise UnavailableError("the worker has ended, and is being replaced; try again")
        for place in job.places:
            if not isinstance(place, str) and place[0] not in self._mapped:
                self._map(place[0])
        if not self.queued.claim(1, self._queue_length):
            raise OverloadedError(f"the server's queue_length of {self._queue_length} is reached; try again")
        ticket = self._send(Ask.RUN, on_done, task, *job)
        self._running.add(ticket)
        return ticket

    def cancel(self, ticket: int) -> None:
        if ticket in self._running:
            self._pipe.send(pickle.dumps((int(Ask.CANCEL), ticket)))

    def unmap(self, region: int) -> None:
        if region in self._mapped:
            self._mapped.remove(region)
            self._pipe.send(pickle.dumps((int(Ask.UNMAP), 0, region)))

    def free(self, tensor_ids: list[str], owner: str) -> None:
        if self.is_up:
            self._send(Ask.FREE, lambda outcome: None, tensor_ids, owner)

    async def ask(self, ask: Ask, *arguments: object) -> Any:
        """Only while it is up."""
        answer = Answer()
        self._send(ask, answer.give, *arguments)
        return await answer.get()

    def abandon(self, why: str) -> None:
        self._pipe.close()
        for on_done in list(self._waiting.values()):
            on_done(WorkerStuckError(f"{why}, and it has not exited; try again"))

    def end(self, why: str) -> None:
        self._pipe.close()
        self.queued.add(-len(self._running))
        self._running.clear()
        while self._waiting:
            self._waiting.popitem()[1](UnavailableError(f"the worker is being replaced, because {why}; try again"))

    def _map(self, region: int) -> None:
        """On first use, so that a region is pinned only by the devices that need it."""

        def forget_a_failure(outcome: Any) -> None:
            if isinstance(outcome, ConvError):
                self._mapped.discard(region)

        descriptor, nbytes, pin = self._regions[region]
        try:
            self._send(Ask.MAP, forget_a_failure, region, nbytes, pin, descriptor=descriptor)
        except OSError as error:
            raise OverloadedError(f"the server cannot pass host memory to its worker: {error}") from error
        self._mapped.add(region)

    def _send(self, ask: Ask, on_done: OnDone, *arguments: object, descriptor: int | None = None) -> int:
        ticket = next(self._numbers)
        self._pipe.send(pickle.dumps((int(ask), ticket, *arguments)), descriptor)
        self._waiting[ticket] = on_done
        return ticket

    def _receive(self, message: bytes) -> None:
        ticket, outcome = pickle.loads(message)
        if ticket in self._running:
            self._running.remove(ticket)
            self.queued.add(-1)
        self._waiting.pop(ticket)(outcome)


class Answer:
    """An outcome from the worker, which may come after its coroutine has been cancelled."""

    def __init__(self) -> None:
        self._future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def give(self, outcome: Any) -> None:
        if not self._future.done():
            self._future.set_result(outcome)

    async def get(self) -> Any:
        outcome = await self._future
        if isinstance(outcome, ConvError):
            raise outcome
        return outcome
