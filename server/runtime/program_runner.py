"""Prepares and runs a call of a program."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import cast

from convserve.core.dtypes import DType
from convserve.core.errors import ProgramNotFoundError, StorageError
from convserve.core.graph import shape_text
from convserve.core.options import Precision, Tuning
from convserve.core.problem import Convolution, Problem, StorageOrder
from convserve.server.common.errors import DeviceFullError
from convserve.server.compiler.instructions import Lowered
from convserve.server.compiler.lowering import lower
from convserve.server.engines.base import EngineError, OutOfMemoryError
from convserve.server.engines.engine import Engine
from convserve.server.faults.guard import FaultGuards, WorkEstimate
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.task_buffers import TaskBuffers
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.programs.file_format import ProgramFile
from convserve.server.programs.header import Header
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.handle import BuildOutOfMemoryError, Handle
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.program_cache import Key, ProgramCache
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import Result, RunProgram, TaskContext
from convserve.server.tuning.kernel_check import KernelChecker
from convserve.server.tuning.queue import Search


class ProgramRunner:
    def __init__(
        self,
        engine: Engine,
        memory: MemoryPool,
        planner: Planner,
        cache: ProgramCache,
        guards: FaultGuards,
        timer: EventTimer,
        metrics: DeviceMetrics,
    ) -> None:
        self._device = engine.device
        self._preferred_storage = engine.traits.preferred_storage
        self._memory = memory
        self._planner = planner
        self._checker = KernelChecker(engine.device, memory)
        self._cache = cache
        self._guards = guards
        self._timer = timer
        self._metrics = metrics

    def prepare(self, task: RunProgram) -> Generator[Search, None, Handle]:
        """Finds the task's executable in the cache, or builds it. It holds no device memory while it waits."""
        executable = self._cache.get(_key(task), task.path)
        # One that was built from untuned choices is built again once the background searches have ended.
        if executable and (self._planner.searches or not _awaits_tuning(task, executable)):
            return Handle(task, (), executable)
        return (yield from self._build(task))

    def run(self, task: RunProgram, handle: Handle, buffers: TaskBuffers, context: TaskContext) -> list[Result]:
        executable, choices = cast(Executable, handle.executable), list(filter(None, handle.choices))
        tuning_seconds = sum([choice.tuning_seconds for choice in choices])
        queue_seconds = max(time.monotonic() - context.submitted - tuning_seconds, 0.0)
        executable.guard.check_not_quarantined()
        try:
            ids, transfer, compute = self._execute(task, executable, buffers, context.wants_stats)
        except EngineError:
            self._cache.drop(_key(task))
            raise
        self._metrics.queue.observe(queue_seconds)
        self._metrics.operations.add(executable.guard.operations)
        executable.guard.succeeded()
        cache_hit = all(choice.cache_hit for choice in choices)
        seconds = (None, queue_seconds, tuning_seconds, transfer, compute)
        return [Result(ids[0], "", executable.description, cache_hit, *seconds), *map(Result, ids[1:])]

    def _build(self, task: RunProgram) -> Generator[Search, None, Handle]:
        with _open(task) as file:
            storage = self._storage_for(file.header)
            lowered = lower(file.header.graph, task.inputs, storage)
            guard = self._guards.of(_estimate(file.header, task, lowered))
            guard.check_not_quarantined()
            # These compile while the convolutions are tuned.
            compiling = self._checker.start(lowered.kernels)
            # A channels-last program's tensors and filters are laid out like resident ones, so those timings apply.
            resident = storage is StorageOrder.CHANNELS_LAST
            chosen: dict[Problem, Choice] = {}
            for problem in lowered.problems:
                chosen[problem] = yield from self._planner.choose(problem, task.policy, resident)
            for kernel, compiled in compiling.items():
                check = self._planner.searches.join(kernel, partial(self._checker.check, kernel, compiled, guard), True)
                yield check
                check.raise_if_failed()
            handle = Handle(task, list(chosen.values()))
            # Another call may have built it meanwhile.
            if (executable := self._cache.get(_key(task), task.path)) and _ids(executable.choices) == _ids(chosen):
                executable.choices = chosen
                return handle._replace(executable=executable)

            def build(weights: Sequence[int]) -> Executable:
                return Executable(self._device, self._memory, self._planner, lowered, chosen, weights, guard)

            guard.begin()
            try:
                return handle._replace(executable=self._cache.put(_key(task), task.path, file, storage, build))
            except (DeviceFullError, OutOfMemoryError) as error:
                raise BuildOutOfMemoryError(str(error), handle) from error

    def _storage_for(self, header: Header) -> StorageOrder:
        """The engine's preferred layout pays on tensor cores. Without them, its best kernels are channels-first."""
        dtype, precision = header.graph.dtype, header.policy.precision
        uses_tensor_cores = dtype.itemsize == 2 or (dtype is DType.FLOAT32 and precision is Precision.FAST)
        return self._preferred_storage if uses_tensor_cores and self._preferred_storage else StorageOrder.CHANNELS_FIRST

    def _execute(
        self, task: RunProgram, executable: Executable, buffers: TaskBuffers, wants_stats: bool
    ) -> tuple[list[str | None], float, float]:
        """Returns the id of each result that is kept, and the seconds of transfer and of compute."""
        device = self._device
        ids: list[str | None] = []
        executable.guard.begin()
        with buffers:
            start = device.record_event()
            for index, (spec, address) in enumerate(zip(task.inputs, executable.inputs, strict=True)):
                if buffers.resident(index):
                    buffers.enqueue(device.copy_bytes, address, buffers.input(index, spec.nbytes), spec.nbytes)
                else:
                    buffers.upload(index, address, (0, spec.nbytes))
            # The first run waits for the device after each instruction, so its stream must not be paused.
            with device.paused_stream() if wants_stats and executable.has_run else nullcontext():
                uploaded = device.record_event()
                buffers.enqueue(executable.run)
                computed = device.record_event()
            for index, (address, spec) in enumerate(executable.outputs, len(task.inputs)):
                tensor_id = None
                if task.keep:
                    tensor_id, kept = buffers.create(spec)
                    device.copy_bytes(kept, address, spec.nbytes)
                else:
                    buffers.download(index, address, (0, spec.nbytes))
                ids.append(tensor_id)
            events = (start, uploaded, computed, device.record_event())
            return ids, *(self._timer.read(events) if wants_stats else self._timer.read_later(events))


def _key(task: RunProgram) -> Key:
    return Key(task.digest, task.inputs, task.policy)


def _awaits_tuning(task: RunProgram, executable: Executable) -> bool:
    if task.policy.tuning is Tuning.OFF or task.policy.deterministic:
        return False
    return not all(choice.signature.timed and choice.entry.is_final for choice in executable.choices.values())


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
        sum(work.operations for work in works),
        sum(lowered.sizes),
        sum(math.prod(work.w_size) for work in works if isinstance(work, Convolution)),
    )


def _ids(choices: Mapping[Problem, Choice]) -> list[str]:
    return [choice.trial.algorithm_id for choice in choices.values()]
