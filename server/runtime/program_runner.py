"""Carries out a program's call on the device."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from convserve.core.dtypes import DType
from convserve.core.errors import ProgramNotFoundError, StorageError
from convserve.core.graph import shape_text
from convserve.core.options import Precision, Tuning
from convserve.core.problem import Convolution, Problem, Storage
from convserve.server.compiler.lowering import Lowered, lower
from convserve.server.engines.base import EngineError
from convserve.server.engines.engine import Engine
from convserve.server.engines.strided_copy import Copy
from convserve.server.faults.guard import FaultGuards, WorkEstimate
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.task_buffers import TaskBuffers
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.programs.file_format import ProgramFile
from convserve.server.programs.header import Header
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.program_cache import Key, ProgramCache
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import Result, RunProgram, TaskContext
from convserve.server.tuning.queue import Search


class ProgramRunner:
    def __init__(
        self,
        engine: Engine,
        memory: MemoryPool,
        planner: Planner,
        programs: ProgramCache,
        guards: FaultGuards,
        timer: EventTimer,
        metrics: DeviceMetrics,
    ) -> None:
        self._engine, self._memory, self._planner, self.programs = engine, memory, planner, programs
        self._guards, self._timer, self._metrics = guards, timer, metrics

    def run(
        self, task: RunProgram, context: TaskContext, buffers: TaskBuffers, choices: list[Choice | None]
    ) -> Generator[Search, None, list[Result]]:
        """`choices` gains the algorithms that it takes. It holds nothing on the device while it waits for one."""
        for index in range(len(task.inputs)):
            buffers.resident(index)
        key, fresh = Key(task.digest, task.inputs, task.policy), list[Choice]()
        executable = self.programs.get(key, task.path)
        if executable is None or (not self._planner.searches and self._awaits_tuning(task, executable)):
            executable = yield from self._prepare(task, key, fresh, choices)
        tuned = sum([choice.tuning_seconds for choice in fresh])
        queued = max(time.monotonic() - context.submitted - tuned, 0.0)
        executable.guard.check_not_quarantined()
        try:
            ids, transfer, compute = self._execute(task, context, buffers, executable)
        except EngineError:
            self.programs.drop(key)
            raise
        self._metrics.queue.observe(queued)
        self._metrics.operations.add(executable.guard.operations)
        executable.guard.succeeded()
        was_cached = all(choice.cache_hit for choice in fresh)
        first = Result(ids[0], "", executable.description, was_cached, None, queued, tuned, transfer, compute)
        return [first, *map(Result, ids[1:])]

    def _awaits_tuning(self, task: RunProgram, executable: Executable) -> bool:
        if task.policy.tuning is Tuning.OFF or task.policy.deterministic:
            return False
        return not all(choice.signature.timed and choice.entry.is_final for choice in executable.choices.values())

    def _prepare(
        self, task: RunProgram, key: Key, fresh: list[Choice], choices: list[Choice | None]
    ) -> Generator[Search, None, Executable]:
        with _open(task) as file:
            storage = self._storage_for(file.header)
            lowered = lower(file.header.graph, task.inputs, storage)
            guard = self._guards.of(_estimate(file.header, task, lowered))
            guard.check_not_quarantined()
            for problem in lowered.problems:
                # Channels-last, the tensors and the filter have the form that the resident lane times.
                fresh.append((yield from self._planner.choose(problem, task.policy, storage is Storage.CHANNELS_LAST)))
            choices += fresh
            chosen = dict(zip(lowered.problems, fresh, strict=True))
            # Another call may have built it meanwhile.
            if (executable := self.programs.get(key, task.path)) and _ids(executable.choices) == _ids(chosen):
                executable.choices = chosen
                return executable

            def build(weights: Sequence[int]) -> Executable:
                return Executable(self._engine.device, self._memory, self._planner, lowered, chosen, weights, guard)

            guard.begin()
            return self.programs.put(key, task.path, file, storage, build)

    def _storage_for(self, header: Header) -> Storage:
        """The engine's preferred layout pays on tensor cores. Without them, its best kernels are channels-first."""
        dtype = header.graph.dtype
        rounds = dtype.itemsize == 2 or (dtype is DType.FLOAT32 and header.policy.precision is Precision.FAST)
        return (rounds and self._engine.traits.preferred_storage) or Storage.CHANNELS_FIRST

    def _execute(
        self, task: RunProgram, context: TaskContext, buffers: TaskBuffers, executable: Executable
    ) -> tuple[list[str | None], float, float]:
        """The ids of the results that are kept, and the seconds of transfer and of compute."""
        engine, ids = self._engine, list[str | None]()
        executable.guard.begin()
        with buffers:
            start = engine.device.record_event()
            for index, (spec, address) in enumerate(zip(task.inputs, executable.inputs, strict=True)):
                if buffers.resident(index):
                    engine.device.copy_bytes(address, buffers.input(index, spec.nbytes), spec.nbytes)
                else:
                    buffers.upload(index, address, (0, spec.nbytes))
            with engine.device.paused_stream() if context.timed and executable.has_run else nullcontext():
                uploaded = engine.device.record_event()
                executable.run() if executable.has_run else executable.first_run()
                computed = engine.device.record_event()
            for index, (address, spec) in enumerate(executable.outputs, len(task.inputs)):
                if task.keep:
                    tensor_id, kept = buffers.create(spec)
                    engine.device.copy_bytes(kept, address, spec.nbytes)
                else:
                    buffers.download(index, address, (0, spec.nbytes))
                ids.append(tensor_id if task.keep else None)
            marks = (start, uploaded, computed, engine.device.record_event())
            return ids, *(self._timer.read(marks) if context.timed else self._timer.read_later(marks))


def _open(task: RunProgram) -> ProgramFile:
    try:
        file = ProgramFile(Path(task.path))
    except FileNotFoundError:
        raise ProgramNotFoundError("the program has just been removed") from None
    except OSError as error:
        raise StorageError(f"the program's file cannot be read: {error.strerror}") from error
    if file.header.digest != task.digest:
        with file:
            raise ProgramNotFoundError(f"program {file.header.name!r} has just been replaced; call it again")
    return file


def _estimate(header: Header, task: RunProgram, lowered: Lowered) -> WorkEstimate:
    works = [instruction.work for instruction in lowered.instructions]
    return WorkEstimate(
        f"program {header.name} ({header.digest[:12]}) on {', '.join(shape_text(spec.shape) for spec in task.inputs)}",
        sum(math.prod(work.target.shape) if isinstance(work, Copy) else work.operations for work in works),
        sum(lowered.sizes),
        sum(math.prod(work.w_size) for work in works if isinstance(work, Convolution)),
    )


def _ids(choices: Mapping[Problem, Choice]) -> list[str]:
    return [choice.trial.algorithm_id for choice in choices.values()]
