"""Prepares and runs one call of a program. `batcher.py` runs several as one."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from convserve.core.errors import ConvError
from convserve.server.engines.base import EngineError
from convserve.server.engines.device import Device
from convserve.server.memory.task_buffers import TaskBuffers
from convserve.server.metrics.programs import ProgramMetrics
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.batch_sizes import Piece, ReadyShape
from convserve.server.runtime.handle import Handle
from convserve.server.runtime.planner import Choice
from convserve.server.runtime.program_builder import ProgramBuilder
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.runtime.program_upkeep import ProgramUpkeep
from convserve.server.runtime.shared_steps import Steps
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import Result, RunProgram, TaskContext


class ProgramRunner:
    def __init__(
        self,
        device: Device,
        builder: ProgramBuilder,
        cache: ProgramCache,
        upkeep: ProgramUpkeep,
        timer: EventTimer,
        metrics: DeviceMetrics,
        program_metrics: ProgramMetrics,
    ) -> None:
        self._device, self._builder, self.cache, self.upkeep = device, builder, cache, upkeep
        self._timer, self._metrics, self._program_metrics = timer, metrics, program_metrics
        # By `sample_key`, the call for which a shape's first executable is being built.
        self._first_calls: dict[str, RunProgram] = {}

    def prepare(self, task: RunProgram) -> Steps[Handle]:
        """Finds executables for the task in the cache, or builds one."""
        choices: list[Choice] = []
        started, has_built = time.perf_counter(), False
        # Another call's size will serve this one too, but that call's failure is not this one's.
        if not self.cache.find(task) and (first := self._first_calls.get(task.sample_key, task)).key != task.key:
            with suppress(ConvError, EngineError):
                choices = yield from self._builder.build(first)
        while not ((shape := self.cache.find(task)) and (pieces := self._usable_pieces(shape, task))):
            self._first_calls.setdefault(task.sample_key, task)
            has_built = True
            try:
                choices = yield from self._builder.build(task)
            finally:
                self._first_calls.pop(task.sample_key, None)
        if has_built:
            self.cache.touch(shape, task.path)
            self.cache.trim()
        waited = 0.0 if all(each.cache_hit for each in choices) else time.perf_counter() - started
        return Handle(task, choices, shape, pieces, waited)

    def run(self, task: RunProgram, handle: Handle, buffers: TaskBuffers, context: TaskContext) -> list[Result]:
        shape, pieces = handle.shape, handle.pieces
        assert shape
        queue_seconds = max(time.monotonic() - context.submitted - handle.tuning_seconds, 0.0)
        try:
            ids, transfer, compute = self._execute(task, pieces, buffers, context.wants_stats)
        except EngineError:
            self.cache.drop(shape)
            raise
        self._metrics.queue.observe(queue_seconds)
        seconds = (None, queue_seconds, handle.tuning_seconds, transfer, compute)
        batch_size = max(piece.samples for piece in pieces) if shape.is_separable else 0
        result = Result(ids[0], "", pieces[0].executable.description, not handle.tuning_seconds, *seconds, batch_size)
        self.count_call(handle, result, queue_seconds)
        return [result, *map(Result, ids[1:])]

    def count_call(self, handle: Handle, result: Result, queue_seconds: float) -> None:
        task, shape = handle.task, handle.shape
        assert shape and isinstance(task, RunProgram)
        self.upkeep.note_lone_call(shape, task)
        for piece in handle.pieces:
            self.count_run(shape, task, piece)
        self.count_times(task, result, queue_seconds)

    def count_run(self, shape: ReadyShape, task: RunProgram, piece: Piece) -> None:
        executable, counters = piece.executable, self._program_metrics.of(task.name)
        samples = piece.samples if shape.is_separable else (*task.inputs[0].shape, 1)[0]
        executable.guard.succeeded()
        self.upkeep.note_run(shape, task, executable)
        self._metrics.operations.add(executable.guard.operations * piece.samples // executable.size)
        self._metrics.batch_size.observe(samples)
        counters.runs.add(1)
        counters.samples.add(samples)

    def count_times(self, task: RunProgram, result: Result, queue_seconds: float, calls: int = 1) -> None:
        """`queue_seconds` is the sum over the calls."""
        counters = self._program_metrics.of(task.name)
        counters.calls.add(calls)
        counters.queue_seconds.add(queue_seconds)
        counters.transfer_seconds.add(calls * result.transfer_seconds)
        counters.compute_seconds.add(calls * result.compute_seconds)

    def _usable_pieces(self, shape: ReadyShape, task: RunProgram) -> list[Piece]:
        """A size that is quarantined is dropped. Only a call that then needs that very size is refused."""
        pieces = shape.pieces(task)
        for executable in {piece.executable for piece in pieces if piece.executable.guard.is_quarantined}:
            self.cache.drop(shape, executable)
            return self._usable_pieces(shape, task)
        return pieces

    def _execute(
        self, task: RunProgram, pieces: Sequence[Piece], buffers: TaskBuffers, wants_stats: bool
    ) -> tuple[list[str | None], float, float]:
        """Returns the id of each result that is kept, and the seconds of transfer and of compute."""
        device, first, is_split = self._device, pieces[0].executable, len(pieces) > 1
        specs, sources, targets = first.output_specs(sum(piece.samples for piece in pieces)), [], []
        ids: list[str | None] = [None] * len(specs)
        first.guard.begin()
        with buffers:
            start = device.record_event()
            for index, (spec, own) in enumerate(zip(task.inputs, first.inputs, strict=True)):
                if is_split or buffers.resident(index):
                    sources.append(buffers.input(index, spec.nbytes))
                else:
                    buffers.upload(index, own, (0, spec.nbytes))
                    sources.append(own)
            for at, (spec, target) in enumerate(zip(specs, first.outputs, strict=True)):
                if task.keep:
                    ids[at], target = buffers.create(spec)
                elif is_split:
                    target = buffers.output(len(task.inputs) + at, spec.nbytes)
                targets.append(target)
            with device.paused_stream() if wants_stats else nullcontext():
                uploaded = device.record_event()
                for executable, *samples in pieces:
                    executable.guard.begin()
                    buffers.enqueue(executable.run, sources, targets, *samples)
                computed = device.record_event()
            for index, (spec, target) in enumerate(
                () if task.keep else zip(specs, targets, strict=True), len(task.inputs)
            ):
                buffers.download(index, target, (0, spec.nbytes))
            if not buffers.waits:
                return ids, 0.0, 0.0
            return ids, *self._timer.read((start, uploaded, computed, device.record_event()))
