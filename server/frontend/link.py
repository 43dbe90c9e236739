"""A front end's end of the seam."""

import asyncio
import itertools
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from convserve.core.errors import ConvError, OverloadedError
from convserve.server.frontend.pipe import Pipe
from convserve.server.ledger import Tally
from convserve.server.tasks import ARENA, Ask, Drain, Open, Place

OnDone = Callable[[Any], None]


class Link:
    def __init__(
        self, connection: socket.socket, queued: Tally, queue_length: int, on_closed: Callable[[], None]
    ) -> None:
        self.orders: asyncio.Queue[Open | Drain] = asyncio.Queue()
        self._pipe = Pipe(connection, self._receive, on_closed)
        self._queued = queued
        self._queue_length = queue_length
        self._numbers = itertools.count(ARENA + 1)
        self._waiting: dict[int, OnDone] = {}
        self._running: set[int] = set()

    def run(
        self,
        task: bytes,
        on_done: OnDone,
        places: Sequence[Place] = (),
        timed: bool = False,
        samples: tuple[int, int] | None = None,
    ) -> int:
        """Returns a ticket. The worker may use the places until `on_done` is called, cancelled or not."""
        if not self._queued.claim(1, self._queue_length):
            raise OverloadedError(f"the server's queue_length of {self._queue_length} is reached; try again")
        ticket = next(self._numbers)
        self._running.add(ticket)
        self._waiting[ticket] = on_done
        self.tell(Ask.RUN, ticket, task, places, time.monotonic(), timed, samples)
        return ticket

    def cancel(self, ticket: int) -> None:
        if ticket in self._running:
            self.tell(Ask.CANCEL, ticket)

    def map(self, descriptor: int, nbytes: int, pin: bool, on_done: OnDone = lambda outcome: None) -> int:
        """Returns the region's number, which later jobs may use at once."""
        region = next(self._numbers)
        self._waiting[region] = on_done
        self._pipe.send(pickle.dumps((int(Ask.MAP), region, region, nbytes, pin)), descriptor)
        return region

    def unmap(self, region: int) -> None:
        self.tell(Ask.UNMAP, 0, region)

    def free(self, tensor_ids: list[str]) -> None:
        ticket = next(self._numbers)
        self._waiting[ticket] = lambda outcome: None
        self.tell(Ask.FREE, ticket, tensor_ids)

    async def ask(self, ask: Ask, *arguments: object) -> Any:
        ticket, answer = next(self._numbers), Answer()
        self._waiting[ticket] = answer.give
        self.tell(ask, ticket, *arguments)
        return await answer.get()

    def tell(self, ask: Ask, ticket: int, *arguments: object) -> None:
        self._pipe.send(pickle.dumps((int(ask), ticket, *arguments)))

    def _receive(self, message: bytes) -> None:
        ticket, outcome = pickle.loads(message)
        if ticket in self._running:
            self._running.remove(ticket)
            self._queued.add(-1)
        if ticket:
            self._waiting.pop(ticket)(outcome)
        else:
            self.orders.put_nowait(outcome)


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
