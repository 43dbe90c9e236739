"""The worker's loop: it reads the front ends' sockets, and lets the scheduler run between reads.

It is one thread, so that a request waits for no handover and no other thread holds the interpreter.
"""

import logging
import os
import pickle
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from convserve.core.errors import OverloadedError
from convserve.core.framing import Inbox, framed
from convserve.server.common.shared_memory import SharedRegion
from convserve.server.engines.base import EngineError
from convserve.server.engines.device import Device
from convserve.server.ipc.supervisor_protocol import Connect
from convserve.server.ipc.worker_protocol import ARENA, OperandRef, WorkerOp
from convserve.server.memory.task_buffers import HostOperand, Operand, ResidentOperand
from convserve.server.runtime.scheduler import QueuedTask, Scheduler
from convserve.server.tasks import TaskContext

log = logging.getLogger(__name__)

_unpickle_task = lru_cache(maxsize=4096)(pickle.loads)


class SupervisorChannel:
    """The worker's socket to the supervisor."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.inbox = Inbox(connection, wants_descriptors=True)
        self._unread: list[bytes] = []

    def first_message(self) -> Any:
        while not self._unread:
            self._unread = self.inbox.read()
        return pickle.loads(self._unread.pop(0))

    def read(self) -> list[Any]:
        messages, self._unread = self._unread + self.inbox.read(), []
        return list(map(pickle.loads, messages))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self.connection.sendall(framed(pickle.dumps(message)))


class WorkerLoop:
    def __init__(self, scheduler: Scheduler, arena: SharedRegion, supervisor: SupervisorChannel) -> None:
        self._scheduler = scheduler
        self._arena = arena
        self._supervisor = supervisor
        self._selector = selectors.DefaultSelector()
        self._selector.register(supervisor.connection, selectors.EVENT_READ)
        # By the front end's process index.
        self._frontends: dict[int, _FrontendChannel] = {}
        self._stopped = False
        _pin(scheduler.runtime.engine.device, arena)

    def serve(self, spin_seconds: float) -> None:
        """Runs until the supervisor's socket closes. After a request it polls for `spin_seconds`, to stay quick."""
        scheduler = self._scheduler
        previous_pass = spin_until = time.monotonic()
        while not self._stopped:
            now = time.monotonic()
            spinning = now < spin_until
            if self._read(0 if spinning else scheduler.max_wait_seconds):
                scheduler.run_next()
                spin_until = time.monotonic() + spin_seconds
            elif spinning and scheduler.max_wait_seconds:
                os.sched_yield()
            else:
                scheduler.run_next()
            # Leases expire by the time of the previous pass, so that a renewal which a long task held up is read first.
            scheduler.runtime.housekeeping(previous_pass)
            previous_pass = now

    def _read(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, events in ready:
            if key.data is None:
                self._read_supervisor()
                # A front end that was ready may have just been replaced.
                break
            try:
                if events & selectors.EVENT_WRITE:
                    key.data.flush()
                if events & selectors.EVENT_READ:
                    key.data.read()
            except ConnectionError:
                self._drop(key.data.process_index)
        return bool(ready)

    def _read_supervisor(self) -> None:
        try:
            messages = self._supervisor.read()
        except ConnectionError:
            self._stopped = True
            return
        for message in messages:
            if isinstance(message, Connect):
                self._drop(message.process_index)
                connection = socket.socket(fileno=self._supervisor.inbox.take_descriptor())
                self._frontends[message.process_index] = _FrontendChannel(
                    self._scheduler, self._arena, self._selector, connection, message.process_index
                )
            else:
                self._scheduler.runtime.guards.update(message)

    def _drop(self, process_index: int) -> None:
        if frontend := self._frontends.pop(process_index, None):
            frontend.close()


class _FrontendChannel:
    """The socket to one front end, which chooses the numbers of its calls and regions."""

    def __init__(
        self,
        scheduler: Scheduler,
        arena: SharedRegion,
        selector: selectors.BaseSelector,
        connection: socket.socket,
        process_index: int,
    ) -> None:
        connection.setblocking(False)
        selector.register(connection, selectors.EVENT_READ, self)
        self._selector = selector
        self._connection = connection
        # Replies that the socket had no room for. There is at most one for each call, so this is bounded.
        self._unsent = bytearray()
        self.process_index = process_index
        self._tensors = scheduler.runtime.tensors
        self._device = scheduler.runtime.engine.device
        self._scheduler = scheduler
        self._inbox = Inbox(connection, wants_descriptors=True)
        self._regions = {ARENA: arena}
        self._tasks: dict[int, QueuedTask] = {}
        self._handlers: dict[int, Callable[..., None]] = {
            WorkerOp.RUN: self._run,
            WorkerOp.CANCEL: self._cancel,
            WorkerOp.MAP: self._map,
            WorkerOp.UNMAP: self._unmap,
            WorkerOp.FREE: self._free,
            WorkerOp.RENEW: self._renew,
        }

    def read(self) -> None:
        for message in self._inbox.read():
            op, call_id, *arguments = pickle.loads(message)
            self._handlers[op](call_id, *arguments)

    def send(self, call_id: int, outcome: object) -> None:
        """Never blocks, since a frozen front end must not hold up the others."""
        data = framed(pickle.dumps((call_id, outcome)))
        if self._unsent:
            self._unsent += data
        elif (sent := self._write(data)) < len(data):
            self._unsent += data[sent:]
            self._selector.modify(self._connection, selectors.EVENT_READ | selectors.EVENT_WRITE, self)

    def flush(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._selector.modify(self._connection, selectors.EVENT_READ, self)

    def close(self) -> None:
        for queued in list(self._tasks.values()):
            queued.cancel()
        self._selector.unregister(self._connection)
        self._connection.close()
        for region in self._regions.keys() - {ARENA}:
            self._unmap(0, region)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._connection.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:
            # `read` finds out that the front end has ended.
            return len(data)

    def _run(self, call_id: int, task: bytes, refs: list[OperandRef], *context: Any) -> None:
        try:
            operands: list[Operand] = [
                ResidentOperand(ref) if isinstance(ref, str) else HostOperand(self._regions[ref[0]].address + ref[1])
                for ref in refs
            ]
        except KeyError:
            self.send(call_id, OverloadedError("the worker could not map host memory for the request; try again"))
            return
        on_done = partial(self._done, call_id)
        self._tasks[call_id] = self._scheduler.submit(_unpickle_task(task), operands, TaskContext(*context), on_done)

    def _done(self, call_id: int, outcome: Any) -> None:
        del self._tasks[call_id]
        # Plain tuples pickle several times faster than named ones.
        self.send(call_id, list(map(tuple, outcome)) if isinstance(outcome, list) else outcome)

    def _cancel(self, call_id: int) -> None:
        if call_id in self._tasks:
            self._tasks[call_id].cancel()

    def _map(self, call_id: int, region: int, nbytes: int, pin: bool) -> None:
        try:
            with open(self._inbox.take_descriptor(), "r+b", buffering=0) as file:
                self._regions[region] = SharedRegion(file.fileno(), nbytes)
        except OSError as error:
            self.send(call_id, OverloadedError(f"the worker cannot map host memory: {error}"))
            return
        if pin:
            _pin(self._device, self._regions[region])
        self.send(call_id, True)

    def _unmap(self, call_id: int, region: int) -> None:
        """The front end asks only once no task of its own uses the region."""
        if mapped := self._regions.pop(region, None):
            self._device.unpin(mapped.address)

    def _free(self, call_id: int, ids: list[str], owner: str) -> None:
        for tensor_id in ids:
            if self._tensors.renew(tensor_id, owner):
                self._tensors.free(tensor_id)
        self.send(call_id, [])

    def _renew(self, call_id: int, ids: list[str], owner: str) -> None:
        self.send(call_id, [tensor_id for tensor_id in ids if not self._tensors.renew(tensor_id, owner)])


def _pin(device: Device, region: SharedRegion) -> None:
    try:
        device.pin(region.address, region.nbytes)
    except EngineError as error:
        log.warning("host memory cannot be pinned, so transfers will be slower: %s", error)
