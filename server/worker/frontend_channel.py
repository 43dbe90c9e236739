"""The worker's socket to one front end, with the regions and the direct sockets that it has handed over."""

import logging
import pickle
import selectors
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from convserve.core.errors import OverloadedError, TooLargeError
from convserve.core.framing import Inbox, framed, send_with_descriptor
from convserve.server.common.shared_memory import SharedRegion
from convserve.server.engines.base import EngineError
from convserve.server.engines.device import Device
from convserve.server.ipc.worker_protocol import ARENA, FRONTEND, DirectCaller, OperandRef, PreparedTask, WorkerOp
from convserve.server.memory.exported import ExportedMemory
from convserve.server.memory.task_buffers import ResidentOperand
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.tasks import TaskContext
from convserve.server.worker.direct import DirectChannel, DirectSettings, MappedRegion, unpickle_task

log = logging.getLogger(__name__)


class FrontendChannel:
    """The front end chooses the numbers of its calls and regions."""

    def __init__(
        self,
        settings: DirectSettings,
        arena: SharedRegion,
        selector: selectors.BaseSelector,
        connection: socket.socket,
        process_index: int,
    ) -> None:
        scheduler = settings.scheduler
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
        self._regions = {ARENA: MappedRegion(arena, FRONTEND)}
        self._settings = settings
        # By the call id of their OPEN.
        self._direct: dict[int, DirectChannel] = {}
        self._tasks: dict[int, QueuedTask] = {}
        self._handlers: dict[int, Callable[..., None]] = {
            WorkerOp.RUN: self._run,
            WorkerOp.CANCEL: self._cancel,
            WorkerOp.MAP: self._map,
            WorkerOp.EXPORT: self._export,
            WorkerOp.UNMAP: self._unmap,
            WorkerOp.FREE: self._free,
            WorkerOp.RENEW: self._renew,
            WorkerOp.OPEN: self._open,
            WorkerOp.PREPARE: self._prepare,
            WorkerOp.CLOSE: self._close,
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
        for channel in list(self._direct.values()):
            channel.close()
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
            operands = [
                ResidentOperand(ref) if isinstance(ref, str) else self._regions[ref[0]].operand(ref[1]) for ref in refs
            ]
        except KeyError:
            self.send(call_id, OverloadedError("the worker could not map host memory for the request; try again"))
            return
        on_done = partial(self._done, call_id)
        self._tasks[call_id] = self._scheduler.submit(unpickle_task(task), operands, TaskContext(*context), on_done)

    def _done(self, call_id: int, outcome: Any) -> None:
        del self._tasks[call_id]
        # Plain tuples pickle several times faster than named ones.
        self.send(call_id, list(map(tuple, outcome)) if isinstance(outcome, list) else outcome)

    def _cancel(self, call_id: int) -> None:
        if call_id in self._tasks:
            self._tasks[call_id].cancel()

    def _map(self, call_id: int, region: int, nbytes: int, client: int) -> None:
        try:
            with open(self._inbox.take_descriptor(), "r+b", buffering=0) as file:
                memory = SharedRegion(file.fileno(), nbytes)
        except OSError as error:
            self.send(call_id, OverloadedError(f"the worker cannot map host memory: {error}"))
            return
        self._regions[region] = MappedRegion(memory, client)
        # A front end's own regions serve one request, which would not repay the pinning.
        if client != FRONTEND:
            pin(self._device, memory)
        self.send(call_id, True)

    def _export(self, call_id: int, region: int, nbytes: int, client: int) -> None:
        gpu = self._scheduler.runtime.gpu
        assert gpu
        try:
            with socket.socket(fileno=self._inbox.take_descriptor()) as back:
                memory = ExportedMemory(gpu, self._tensors, nbytes, partial(send_with_descriptor, back, b"\0"))
        except (OSError, EngineError, TooLargeError) as error:
            self.send(call_id, TooLargeError(f"the worker cannot export device memory: {error}"))
        else:
            self._regions[region] = MappedRegion(memory, client)
            self.send(call_id, True)

    def _unmap(self, call_id: int, region: int) -> None:
        """The front end asks only once no task of its own uses the region."""
        if mapped := self._regions.pop(region, None):
            for channel in list(self._direct.values()):
                channel.forget_region(region)
            if isinstance(mapped.memory, ExportedMemory):
                mapped.memory.close()
            else:
                self._device.unpin(mapped.memory.address)

    def _open(self, call_id: int, caller: DirectCaller) -> None:
        try:
            connection = socket.socket(fileno=self._inbox.take_descriptor())
        except OSError:
            self.send(call_id, None)
            return

        def on_closing() -> None:
            self._selector.unregister(self._direct.pop(call_id).connection)
            self.send(call_id, None)

        self._direct[call_id] = DirectChannel(self._settings, connection, caller, self._regions, on_closing)
        self._selector.register(connection, selectors.EVENT_READ, self._direct[call_id])

    def _prepare(self, call_id: int, handle: int, prepared: PreparedTask) -> None:
        if channel := self._direct.get(call_id):
            channel.prepare(handle, prepared)

    def _close(self, call_id: int, after_its_call: bool) -> None:
        if channel := self._direct.get(call_id):
            (channel.drain if after_its_call else channel.close)()

    def _free(self, call_id: int, ids: list[str], owner: str) -> None:
        for tensor_id in ids:
            if self._tensors.renew(tensor_id, owner):
                self._tensors.free(tensor_id)
        self.send(call_id, [])

    def _renew(self, call_id: int, ids: list[str], owner: str) -> None:
        self.send(call_id, [tensor_id for tensor_id in ids if not self._tensors.renew(tensor_id, owner)])


def pin(device: Device, region: SharedRegion) -> None:
    try:
        device.pin(region.address, region.nbytes)
    except EngineError as error:
        log.warning("host memory cannot be pinned, so transfers will be slower: %s", error)
