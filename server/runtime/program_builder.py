"""Builds a program's executable in steps, between which the device serves requests."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from convserve.core.dtypes import DType
from convserve.core.errors import ProgramNotFoundError, StorageError
from convserve.core.graph import shape_text
from convserve.core.options import Precision
from convserve.core.problem import Convolution, Problem, StorageOrder
from convserve.server.common.errors import DeviceFullError
from convserve.server.compiler.batch_axis import why_not_separable
from convserve.server.compiler.instructions import Lowered
from convserve.server.compiler.lowering import lower
from convserve.server.engines.base import OutOfMemoryError
from convserve.server.engines.engine import Engine
from convserve.server.faults.guard import FaultGuards, WorkEstimate
from convserve.server.memory.pool import MemoryPool
from convserve.server.programs.file_format import ProgramFile
from convserve.server.programs.header import Header
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.runtime.shared_steps import SharedSteps, Steps
from convserve.server.tasks import RunProgram
from convserve.server.tuning.kernel_check import KernelChecker

log = logging.getLogger(__name__)


class BuildOutOfMemoryError(DeviceFullError):
    """A program's algorithms were chosen, but there is no memory to build them."""

    def __init__(self, message: str, choices: Sequence[Choice]) -> None:
        super().__init__(message)
        self.choices = choices


class ProgramBuilder:
    def __init__(
        self, engine: Engine, memory: MemoryPool, planner: Planner, cache: ProgramCache, guards: FaultGuards
    ) -> None:
        self._device = engine.device
        self._traits = engine.traits
        self._memory = memory
        self._planner = planner
        self._checker = KernelChecker(engine.device, memory)
        self._cache = cache
        self._guards = guards
        self.shared = SharedSteps()

    def build(self, task: RunProgram, is_final: bool = False) -> Steps[list[Choice]]:
        """Puts the executable for exactly that call in the cache. With `is_final`, every layer is tuned."""
        return self.shared.run((task.key, is_final), partial(self._build, task, is_final))

    def _build(self, task: RunProgram, is_final: bool) -> Steps[list[Choice]]:
        """It holds no device memory while it waits for a search."""
        with _open(task, self._cache.paths_of(task.digest)) as file:
            storage = self._storage_for(file.header)
            yield None
            is_separable = self._is_separable(task, file.header)
            yield None
            lowered = yield from lower(file.header.graph, task.inputs, storage)
            guard = self._guards.of(_estimate(task, lowered))
            guard.check_not_quarantined()
            # These compile while the convolutions are tuned.
            compiling = yield from self._checker.start(lowered.kernels)
            # A channels-last program's tensors and filters are laid out like resident ones, so those timings apply.
            resident = storage is StorageOrder.CHANNELS_LAST
            chosen = yield from self._planner.choose_layers(lowered.problems, task.policy, resident, is_final)
            for kernel, compiled in compiling.items():
                check = self._planner.searches.join(kernel, partial(self._checker.check, kernel, compiled, guard), True)
                yield check
                check.raise_if_failed()
            size, shape = task.batch if is_separable else 1, self._cache.find(task)
            if (ready := shape and shape.executables.get(size)) and _ids(ready.choices) == _ids(chosen):
                ready.choices = chosen
            else:
                try:
                    executable = Executable(self._device, lowered, chosen, guard, size)
                    yield from self._finish(task, file, storage, is_separable, executable)
                except (DeviceFullError, OutOfMemoryError) as error:
                    raise BuildOutOfMemoryError(str(error), list(chosen.values())) from error
            return list(chosen.values())

    def _finish(
        self, task: RunProgram, file: ProgramFile, storage: StorageOrder, is_separable: bool, executable: Executable
    ) -> Steps[None]:
        cache = self._cache
        with cache.holding_weights(task.digest), ExitStack() as cleanup:
            yield from self.shared.run(task.digest, partial(cache.upload_weights, file, storage))
            cleanup.callback(executable.close)
            yield from executable.build(self._memory, self._planner, cache.weight_addresses(task.digest), task.inputs)
            cleanup.pop_all()
            cache.put(task, is_separable, executable)
        if not executable.isolates_samples:
            log.info("%s is not shared between callers: an algorithm may mix its samples", _summary(task))

    def _is_separable(self, task: RunProgram, header: Header) -> bool:
        if shape := self._cache.find(task):
            return shape.is_separable
        if task.batch and (reason := why_not_separable(header.graph, task.inputs)):
            log.info("%s is not batched: %s", _summary(task), reason)
            return False
        return bool(task.batch)

    def _storage_for(self, header: Header) -> StorageOrder:
        """The engine's preferred layout pays on tensor cores. Without them, its best kernels are channels-first."""
        dtype, policy = header.graph.dtype, header.policy
        # Only a timed search finds where three TF32 products win.
        splits = self._traits.splits_tf32 and policy.precision is Precision.FULL and not policy.deterministic
        uses_tf32 = dtype is DType.FLOAT32 and (splits or policy.precision is Precision.FAST)
        preferred = self._traits.preferred_storage if dtype.itemsize == 2 or uses_tf32 else None
        return preferred or StorageOrder.CHANNELS_FIRST


def _open(task: RunProgram, other_paths: Sequence[str]) -> ProgramFile:
    """The task's file, or another that has the same content."""
    for path in dict.fromkeys([task.path, *other_paths]):
        try:
            with suppress(FileNotFoundError), ExitStack() as cleanup:
                file = cleanup.enter_context(ProgramFile(Path(path)))
                if file.header.digest == task.digest:
                    cleanup.pop_all()
                    return file
        except OSError as error:
            raise StorageError(f"the program's file cannot be read: {error.strerror}") from error
    raise ProgramNotFoundError(f"program {task.name!r} has just been replaced or removed; call it again")


def _summary(task: RunProgram) -> str:
    return f"program {task.name} ({task.digest[:12]}) on {', '.join(shape_text(spec.shape) for spec in task.inputs)}"


def _estimate(task: RunProgram, lowered: Lowered) -> WorkEstimate:
    works = [instruction.work for instruction in lowered.instructions]
    return WorkEstimate(
        _summary(task),
        sum(work.operations for work in works),
        sum(lowered.sizes),
        sum(math.prod(work.w_size) for work in works if isinstance(work, Convolution)),
    )


def _ids(choices: Mapping[Problem, Choice]) -> list[str]:
    return [choice.trial.algorithm_id for choice in choices.values()]
