"""One device, with its memory, caches and tuner. Only one thread may use it at a time."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from convserve.core.errors import NoAlgorithmError
from convserve.core.options import Tuning
from convserve.server.algo_cache import AlgoCache
from convserve.server.common.config import Config
from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import OutOfMemoryError
from convserve.server.engines.device import SharedDevice
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.faults.guard import FaultGuards
from convserve.server.limits import DeviceLimits
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.resident import ResidentTensors
from convserve.server.memory.task_buffers import Operand, Recording, ResidentOperand, TaskBuffers
from convserve.server.metrics.programs import ProgramMetrics
from convserve.server.metrics.registry import DeviceMetrics, RequestMetrics
from convserve.server.programs.store import ProgramStore
from convserve.server.runtime.batcher import Batcher
from convserve.server.runtime.handle import Handle
from convserve.server.runtime.op_runner import OpRunner
from convserve.server.runtime.planner import Planner
from convserve.server.runtime.preload import preload
from convserve.server.runtime.program_builder import BuildOutOfMemoryError, ProgramBuilder
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.runtime.program_runner import ProgramRunner
from convserve.server.runtime.program_upkeep import ProgramUpkeep
from convserve.server.runtime.replay import Replays, ReplaySlot
from convserve.server.runtime.shared_steps import Steps
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import (
    Compute,
    Ranking,
    Result,
    RunProgram,
    Task,
    TaskContext,
    Transfer,
    Tune,
    WarmProgram,
    WorkerInfo,
)
from convserve.server.tuning.tuner import Tuner

_PROGRAM_CHECK_SECONDS = 1.0
# After a shortage of memory, background tuning keeps its test data off the device for this long.
_TUNING_PAUSE_SECONDS = 10.0


class Runtime:
    """Its generators yield each search that they must wait for. `Scheduler` runs the searches, and resumes them."""

    def __init__(
        self,
        engine: Engine,
        kernels: KernelCache,
        config: Config,
        metrics: DeviceMetrics,
        clock: Callable[[], float] = time.perf_counter,
        program_metrics: ProgramMetrics | None = None,
        is_embedded: bool = False,
    ) -> None:
        device = engine.device
        self.engine = engine
        self.gpu = device if isinstance(device, SharedDevice) else None
        self.heartbeat = metrics.heartbeat
        self.limits = limits = DeviceLimits.of(config, device.memory_bytes, device.shares_host_memory)
        self.guards = guards = FaultGuards(engine, config.state_dir, limits.request_operations, metrics.heartbeat)
        self.metrics = metrics
        self.memory = memory = MemoryPool(device, metrics)
        self.tensors = ResidentTensors(memory, limits.resident_bytes, config.lease_seconds, metrics)
        # A capture would fail the caller's other threads.
        tuner = Tuner(engine, memory, guards, config.tuning_seconds, clock, uses_graphs=not is_embedded)
        cache = AlgoCache(config.state_dir, config.cache_entries, metrics)
        self.planner = planner = Planner(
            engine, kernels, tuner, cache, guards, metrics, limits.workspace_limit, not is_embedded
        )
        self.searches = planner.searches
        self._timer = timer = EventTimer(device, metrics)
        self._program_cache = ready = ProgramCache(
            device, memory, metrics, config.program_shapes, limits.resident_bytes // 2
        )
        self._ops = OpRunner(device, memory, planner, self.tensors, guards, timer, metrics)
        self._builder = builder = ProgramBuilder(engine, memory, planner, ready, guards)
        self.upkeep = ProgramUpkeep(
            builder, ready, ProgramStore(config), metrics, limits.request_operations, device.shares_host_memory
        )
        program_metrics = program_metrics or RequestMetrics(0, ()).programs
        self._programs = ProgramRunner(device, builder, ready, self.upkeep, timer, metrics, program_metrics)
        self.batcher = Batcher(device, memory, self._programs, metrics)
        self.replays = Replays(
            device,
            memory,
            self.tensors,
            metrics,
            lambda: memory.frees + planner.revision + guards.updates + ready.revision,
            self._programs,
        )
        self.tuning_share = config.tuning_share
        self.tuning_paused_until = 0.0
        self._transposer = lru_cache(maxsize=1024)(lambda transposition: device.copier(transposition.copy))
        self._release_seconds = config.release_seconds
        self._last_release = self._last_program_check = 0.0

    def describe(self, ordinal: int, engine_reason: str) -> WorkerInfo:
        engine, worker_id = self.engine, self.tensors.worker_id
        uuid = self.gpu.uuid.hex if self.gpu else ""
        return WorkerInfo(
            ordinal, engine.info, engine_reason, self.limits, worker_id, engine.traits.computes_float64, uuid
        )

    def prepare(
        self, task: Compute | Transfer | RunProgram, operands: Sequence[Operand], owner: str = ""
    ) -> Steps[Handle]:
        """Chooses and builds the task's algorithms. It touches no operand, and asks only which are resident."""
        is_resident = [isinstance(operand, ResidentOperand) for operand in operands]
        # A missing tensor is refused before any tuning.
        for operand in operands:
            if isinstance(operand, ResidentOperand):
                self.tensors.use(operand.tensor_id, owner)
        if isinstance(task, Compute):
            return (yield from self._ops.prepare(task, is_resident))
        if isinstance(task, RunProgram):
            return (yield from self._programs.prepare(task))
        return Handle(task)

    def run(
        self, handle: Handle, operands: Sequence[Operand], context: TaskContext, recording: Recording | None = None
    ) -> list[Result]:
        """Moves the operands, runs the kernels, and waits for the device."""
        device = self.engine.device
        buffers = TaskBuffers(device, self.memory, self.tensors, self._transposer, operands, context, recording)
        if isinstance(handle.task, Compute):
            return self._ops.compute(handle.task, handle.choices, buffers, context)
        if isinstance(handle.task, RunProgram):
            return self._programs.run(handle.task, handle, buffers, context)
        return self._ops.transfer(handle.task, buffers, context)

    def execute(
        self, task: Task, operands: Sequence[Operand], context: TaskContext, slot: ReplaySlot | None = None
    ) -> Steps[list[Result] | Ranking]:
        """Prepares and runs a task. If that keeps being done with one `slot`, it gets a replay.

        If memory is short, it stops background tuning, then empties the caches, and then takes ever less workspace.
        """
        shortage, attempt = "", 0
        while True:
            handle = None
            try:
                if isinstance(task, Tune):
                    return (yield from self.planner.rank(task))
                if isinstance(task, WarmProgram):
                    yield from self.upkeep.warm(task)
                    return []
                handle = yield from self.prepare(task, operands, context.owner)
                if slot is None or attempt or not (recording := self.replays.start_run(slot, handle)):
                    return self.run(handle, operands, context)
                results = self.run(handle, operands, context._replace(wants_stats=True), recording)
                self.replays.keep(slot, handle, results[0], recording)
                return results
            except BuildOutOfMemoryError as error:
                shortage, handle = str(error), Handle(task, error.choices) if isinstance(task, RunProgram) else None
            except (DeviceFullError, OutOfMemoryError) as error:
                shortage = str(error)
            except NoAlgorithmError:
                # From the third attempt on, the cause is the workspace limit that the shortage imposed.
                if attempt < 2:
                    raise
                break
            self.metrics.shortages.add(1)
            self.tuning_paused_until = time.monotonic() + _TUNING_PAUSE_SECONDS
            if self.searches.reset_background():
                continue
            # The programs that are serving keep their memory.
            if isinstance(task, WarmProgram):
                break
            self._empty_caches()
            if attempt:
                if not (handle and (leaner := _with_less_workspace(handle))):
                    break
                task = leaner
            attempt += 1
        raise DeviceFullError(shortage)

    def preload(self, max_entries: int, seconds: float) -> int:
        count = preload(self.engine.device, self.memory, self.planner, max_entries, seconds)
        self.heartbeat.idle()
        return count

    def housekeeping(self, now: float) -> None:
        """Called between tasks, once their replies have left. Frees the tensors whose leases ended by `now`."""
        self._timer.read_all()
        self.tensors.expire(now)
        if now - self._last_program_check >= _PROGRAM_CHECK_SECONDS:
            self._last_program_check = now
            self._program_cache.drop_removed()
            if not self._program_cache.has_loads:
                self._program_cache.trim()
            self.upkeep.housekeeping(now)
        if now - self._last_release >= self._release_seconds:
            self._last_release = now
            # The pool does not see replays use its blocks. The runs that take their place show it what is needed.
            self.replays.drop_all()
            self.memory.release_unneeded()

    def close(self) -> None:
        self.batcher.finish_all()
        self.replays.drop_all()
        self._builder.shared.reset_all()
        self.planner.close()
        self._program_cache.drop_all()
        self.tensors.expire(math.inf)
        self.memory.release_all()
        self.engine.close()

    def _empty_caches(self) -> None:
        self.replays.drop_all()
        self._builder.shared.reset_all()
        self.tensors.drop_all_transformed()
        self._program_cache.drop_all()
        self.memory.release_all()


def _with_less_workspace(handle: Handle) -> Compute | RunProgram | None:
    """The task with a quarter of its workspace or less. None if it uses none, or must keep its algorithms."""
    task = handle.task
    workspaces = [(choice.trial.workspace_bytes or 0) if choice else 0 for choice in handle.choices]
    largest = max(workspaces, default=0)
    # A power of two, so that the cache gains few signatures.
    limit = (1 << largest.bit_length()) // 8
    if isinstance(task, RunProgram) and largest and not task.policy.deterministic:
        return replace(task, policy=replace(task.policy, workspace_limit=limit, tuning=Tuning.OFF))
    if not isinstance(task, Compute):
        return None
    steps = list(task.steps)
    for index, (step, workspace) in enumerate(zip(task.steps, workspaces, strict=True)):
        if workspace > limit and not (step.policy.algo or step.policy.deterministic):
            steps[index] = replace(step, policy=replace(step.policy, workspace_limit=limit, tuning=Tuning.OFF))
    return None if tuple(steps) == task.steps else Compute(tuple(steps))
