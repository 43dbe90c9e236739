"""A front end's connection to one worker."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convserve.core.errors import ConvError, OverloadedError, UnavailableError
from convserve.core.framing import Inbox
from convserve.server.ipc.async_socket import AsyncMessageSocket
from convserve.server.ipc.worker_protocol import ARENA, DirectCaller, OperandRef, WorkerOp
from convserve.server.metrics.shared_counters import SharedCounter
from convserve.server.tasks import TaskContext, WorkerInfo

OnDone = Callable[[Any], None]


class WorkerStuckError(UnavailableError):
    """The task has failed, but its worker has not exited and may still write to the task's buffers."""


class RegionFile(NamedTuple):
    descriptor: int
    nbytes: int
    client: int


class WorkerClient:
    """After its socket closes, buffers stay in use until `mark_exited`, since a dying GPU may still write."""

    def __init__(
        self,
        connection: socket.socket,
        info: WorkerInfo,
        queued: SharedCounter,
        queue_length: int,
        regions: Mapping[int, RegionFile],
    ) -> None:
        self.info = info
        self.queued = queued
        self.direct_sockets = 0
        self._socket = AsyncMessageSocket(connection, self._receive, on_closed=lambda: None)
        self._queue_length = queue_length
        self._regions = regions
        self._mapped = {ARENA}
        self._call_ids = itertools.count(1)
        self._waiting: dict[int, OnDone] = {}
        self._running: set[int] = set()

    @property
    def is_up(self) -> bool:
        return not self._socket.closed

    @property
    def is_backlogged(self) -> bool:
        return bool(self._socket.backlog)

    def run(self, task: bytes, operands: Sequence[OperandRef], context: TaskContext, on_done: OnDone) -> int:
        """Returns a call id. The worker may use the operands until `on_done` is called, cancelled or not.

        A call of `on_done` with WorkerStuckError does not count: another follows once the worker has exited.
        """
        if self._socket.closed:
            raise UnavailableError("the worker has ended, and is being replaced; try again")
        for operand in operands:
            if not isinstance(operand, str) and operand[0] not in self._mapped:
                self._map(operand[0])
        if not self.try_enqueue():
            raise OverloadedError(f"the server's queue_length of {self._queue_length} is reached; try again")
        call_id = self._send(WorkerOp.RUN, on_done, task, operands, *context)
        self._running.add(call_id)
        return call_id

    def try_enqueue(self) -> bool:
        """Takes a place in the device's queue, which the caller must subtract from `queued` again."""
        return self.queued.try_add(1, self._queue_length)

    def open_direct(self, caller: DirectCaller, descriptor: int, on_done: OnDone) -> int:
        return self._send(WorkerOp.OPEN, on_done, caller, descriptor=descriptor)

    def notify(self, op: WorkerOp, call_id: int, *arguments: object) -> None:
        """Sends an `op` that has no outcome."""
        self._socket.send(pickle.dumps((int(op), call_id, *arguments)))

    def cancel(self, call_id: int) -> None:
        if call_id in self._running:
            self.notify(WorkerOp.CANCEL, call_id)

    async def export(self, region: int, nbytes: int, client: int) -> int:
        """Has the worker make a region in its device's memory. Returns a descriptor, which the caller must close."""
        pending, (here, there) = PendingOutcome(), socket.socketpair()
        with here, there:
            self._send(WorkerOp.EXPORT, pending.set, region, nbytes, client, descriptor=there.fileno())
            self._mapped.add(region)
            await pending.get()
            here.setblocking(False)
            inbox = Inbox(here, wants_descriptors=True)
            inbox.read()
            return inbox.take_descriptor()

    def unmap(self, region: int) -> None:
        if region in self._mapped:
            self._mapped.remove(region)
            self.notify(WorkerOp.UNMAP, 0, region)

    def free(self, tensor_ids: list[str], owner: str) -> None:
        if self.is_up:
            self._send(WorkerOp.FREE, lambda outcome: None, tensor_ids, owner)

    async def call(self, op: WorkerOp, *arguments: object) -> Any:
        """Sends `op` and waits for its outcome. The worker must be up."""
        pending = PendingOutcome()
        self._send(op, pending.set, *arguments)
        return await pending.get()

    def mark_stuck(self, why: str) -> None:
        self._socket.close()
        for on_done in list(self._waiting.values()):
            on_done(WorkerStuckError(f"{why}, and it has not exited; try again"))

    def mark_exited(self, why: str) -> None:
        self._socket.close()
        self.queued.add(-len(self._running))
        self._running.clear()
        while self._waiting:
            self._waiting.popitem()[1](UnavailableError(f"the worker is being replaced, because {why}; try again"))

    def _map(self, region: int) -> None:
        """Sends a region on its first use, so that only the devices that need it pin it."""

        def forget_a_failure(outcome: Any) -> None:
            if isinstance(outcome, ConvError):
                self._mapped.discard(region)

        descriptor, nbytes, client = self._regions[region]
        try:
            self._send(WorkerOp.MAP, forget_a_failure, region, nbytes, client, descriptor=descriptor)
        except OSError as error:
            raise OverloadedError(f"the server cannot pass host memory to its worker: {error}") from error
        self._mapped.add(region)

    def _send(self, op: WorkerOp, on_done: OnDone, *arguments: object, descriptor: int | None = None) -> int:
        call_id = next(self._call_ids)
        self._socket.send(pickle.dumps((int(op), call_id, *arguments)), descriptor)
        self._waiting[call_id] = on_done
        return call_id

    def _receive(self, message: bytes) -> None:
        call_id, outcome = pickle.loads(message)
        if call_id in self._running:
            self._running.remove(call_id)
            self.queued.add(-1)
        self._waiting.pop(call_id)(outcome)


class PendingOutcome:
    """An outcome from the worker, which may come after its coroutine has been cancelled."""

    def __init__(self) -> None:
        self._future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def set(self, outcome: Any) -> None:
        if not self._future.done():
            self._future.set_result(outcome)

    async def get(self) -> Any:
        outcome = await self._future
        if isinstance(outcome, ConvError):
            raise outcome
        return outcome
