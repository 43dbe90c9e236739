"""A front end's connection to the supervisor: commands in, heartbeats out."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from convserve.server.common.process import exit_now
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.async_socket import AsyncMessageSocket
from convserve.server.ipc.supervisor_protocol import Connect, Drain, Failed, Listen, Ready, WorkerExited, WorkerStuck
from convserve.server.ipc.worker_protocol import WorkerOp
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.requests.worker_pool import WorkerPool

_HEARTBEAT_SECONDS = 1.0


class SupervisorClient:
    def __init__(self, control: socket.socket, workers: WorkerPool, arena: Arena, metrics: ServerMetrics) -> None:
        self._workers = workers
        self._arena = arena
        self._metrics = metrics
        self._left_behind = arena.take_row(metrics.row)
        self.can_start, self.should_drain = asyncio.Event(), asyncio.Event()
        self._control = AsyncMessageSocket(control, self._on_message, on_closed=exit_now, wants_descriptors=True)

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[asyncio.TaskGroup]:
        """Reports that the process is ready. It exits when this block ends, or when one of the tasks fails."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._beat())
            tasks.create_task(self._reclaim_arena())
            self._control.send(pickle.dumps(Ready()))
            yield tasks
            exit_now()

    def fail(self, cause: str) -> NoReturn:
        self._control.send(pickle.dumps(Failed(cause)))
        exit_now(1)

    def _on_message(self, data: bytes) -> None:
        match pickle.loads(data):
            case Connect(worker=info):
                try:
                    self._workers.add(info, socket.socket(fileno=self._control.take_descriptor()))
                except OSError as error:
                    # Without the socket this process could never reach that worker, so it is replaced.
                    self.fail(f"a front end cannot reach its worker: {error}")
            case WorkerStuck(device, why):
                self._workers.mark_stuck(device, why)
            case WorkerExited(device, why):
                self._workers.remove(device, why)
            case Listen():
                self.can_start.set()
            case Drain():
                self.should_drain.set()

    async def _beat(self) -> None:
        for beat in itertools.count():
            self._metrics.heartbeats[self._metrics.row] = beat
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _reclaim_arena(self) -> None:
        """The buffers of the process that this one replaces are free once each worker has answered or exited."""
        if self._left_behind:
            pings = (worker.call(WorkerOp.RENEW, [], "") for worker in self._workers.available())
            await asyncio.gather(*pings, return_exceptions=True)
            await self._workers.wait_for_exiting_workers()
            for offset, nbytes in self._left_behind:
                self._arena.free(offset, nbytes)
