"""The worker's end of a direct socket, on which a client calls what a front end has validated for it.

A record has only numbers and tensor ids, and each is checked. The only answers are success and "declined": the client
then sends the call to its front end, which has the means to say what is wrong.
"""

import math
import os
import pickle
import socket
import struct
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from convserve.core.errors import InvalidArgumentError, TensorNotFoundError
from convserve.core.records import (
    CALL,
    DECLINED,
    MAX_HANDLES,
    MAX_RECORD_BYTES,
    OK,
    SENT_AT,
    SPAN,
    answer_record,
    pack_ids,
    unpack_ids,
)
from convserve.server.common.shared_memory import SharedRegion
from convserve.server.ipc.spans import check_spans
from convserve.server.ipc.worker_protocol import FRONTEND, DirectCaller, PreparedTask
from convserve.server.memory.exported import ExportedMemory
from convserve.server.memory.task_buffers import DeviceOperand, HostOperand, Operand, ResidentOperand
from convserve.server.metrics.request_log import RequestLog, RequestName, abandonment
from convserve.server.programs.file_format import file_stamp
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.runtime.replay import ReplaySlot
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import RunProgram, Task, TaskContext, spec_of_id

_MAX_BOUND_CALLS = 256
# A record that has waited this long may be one whose client has given up since.
_LONG_WAIT_SECONDS = 0.002
# How a record starts: when it was sent, and its timeout. The rest is the same each time that a call repeats.
_TIMES = struct.Struct("<dd")
_OK, _DECLINED = answer_record(OK), answer_record(DECLINED)

# Only a front end's own bytes are ever unpickled.
unpickle_task = lru_cache(maxsize=4096)(pickle.loads)


class MappedRegion(NamedTuple):
    memory: SharedRegion | ExportedMemory
    client: int

    def operand(self, offset: int) -> Operand:
        return (DeviceOperand if type(self.memory) is ExportedMemory else HostOperand)(self.memory.address + offset)


class DirectSettings(NamedTuple):
    """What all the direct sockets of a worker share."""

    scheduler: Scheduler
    requests: RequestLog
    device: int
    queue_length: int


class _BoundCall(NamedTuple):
    """A record that has been checked."""

    prepared: PreparedTask
    task: Task
    operands: list[Operand]
    regions: set[int]
    name: RequestName
    slot: ReplaySlot | None


