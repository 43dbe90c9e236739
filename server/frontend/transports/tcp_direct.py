"""A TCP lane's direct calls. Its thread receives the operands into pinned memory, and calls the worker as a client on
this host would.
"""

import asyncio
import itertools
import math
import time
from contextlib import suppress
from typing import NamedTuple

from convserve.core.direct_socket import DirectSocket
from convserve.core.records import (
    MAX_HANDLES,
    MAX_RECORD_BYTES,
    OK,
    answer_record,
    call_record,
    pack_spans,
    unpack_ids,
)
from convserve.core.tcp_socket import TcpSocket
from convserve.server.common.alignment import aligned
from convserve.server.frontend.transports.sockets import failure_of
from convserve.server.ipc.worker_protocol import ARENA, FRONTEND, DirectCaller, PreparedTask
from convserve.server.metrics.request_log import RequestName
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.direct import DirectLink, prepared_task
from convserve.server.requests.request import TensorRequest

_MIN_BLOCK_BYTES = 2**16


class _Kind(NamedTuple):
    task: PreparedTask
    name: RequestName
    # Of each buffer in the lane's block, and then of their end.
    offsets: list[int]


class _Places(NamedTuple):
    spans: bytes
    operands: list[memoryview]
    results: list[memoryview]


class DirectCalls:
    """`prepare` and `close` run on the event loop while the lane's thread waits, and the rest on that thread."""

    def __init__(self, app: AppContext, opened: TcpSocket, caller: Caller, lane_id: str) -> None:
        self._app = app
        self._client = opened
        self._caller = caller
        self._lane_id = lane_id
        self._loop = asyncio.get_running_loop()
        self._link: DirectLink | None = None
        self._worker: DirectSocket | None = None
        self._kinds: dict[int, _Kind] = {}
        # Its offset and size in the arena. It is kept between calls, so that the worker can replay them.
        self._block: tuple[int, int] | None = None
        self._places: dict[int, _Places] = {}

    @property
    def holds_memory(self) -> bool:
        return self._block is not None

    def prepare(self, request: TensorRequest) -> int:
        """Returns a handle for this kind of request, or 0."""
        if not (task := prepared_task(request)):
            return 0
        if not (self._link and self._link.is_open):
            self._disconnect()
            self._link = DirectLink.open(request.worker, DirectCaller(FRONTEND, self._caller.identity, self._lane_id))
            if self._link and (end := self._link.take_callers_end()):
                self._worker = DirectSocket(end, self._client, self._client.connection)
        if not self._link or self._link.worker is not request.worker:
            return 0
        if len(self._kinds) >= MAX_HANDLES:
            del self._kinds[oldest := next(iter(self._kinds))]
            self._places.pop(oldest, None)
        handle = self._link.prepare(task)
        name = RequestName(task.op, self._caller.identity, f"{self._lane_id}.h{handle}", task.program)
        self._kinds[handle] = _Kind(task, name, list(itertools.accumulate(map(aligned, task.buffer_sizes), initial=0)))
        return handle

    def call(self, handle: int, timeout: float, ids: bytes, tensor_bytes: int) -> bool:
        """Reads the operands. Returns False, with no answer sent, to decline the call."""
        app, kind, started = self._app, self._kinds.get(handle), time.monotonic()
        is_valid = kind and tensor_bytes == kind.task.transferred_bytes[0] and len(ids) < MAX_RECORD_BYTES // 2
        places = kind and is_valid and (self._places.get(handle) or self._place(handle, kind))
        charge = sum(kind.task.transferred_bytes) if kind else 0
        if not (kind and places and app.tracker.would_admit(self._caller) and app.staging.try_charge(charge)):
            self._client.receive(tensor_bytes)
            return False
        try:
            for view in places.operands:
                self._client.receive_into(view)
            if (kept := self._call_worker(call_record(handle, timeout, places.spans + ids))) is None:
                return False
            self._reply(kept, places)
        except OSError as error:
            seconds = time.monotonic() - started
            failure = failure_of(error, (timeout or math.inf) - seconds)
            app.tracker.requests.failed(kind.name, failure, seconds)
            raise
        finally:
            app.staging.discharge(charge)
        app.tracker.requests.succeeded(kind.name, time.monotonic() - started)
        app.metrics.count_tensors("tcp_direct", *kind.task.transferred_bytes)
        return True

    def release_memory(self) -> None:
        block, self._block = self._block, None
        self._places.clear()
        if block:
            self._loop.call_soon_threadsafe(self._app.staging.arena.free, *block)

    def close(self) -> None:
        # The worker may still be running a call that was abandoned.
        if link := self._link:
            link.when_ended(self.release_memory)
            link.close()
        else:
            self.release_memory()
        self._disconnect()

    def _call_worker(self, record: bytes) -> bytes | None:
        link, worker = self._link, self._worker
        if not (link and worker and link.worker.try_enqueue()):
            return None
        try:
            return worker.call(record, None, self._app.tracker.lanes_may_spin)
        finally:
            link.worker.queued.add(-1)

    def _reply(self, kept: bytes, places: _Places) -> None:
        try:
            self._client.send(answer_record(OK, kept), *places.results)
        except OSError:
            if kept and self._link:
                self._loop.call_soon_threadsafe(self._link.worker.free, unpack_ids(kept), self._caller.identity)
            raise

    def _place(self, handle: int, kind: _Kind) -> _Places | None:
        arena, task = self._app.staging.arena, kind.task
        if self._block is None or self._block[1] < kind.offsets[-1]:
            self.release_memory()
            nbytes = max(kind.offsets[-1], _MIN_BLOCK_BYTES)

            async def allocate() -> int | None:
                return arena.allocate(nbytes)

            # The arena's lock does not keep one process's threads apart.
            if (offset := asyncio.run_coroutine_threadsafe(allocate(), self._loop).result()) is None:
                return None
            self._block = offset, nbytes
        starts = [self._block[0] + offset for offset in kind.offsets[:-1]]
        views = [arena.region.view[start : start + size] for start, size in zip(starts, task.buffer_sizes, strict=True)]
        spans, count = pack_spans((ARENA, start) for start in starts), task.input_buffer_count
        self._places[handle] = _Places(spans, views[:count], views[count:])
        return self._places[handle]

    def _disconnect(self) -> None:
        if self._worker:
            with suppress(OSError):
                self._worker.connection.close()
        self._link = self._worker = None
        self._kinds.clear()
        self._places.clear()
