"""Dynamic batching: runs the waiting calls of one program and shape of sample as one batch.

A batch has its own staging blocks and three streams in turn, so its transfers overlap another's compute. The worker
reads its sockets meanwhile, and the calls that arrive form the next batch.
"""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import DeviceLostError, EngineError
from convserve.server.engines.device import Device
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.memory.task_buffers import HostOperand
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.batch_sizes import Piece, ReadyShape, best_for
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.program_runner import ProgramRunner
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.tasks import Result, RunProgram

_MAX_RUNNING = 2
# A batch that is not full is launched just in time to follow the one before. These say how long a launch takes.
_LAUNCH_SECONDS, _UPLOAD_BYTES_PER_SECOND = 2e-5, 5e10

log = logging.getLogger(__name__)


@dataclass
class _Batch:
    shape: ReadyShape
    executable: Executable
    # Each with its task.
    calls: list[tuple[QueuedTask, RunProgram]]
    samples: int
    launched_at: float
    expected_end: float = 0.0
    blocks: list[Block] = field(default_factory=list)
    # Around the uploads, around the compute, and after the downloads.
    events: list[Any] = field(default_factory=list)


class Batcher:
    def __init__(self, device: Device, memory: MemoryPool, programs: ProgramRunner, metrics: DeviceMetrics) -> None:
        self._device, self._memory, self._programs, self._metrics = device, memory, programs, metrics
        self._uploads, self._downloads = device.transfer_streams()
        self._running: deque[_Batch] = deque()
        self._requests: deque[QueuedTask] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def shape_for(self, queued: QueuedTask) -> ReadyShape | None:
        """None unless the task is a call that may join a batch."""
        shape = queued.call and self._programs.cache.find(queued.call)
        return shape if shape and shape.is_separable else None

    def launch(self, requests: deque[QueuedTask], now: float) -> bool:
        """Launches a batch with the first request, or holds it while the device is busy. False if it must run alone."""
        running, first, self._requests = self._running, requests[0], requests
        if not ((running or len(requests) > 1) and (task := first.call) and (shape := self.shape_for(first))):
            return False
        if running and running[-1].shape is not shape:
            # A fault must show before another program takes the blame.
            self.finish_all()
        if running and (len(running) >= _MAX_RUNNING or self._is_early(task, len(requests), now)):
            return True
        calls = _matching(requests, task, now)
        if not calls or calls[0][0] is not first or (len(calls) == 1 and not running):
            return False
        waiting = sum(call.batch for _, call in calls)
        self._programs.upkeep.note_waiting(shape, task, waiting)
        usable = [
            each for each in shape.executables.values() if each.isolates_samples and not each.guard.is_quarantined
        ]
        executable = best_for(waiting, usable)
        if not executable or executable.size < task.batch:
            return False
        while waiting > executable.size:
            waiting -= calls.pop()[1].batch
        for queued, _ in calls:
            requests.remove(queued)
        self._start(_Batch(shape, executable, calls, waiting, now))
        return True

    def finish_ended(self) -> None:
        while self._running and self._finish_first(waits=False):
            pass

    def finish_all(self) -> None:
        """Nothing else may use the device, or free an operand of a batch, before this."""
        while self._running:
            self._finish_first(waits=True)

    def _is_early(self, task: RunProgram, calls: int, now: float) -> bool:
        is_full = calls * task.batch >= task.max_batch
        return not is_full and now + _launch_seconds(task, calls) < self._running[-1].expected_end

    def _start(self, batch: _Batch) -> None:
        running, task = self._running, batch.calls[0][1]
        if not running:
            self._blame(batch)
        start = max(
            batch.launched_at + _launch_seconds(task, len(batch.calls)), running[-1].expected_end if running else 0
        )
        batch.expected_end = start + batch.executable.seconds
        try:
            self._enqueue(batch)
        except DeviceLostError:
            raise
        except Exception as error:
            self.finish_all()
            self._abandon(batch, error)
            return
        for queued, _ in batch.calls:
            queued.wait_for_device = self.finish_all
        running.append(batch)

    def _enqueue(self, batch: _Batch) -> None:
        device, uploads, downloads, executable = self._device, self._uploads, self._downloads, batch.executable
        steps, input_count = [*executable.input_sample_bytes, *executable.output_sample_bytes], len(executable.inputs)
        for step in steps:
            batch.blocks.append(self._memory.acquire(step * executable.size))
        staged = [block.address for block in batch.blocks]
        # For each operand of each call: where it is on the host and on the device, and its size.
        copies: list[list[tuple[int, int, int]]] = [[], []]
        first = 0
        for queued, task in batch.calls:
            for index, host in enumerate(cast(Sequence[HostOperand], queued.operands)):
                copies[index >= input_count].append(
                    (host.address, staged[index] + first * steps[index], task.batch * steps[index])
                )
            first += task.batch
        events = batch.events
        events.append(uploads.record_event())
        for host_address, address, nbytes in copies[0]:
            uploads.upload(address, host_address, nbytes)
        events.append(uploads.record_event())
        device.start_after(events[-1])
        events.append(device.record_event())
        executable.run(staged[:input_count], staged[input_count:], 0, batch.samples)
        events.append(device.record_event())
        downloads.start_after(events[-1])
        for host_address, address, nbytes in copies[1]:
            downloads.download(host_address, address, nbytes)
        events.append(downloads.record_event())

    def _finish_first(self, waits: bool) -> bool:
        batch, between = self._running[0], self._device.seconds_between
        start, uploaded, computing, computed, end = batch.events
        try:
            if not (waits or self._device.has_passed(end)):
                return False
            transfer, compute = between(computed, end) + between(start, uploaded), between(computing, computed)
        except EngineError as error:
            self._abandon(self._running.popleft(), error)
            return True
        self._running.popleft()
        self._release(batch)
        if self._running:
            self._blame(self._running[0])
        result = Result(None, "", batch.executable.description, True, None, 0.0, 0.0, transfer, compute, batch.samples)
        others = [Result()] * (len(batch.executable.outputs) - 1)
        for queued, _ in batch.calls:
            queued.finish([result._replace(queue_seconds=_queue_seconds(batch, queued)), *others])
        self._count(batch, result)
        return True

    def _count(self, batch: _Batch, result: Result) -> None:
        metrics, task = self._metrics, batch.calls[0][1]
        waits = [_queue_seconds(batch, queued) for queued, _ in batch.calls]
        for seconds in waits:
            metrics.queue.observe(seconds)
        metrics.transfer.observe(result.transfer_seconds)
        metrics.compute.observe(result.compute_seconds)
        self._programs.count_run(batch.shape, task, Piece(batch.executable, 0, batch.samples))
        self._programs.count_times(task, result, sum(waits), len(waits))

    def _abandon(self, batch: _Batch, error: Exception) -> None:
        """Each of its calls then runs alone, and so gets its own result or error."""
        log.log(logging.DEBUG if isinstance(error, DeviceFullError) else logging.WARNING, "a batch failed: %r", error)
        for stream in (self._uploads, self._device, self._downloads):
            with suppress(EngineError):
                stream.synchronize()
        self._release(batch)
        for queued, _ in reversed(batch.calls):
            queued.call = queued.wait_for_device = None
            self._requests.appendleft(queued)

    def _release(self, batch: _Batch) -> None:
        while batch.blocks:
            self._memory.release(batch.blocks.pop())

    def _blame(self, batch: _Batch) -> None:
        self._metrics.heartbeat.request_id.write(batch.calls[0][0].context.request_id)
        batch.executable.guard.begin()


def _matching(requests: deque[QueuedTask], task: RunProgram, now: float) -> list[tuple[QueuedTask, RunProgram]]:
    """The earliest calls that can share a batch with this one."""
    calls, room = [], task.max_batch
    for queued in requests:
        call = queued.call
        if call and call.sample_key == task.sample_key and call.name == task.name:
            if call.batch > room:
                break
            if not queued.is_done and now <= queued.context.deadline:
                calls.append((queued, call))
                room -= call.batch
    return calls


def _launch_seconds(task: RunProgram, calls: int) -> float:
    return _LAUNCH_SECONDS + calls * task.input_bytes / _UPLOAD_BYTES_PER_SECOND


def _queue_seconds(batch: _Batch, queued: QueuedTask) -> float:
    return max(batch.launched_at - queued.context.submitted, 0.0)