class DirectChannel:
    """Has one call at a time, and never waits for its socket. `close` is called for a client that breaks the rules."""

    def __init__(
        self,
        settings: DirectSettings,
        connection: socket.socket,
        caller: DirectCaller,
        regions: Mapping[int, MappedRegion],
        on_closing: Callable[[], None],
    ) -> None:
        connection.setblocking(False)
        self.connection = connection
        self._scheduler, self._requests, device, self._queue_length = settings
        self._replays = self._scheduler.runtime.replays
        self._queue_depth = self._requests.metrics.queued[device]
        self._caller = caller
        # A TCP lane's thread counts its calls itself.
        self._counts = caller.client != FRONTEND
        self._regions = regions
        self._on_closing = on_closing
        self._prepared: dict[int, PreparedTask] = {}
        # By the record's bytes, so that a call which repeats is checked once.
        self._bound: dict[bytes, _BoundCall] = {}
        self._running: tuple[_BoundCall, QueuedTask] | None = None
        self._is_draining = self._is_closed = False

    def prepare(self, handle: int, prepared: PreparedTask) -> None:
        if len(self._prepared) >= MAX_HANDLES:
            del self._prepared[next(iter(self._prepared))]
        self._prepared[handle] = prepared

    def read(self, earliest: float) -> None:
        """The record was not there at `earliest`, whatever its client's clock says."""
        try:
            record = self.connection.recv(MAX_RECORD_BYTES)
        except BlockingIOError:
            return
        except OSError:
            record = b""
        if self._running or len(record) < SENT_AT.size + CALL.size:
            self.close()
            return
        (sent_at, timeout), now = _TIMES.unpack_from(record), time.monotonic()
        call = self._bound.get(record[_TIMES.size :]) or self._bind(record)
        if not (call and timeout >= 0 and _is_stored(call, earliest) and self._admit()):
            self._send(_DECLINED)
            return
        if not earliest <= sent_at <= now:
            sent_at = now
        name = call.name
        context = TaskContext(sent_at, False, None, name.identity, name.request_id, sent_at + (timeout or math.inf))
        self._running = call, self._scheduler.submit(call.task, call.operands, context, self._done, call.slot)
        if now - sent_at > _LONG_WAIT_SECONDS:
            self.read(now)

    def forget_region(self, region: int) -> None:
        if self._running and region in self._running[0].regions:
            self._running[1].cancel()
        for key in [key for key, call in self._bound.items() if region in call.regions]:
            self._forget(key)

    def drain(self) -> None:
        self._is_draining = True
        if not self._running:
            self.close()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._running:
            self._running[1].cancel()
        for key in list(self._bound):
            self._forget(key)
        self._on_closing()
        self.connection.close()

    def _admit(self) -> bool:
        return not self._counts or self._queue_depth.try_add(1, self._queue_length)

    def _bind(self, record: bytes) -> _BoundCall | None:
        _, handle, body_bytes, _ = CALL.unpack_from(record, SENT_AT.size)
        prepared, body = self._prepared.get(handle), record[SENT_AT.size + CALL.size :]
        if prepared is None or body_bytes != len(body):
            return None
        span_bytes = SPAN.size * len(prepared.buffer_sizes)
        if len(body) < span_bytes:
            return None
        spans, ids = list(SPAN.iter_unpack(body[:span_bytes])), unpack_ids(body[span_bytes:])
        try:
            check_spans(spans, prepared.buffer_sizes, prepared.input_buffer_count, self._region_bytes)
            if tuple(map(spec_of_id, ids)) != prepared.resident_specs:
                return None
        except (InvalidArgumentError, TensorNotFoundError):
            return None
        given = [self._regions[region].operand(start) for region, start in spans]
        given += map(ResidentOperand, ids)
        call = _BoundCall(
            prepared,
            unpickle_task(prepared.task),
            [given[index] for index in prepared.operands],
            {region for region, _ in spans},
            RequestName(prepared.op, self._caller.identity, f"{self._caller.lane_id}.h{handle}", prepared.program),
            None if prepared.keeps else ReplaySlot(),
        )
        if call.slot:
            if len(self._bound) >= _MAX_BOUND_CALLS:
                self._forget(next(iter(self._bound)))
            self._bound[record[_TIMES.size :]] = call
        return call

    def _region_bytes(self, number: int) -> int | None:
        region = self._regions.get(number)
        return region.memory.nbytes if region and region.client == self._caller.client else None

    def _forget(self, key: bytes) -> None:
        if slot := self._bound.pop(key).slot:
            self._replays.drop(slot)

    def _done(self, outcome: Any) -> None:
        assert self._running
        (call, queued), self._running = self._running, None
        has_succeeded, ids = isinstance(outcome, list), []
        if not has_succeeded:
            answer = _DECLINED
        elif call.prepared.keeps:
            ids = [result.tensor_id for result in outcome]
            answer = answer_record(OK, pack_ids(ids))
        else:
            answer = _OK
        is_delivered = not self._is_closed and self._send(answer)
        if not is_delivered:
            # Nobody will learn these ids.
            for tensor_id in ids:
                self._scheduler.runtime.tensors.free(tensor_id)
        if self._counts:
            self._queue_depth.add(-1)
            now, context, prepared = time.monotonic(), queued.context, call.prepared
            if not is_delivered:
                self._requests.failed(call.name, abandonment(context.deadline - now), now - context.submitted)
            elif has_succeeded:
                self._requests.succeeded(call.name, now - context.submitted)
                self._requests.metrics.count_tensors(prepared.route, *prepared.transferred_bytes)
        if self._is_draining:
            self.close()

    def _send(self, answer: bytes) -> bool:
        try:
            if self.connection.send(answer) == len(answer):
                return True
        except OSError:
            pass
        self.close()
        return False


def _is_stored(call: _BoundCall, loop_pass: float) -> bool:
    """Whether the call's program, if it has one, is still the version that was validated."""
    return not isinstance(call.task, RunProgram) or _stamp_of(call.task.path, loop_pass) == call.prepared.program_stamp


@lru_cache(maxsize=16)
def _stamp_of(path: str, loop_pass: float) -> tuple[int, ...] | None:
    """The records of one pass of the loop had all arrived before the first was read, so one look serves them all."""
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None
