"""A front end's part in a direct socket: it opens one to a worker, and tells the worker what each handle means."""

import itertools
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from convserve.core.records import CLOSED, answer_record
from convserve.server.ipc.worker_protocol import DirectCaller, PreparedTask, WorkerOp
from convserve.server.metrics.registry import CUDA_IPC
from convserve.server.requests.operands import SourceKind
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.worker_client import WorkerClient, WorkerStuckError

# With more tensors, a record could be too long.
_MAX_TENSORS = 32
# For one front end and one worker, each of which holds a descriptor for it.
_MAX_SOCKETS = 256

# These do not start again with each socket, since a caller may still hold the handles of an earlier one.
_handles = itertools.count()


def prepared_task(request: TensorRequest) -> PreparedTask | None:
    """What the worker needs in order to repeat this kind of request by itself, or None if it cannot."""
    prepared = request.prepared
    resident = [name for name, kind in prepared.options.sources if kind is SourceKind.RESIDENT]
    if prepared.inline or prepared.options.as_values or len(prepared.specs) + len(prepared.results) > _MAX_TENSORS:
        return None
    # Only a front end can choose between devices, or move an operand from one to another.
    is_bound = prepared.resident_by_size or request.info.transport == CUDA_IPC
    if len(request.app.workers.infos) > 1 and not (is_bound and request.is_on_one_device):
        return None
    # Unlike tasks, handles have no queue_length to bound what waits for a busy worker.
    if request.worker.is_backlogged:
        return None
    buffers = len(prepared.buffer_sizes)
    return PreparedTask(
        request.info.op,
        prepared.task,
        prepared.buffer_sizes,
        prepared.input_buffer_count,
        tuple(prepared.specs[name] for name in resident),
        [buffers + resident.index(each) if isinstance(each, str) else each for each in prepared.operands],
        prepared.options.keep,
        (prepared.received_bytes, prepared.sent_bytes),
        request.info.program,
        prepared.program_stamp,
        f"{request.info.transport}_direct",
    )


class DirectLink:
    """The front end keeps a copy of the worker's end, so that the caller does not see the socket close as a worker
    dies. It hears CLOSED once the worker has exited, when no GPU can write to its buffers any more.
    """

    def __init__(self, worker: WorkerClient, caller: DirectCaller) -> None:
        self.worker = worker
        self.is_open = True
        # None once the worker touches none of the caller's buffers.
        self._on_ended: list[Callable[[], object]] | None = []
        self._workers_end, callers_end = socket.socketpair()
        self._callers_end: socket.socket | None = callers_end
        try:
            self._call_id = worker.open_direct(caller, self._workers_end.fileno(), self._on_outcome)
        except OSError:
            self._close_sockets()
            raise
        worker.direct_sockets += 1

    @staticmethod
    def open(worker: WorkerClient, caller: DirectCaller) -> "DirectLink | None":
        with suppress(OSError):
            if worker.is_up and worker.direct_sockets < _MAX_SOCKETS:
                return DirectLink(worker, caller)
        return None

    def take_callers_end(self) -> socket.socket | None:
        """Only the first call gets it, and must close it."""
        end, self._callers_end = self._callers_end, None
        return end

    def prepare(self, task: PreparedTask) -> int:
        """Returns the handle. It can be used once the worker has answered a later message."""
        handle = next(_handles) % (2**32 - 1) + 1
        self.worker.notify(WorkerOp.PREPARE, self._call_id, handle, task)
        return handle

    def close(self, after_its_call: bool = False) -> None:
        if self.is_open:
            self.worker.notify(WorkerOp.CLOSE, self._call_id, after_its_call)

    def when_ended(self, callback: Callable[[], object]) -> None:
        if self._on_ended is None:
            callback()
        else:
            self._on_ended.append(callback)

    def _on_outcome(self, outcome: Any) -> None:
        # A stuck worker may still write. Its caller gets no answer, and so gives up its buffers.
        is_stuck = isinstance(outcome, WorkerStuckError)
        if self.is_open:
            self.is_open = False
            with suppress(OSError):
                if not is_stuck:
                    self._workers_end.send(answer_record(CLOSED), socket.MSG_DONTWAIT)
                self._workers_end.shutdown(socket.SHUT_RDWR)
            self._close_sockets()
        if not is_stuck:
            self.worker.direct_sockets -= 1
            callbacks, self._on_ended = self._on_ended, None
            for callback in callbacks or ():
                callback()

    def _close_sockets(self) -> None:
        self._workers_end.close()
        if end := self.take_callers_end():
            end.close()
