"""Carries out tasks on the device."""

import itertools
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

from convserve.core.errors import NoAlgorithmError
from convserve.core.options import Tuning
from convserve.core.problem import Convolution, Role
from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import EngineError, OutOfMemoryError, TwoStagePlan
from convserve.server.engines.engine import Engine
from convserve.server.faults.guard import FaultGuards, WorkEstimate
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.resident import ResidentTensor, ResidentTensors
from convserve.server.memory.task_buffers import Location, Part, TaskBuffers
from convserve.server.memory.transposition import transpositions
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.runtime.program_runner import ProgramRunner
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import Compute, ComputeStep, Ranking, Result, RunProgram, Task, TaskContext, Transfer, Tune
from convserve.server.tuning.queue import Search

_NOT_HELD_BACK = nullcontext()


class Runner:
    def __init__(
        self,
        engine: Engine,
        memory: MemoryPool,
        planner: Planner,
        tensors: ResidentTensors,
        programs: ProgramCache,
        guards: FaultGuards,
        metrics: DeviceMetrics,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._planner = planner
        self._tensors = tensors
        self._guards = guards
        self._metrics = metrics
        self.timer = EventTimer(engine.device, metrics)
        self._programs = ProgramRunner(engine, memory, planner, programs, guards, self.timer, metrics)
        self._transposer = lru_cache(maxsize=1024)(lambda transposition: engine.device.copier(transposition.copy))

    def carry_out(
        self, task: Task, context: TaskContext, locations: Sequence[Location]
    ) -> Generator[Search, None, Any]:
        """Yields the searches that it waits for, and uses none of the task's buffers meanwhile.

        Short of memory, it releases what is kept for speed and tries again, and then with ever leaner algorithms.
        """
        shortage = ""
        for attempt in itertools.count():
            choices: list[Choice | None] = []
            try:
                return (yield from self._attempt(task, context, locations, choices))
            except (DeviceFullError, OutOfMemoryError) as error:
                shortage = str(error)
            except NoAlgorithmError:
                if attempt < 2:
                    raise
                break
            self._metrics.shortages.add(1)
            self._planner.searches.reset_background()
            self._tensors.drop_all_transformed()
            self._programs.programs.drop_all()
            self._memory.release_all()
            if attempt:
                if not (leaner := _with_less_workspace(task, choices)):
                    break
                task = leaner
        raise DeviceFullError(shortage)

    def _attempt(
        self, task: Task, context: TaskContext, locations: Sequence[Location], choices: list[Choice | None]
    ) -> Generator[Search, None, Any]:
        if isinstance(task, Tune):
            return (yield from self._rank(task))
        buffers = TaskBuffers(
            self._engine.device, self._memory, self._tensors, self._transposer, locations, context.owner
        )
        if isinstance(task, Transfer):
            return self._transfer(task, context, buffers)
        if isinstance(task, RunProgram):
            return (yield from self._programs.run(task, context, buffers, choices))
        # A missing tensor is refused before any tuning.
        resident = [buffers.resident(index) is not None for index in range(len(locations))]
        for step in task.steps:
            problem = step.operation.problem
            if problem.is_empty:
                choices.append(None)
            else:
                choices.append((yield from self._planner.choose(problem, step.policy, _stays_here(step, resident))))
        return self._compute(task, context, buffers, choices)

    def _bind(self, choice: Choice, inputs: Sequence[int], output: int, w: ResidentTensor | None) -> Callable[[], None]:
        """All that a run enqueues. A resident filter is transformed here, the first time."""
        plan = self._planner.plan(choice.problem, choice.trial)
        workspace = self._memory.workspace(plan.workspace_bytes)
        if w and isinstance(plan, TwoStagePlan) and plan.filter_bytes:
            key = (choice.problem, choice.trial.algorithm_id)
            if key not in w.transformed and (block := self._tensors.room_for_transformed(w, key, plan.filter_bytes)):
                try:
                    plan.transform_filter(inputs[1], block.address, workspace)
                except BaseException:
                    self._tensors.drop_transformed(w, key)
                    raise
            if key in w.transformed:
                return partial(plan.run_transformed, inputs, output, workspace, w.transformed[key].address)
        return partial(plan.run, inputs, output, workspace)

    def _rank(self, task: Tune) -> Generator[Search, None, Ranking]:
        if task.problem.is_empty:
            return Ranking((), "", "", cache_hit=False)
        if not task.chosen_only:
            return (yield from self._planner.rank(task.problem, task.policy))
        choice = yield from self._planner.choose(task.problem, replace(task.policy, tuning=Tuning.WAIT))
        chosen, resident = choice.entry.chosen, choice.entry.chosen_for_resident
        return Ranking((chosen,), chosen.algorithm_id, resident.algorithm_id, choice.cache_hit)

    def _transfer(self, task: Transfer, context: TaskContext, buffers: TaskBuffers) -> list[Result]:
        engine, nbytes, tensor_id = self._engine, task.spec.nbytes, None
        queued, part = time.monotonic() - context.submitted, context.samples or (0, nbytes)
        guard = self._guards.of(WorkEstimate(f"a transfer of {task.spec.dtype} {task.spec.shape}", 0, nbytes))
        guard.check_not_quarantined()
        guard.begin()
        with buffers:
            start = engine.device.record_event()
            if tensor := buffers.resident(0):
                buffers.download(1, buffers.in_client_layout(tensor.block.address, nbytes, tensor.transposition), part)
            elif part[0]:
                buffers.upload(0, buffers.input(1, nbytes), part)
            else:
                tensor_id, address = buffers.create(task.spec)
                buffers.upload(0, address, part)
            seconds = engine.device.seconds_between(start, engine.device.record_event())
        self._metrics.queue.observe(queued)
        self._metrics.transfer.observe(seconds)
        guard.succeeded()
        return [Result(tensor_id, queue_seconds=queued, transfer_seconds=seconds)]

    def _compute(
        self, task: Compute, context: TaskContext, buffers: TaskBuffers, choices: list[Choice | None]
    ) -> list[Result]:
        tuned = sum([choice.tuning_seconds for choice in choices if choice])
        queued = max(time.monotonic() - context.submitted - tuned, 0.0)
        results: list[Result] = []
        with buffers:
            for step, choice in zip(task.steps, choices, strict=True):
                if results:
                    # A fault must show before the next step takes the blame.
                    self._engine.device.synchronize()
                results.append(
                    self._run(step, context, buffers, choice, queued) if choice else self._zero(step, buffers, queued)
                )
        self._metrics.queue.observe(queued)
        for step, choice in zip(task.steps, choices, strict=True):
            if choice:
                start, end = _part(context, step, choice.guard.operations)
                self._metrics.operations.add(end - start)
                choice.guard.succeeded()
        return results

    def _zero(self, step: ComputeStep, buffers: TaskBuffers, queued: float) -> Result:
        """The result of an empty batch."""
        spec = step.operation.result
        tensor_id, output = buffers.create(spec) if step.output is None else (None, buffers.scratch(spec.nbytes))
        self._engine.device.fill(output, 0, spec.nbytes)
        if step.output is not None:
            buffers.download(step.output, output, (0, spec.nbytes))
        return Result(tensor_id, queue_seconds=queued)

    def _run(
        self, step: ComputeStep, context: TaskContext, buffers: TaskBuffers, choice: Choice, queued: float
    ) -> Result:
        engine, problem, spec = self._engine, step.operation.problem, step.operation.result
        choice.guard.begin(choice.trial.algorithm_id)
        *transposed, result_transposition = transpositions(problem, choice.problem)
        tensor_id, nbytes = None, spec.nbytes
        if step.output is None:
            tensor_id, output = buffers.create(spec, result_transposition)
        else:
            output = (
                buffers.scratch(nbytes)
                if result_transposition or context.samples
                else buffers.output(step.output, nbytes)
            )

        start = engine.device.record_event()
        inputs = [
            buffers.partial_input(index, given.nbytes, _part(context, step, given.nbytes))
            if context.samples and index == step.inputs[0]
            else buffers.input(index, given.nbytes, transposition)
            for index, given, transposition in zip(step.inputs, problem.inputs, transposed, strict=True)
        ]
        try:
            run = self._bind(choice, inputs, output, buffers.resident(step.inputs[1]) if len(inputs) > 1 else None)
            with engine.device.paused_stream() if context.timed else _NOT_HELD_BACK:
                uploaded = engine.device.record_event()
                run()
                computed = engine.device.record_event()
        except EngineError as error:
            if not isinstance(error, OutOfMemoryError):
                self._planner.forget(choice)
            raise
        if step.output is not None:
            buffers.download(
                step.output,
                buffers.in_client_layout(output, nbytes, result_transposition),
                _part(context, step, nbytes),
            )

        marks = (start, uploaded, computed, engine.device.record_event())
        transfer, compute = self.timer.read(marks) if context.timed else self.timer.read_later(marks)
        trial = choice.trial
        named = (tensor_id, trial.algorithm_id, trial.name, choice.cache_hit)
        return Result(*named, trial.seconds, queued, choice.tuning_seconds, transfer, compute)


def _with_less_workspace(task: Task, choices: list[Choice | None]) -> Compute | RunProgram | None:
    """None if no step may take another algorithm, or it was not an algorithm that ran short."""
    most = max((choice.trial.workspace_bytes or 0 for choice in choices if choice), default=0)
    # A power of two, so that the cache gains few signatures.
    limit = 1 << most.bit_length() >> 3
    if isinstance(task, RunProgram) and most and not task.policy.deterministic:
        return replace(task, policy=replace(task.policy, workspace_limit=limit, tuning=Tuning.OFF))
    if not isinstance(task, Compute) or len(choices) < len(task.steps):
        return None
    steps = tuple(
        replace(step, policy=replace(step.policy, workspace_limit=limit, tuning=Tuning.OFF))
        if choice
        and (choice.trial.workspace_bytes or 0) > limit
        and not (step.policy.algo or step.policy.deterministic)
        else step
        for step, choice in zip(task.steps, choices, strict=True)
    )
    return None if steps == task.steps else Compute(steps)


def _stays_here(step: ComputeStep, resident: list[bool]) -> bool:
    """Whether any of its data is resident, and so can be laid out to suit the algorithm."""
    problem = step.operation.problem
    if not isinstance(problem, Convolution):
        return False
    data = step.inputs[: 2 if problem.output_role is Role.W else 1]
    return step.output is None or any(resident[index] for index in data)


def _part(context: TaskContext, step: ComputeStep, nbytes: int) -> Part:
    if context.samples is None:
        return 0, nbytes
    per_sample = nbytes // cast(Convolution, step.operation.problem).batch
    return context.samples[0] * per_sample, context.samples[1] * per_sample
