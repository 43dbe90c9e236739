"""What ties a process that sends tasks to its supervisor: the orders that it gets, and the pulse that it gives."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from convserve.server.common.process import exit_now
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.async_socket import Pipe
from convserve.server.ipc.messages import Drain, Failed, Gone, Join, Listen, Ready, Stuck
from convserve.server.metrics.registry import Metrics
from convserve.server.requests.worker_pool import Crew
from convserve.server.tasks import Ask

_PULSE_SECONDS = 1.0


class Tether:
    def __init__(self, control: socket.socket, crew: Crew, arena: Arena, metrics: Metrics) -> None:
        self._crew = crew
        self._arena = arena
        self._metrics = metrics
        self._left_behind = arena.take_row(metrics.row)
        self.may_start, self.must_drain = asyncio.Event(), asyncio.Event()
        self._control = Pipe(control, self._obey, on_closed=exit_now, wants_descriptors=True)

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[asyncio.TaskGroup]:
        """The process ends with this block, or with the failure of any of its chores."""
        async with asyncio.TaskGroup() as chores:
            chores.create_task(self._pulse())
            chores.create_task(self._reclaim_arena())
            self._control.send(pickle.dumps(Ready()))
            yield chores
            exit_now()

    def fail(self, cause: str) -> NoReturn:
        self._control.send(pickle.dumps(Failed(cause)))
        exit_now(1)

    def _obey(self, data: bytes) -> None:
        match pickle.loads(data):
            case Join(facts=facts):
                try:
                    self._crew.join(facts, socket.socket(fileno=self._control.take_descriptor()))
                except OSError as error:
                    # Otherwise it would never reach that worker.
                    self.fail(f"a front end cannot reach its worker: {error}")
            case Stuck(device, why):
                self._crew.abandon(device, why)
            case Gone(device, why):
                self._crew.leave(device, why)
            case Listen():
                self.may_start.set()
            case Drain():
                self.must_drain.set()

    async def _pulse(self) -> None:
        for pulse in itertools.count():
            self._metrics.pulses[self._metrics.row] = pulse
            await asyncio.sleep(_PULSE_SECONDS)

    async def _reclaim_arena(self) -> None:
        """The buffers of the process that this one replaces are free once each worker has answered or exited."""
        if self._left_behind:
            pings = (link.ask(Ask.RENEW, [], "") for link in self._crew.links())
            await asyncio.gather(*pings, return_exceptions=True)
            await self._crew.wait_for_exiting_workers()
            for offset, nbytes in self._left_behind:
                self._arena.rejoin(offset, nbytes)
