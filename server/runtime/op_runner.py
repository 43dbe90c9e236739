"""Prepares and runs the tasks that are no program: single convolutions and softmaxes, and transfers."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import cast

from convserve.core.conversion import Conversion
from convserve.core.problem import Convolution, Role
from convserve.server.engines.base import EngineError, OutOfMemoryError, TwoStagePlan
from convserve.server.engines.device import Device
from convserve.server.faults.guard import FaultGuards, WorkEstimate
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.resident import ResidentTensor, ResidentTensors
from convserve.server.memory.task_buffers import Part, TaskBuffers
from convserve.server.memory.transposition import transpositions
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.handle import Handle
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.timing import EventTimer
from convserve.server.tasks import Compute, ComputeStep, Result, TaskContext, Transfer
from convserve.server.tuning.queue import Search

_NO_PAUSE = nullcontext()


class OpRunner:
    def __init__(
        self,
        device: Device,
        memory: MemoryPool,
        planner: Planner,
        tensors: ResidentTensors,
        guards: FaultGuards,
        timer: EventTimer,
        metrics: DeviceMetrics,
    ) -> None:
        self._device = device
        self._memory = memory
        self._planner = planner
        self._tensors = tensors
        self._guards = guards
        self._timer = timer
        self._metrics = metrics

    def prepare(self, task: Compute, is_resident: list[bool]) -> Generator[Search, None, Handle]:
        choices: list[Choice | None] = []
        for step in task.steps:
            problem = step.operation.problem
            if problem.is_empty:
                choices.append(None)
            else:
                resident = _has_resident_data(step, is_resident)
                choices.append((yield from self._planner.choose(problem, step.policy, resident)))
        return Handle(task, choices)

    def compute(
        self, task: Compute, choices: Sequence[Choice | None], buffers: TaskBuffers, context: TaskContext
    ) -> list[Result]:
        tuning_seconds = sum([choice.tuning_seconds for choice in choices if choice])
        queue_seconds = max(time.monotonic() - context.submitted - tuning_seconds, 0.0)
        results: list[Result] = []
        with buffers:
            for step, choice in zip(task.steps, choices, strict=True):
                if results and buffers.waits:
                    # A fault must show before the next step takes the blame.
                    self._device.synchronize()
                if choice:
                    results.append(self._run_step(step, choice, buffers, context, queue_seconds))
                else:
                    results.append(self._zeros(step, buffers, queue_seconds))
        self._metrics.queue.observe(queue_seconds)
        for step, choice in zip(task.steps, choices, strict=True):
            if choice:
                start, end = _part(context, step, choice.guard.operations)
                self._metrics.operations.add(end - start)
                choice.guard.succeeded()
        return results

    def transfer(self, task: Transfer, buffers: TaskBuffers, context: TaskContext) -> list[Result]:
        device, nbytes, tensor_id = self._device, task.spec.nbytes, None
        queue_seconds = time.monotonic() - context.submitted
        part = context.samples or (0, nbytes)
        guard = self._guards.of(WorkEstimate(f"a transfer of {task.spec.dtype} {task.spec.shape}", 0, nbytes))
        guard.check_not_quarantined()
        guard.begin()
        with buffers:
            start = device.record_event()
            if tensor := buffers.resident(0):
                buffers.download(1, buffers.in_client_layout(tensor.block.address, nbytes, tensor.transposition), part)
            elif part[0]:
                # A later part of a put goes into the tensor that the first part made.
                buffers.upload(0, buffers.input(1, nbytes), part)
            else:
                tensor_id, address = buffers.create(task.spec)
                buffers.upload(0, address, part)
            seconds = device.seconds_between(start, device.record_event()) if buffers.waits else 0.0
        self._metrics.queue.observe(queue_seconds)
        self._metrics.transfer.observe(seconds)
        guard.succeeded()
        return [Result(tensor_id, queue_seconds=queue_seconds, transfer_seconds=seconds)]

    def _run_step(
        self, step: ComputeStep, choice: Choice, buffers: TaskBuffers, context: TaskContext, queue_seconds: float
    ) -> Result:
        device, problem, spec, trial = self._device, step.operation.problem, step.operation.result, choice.trial
        choice.guard.begin(trial.algorithm_id)
        *input_transpositions, result_transposition = transpositions(problem, choice.problem)
        if conversion := step.operation.conversion:
            input_transpositions = [None] * len(step.inputs)
        tensor_id = None
        if step.output is None:
            tensor_id, output = buffers.create(spec, result_transposition)
        elif result_transposition or context.samples:
            output = buffers.scratch(spec.nbytes)
        else:
            output = buffers.output(step.output, spec.nbytes)

        start = device.record_event()
        inputs = [
            buffers.partial_input(index, given.nbytes, _part(context, step, given.nbytes))
            if context.samples and index == step.inputs[0]
            else buffers.input(index, given.nbytes, transposition)
            for index, given, transposition in zip(
                step.inputs, step.operation.inputs, input_transpositions, strict=True
            )
        ]
        try:
            w = buffers.resident(step.inputs[1]) if len(inputs) > 1 else None
            launch = self._bind(choice, conversion, inputs, output, w)
            with device.paused_stream() if context.wants_stats else _NO_PAUSE:
                uploaded = device.record_event()
                buffers.enqueue(launch)
                computed = device.record_event()
        except EngineError as error:
            if not isinstance(error, OutOfMemoryError):
                self._planner.forget(choice)
            raise
        if step.output is not None:
            output = buffers.in_client_layout(output, spec.nbytes, result_transposition)
            buffers.download(step.output, output, _part(context, step, spec.nbytes))

        read = self._timer.read if context.wants_stats else self._timer.read_later
        transfer, compute = read((start, uploaded, computed, device.record_event())) if buffers.waits else (0.0, 0.0)
        seconds = (trial.seconds, queue_seconds, choice.tuning_seconds, transfer, compute)
        return Result(tensor_id, trial.algorithm_id, trial.name, choice.cache_hit, *seconds)

    def _bind(
        self,
        choice: Choice,
        conversion: Conversion | None,
        inputs: Sequence[int],
        output: int,
        w: ResidentTensor | None,
    ) -> Callable[[], None]:
        """Returns a function that enqueues the plan. A resident filter is transformed here, on its first use."""
        plan = self._planner.plan(conversion or choice.problem, choice.trial)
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

    def _zeros(self, step: ComputeStep, buffers: TaskBuffers, queue_seconds: float) -> Result:
        """The result of an empty batch."""
        spec = step.operation.result
        tensor_id, output = buffers.create(spec) if step.output is None else (None, buffers.scratch(spec.nbytes))
        self._device.fill(output, 0, spec.nbytes)
        if step.output is not None:
            buffers.download(step.output, output, (0, spec.nbytes))
        return Result(tensor_id, queue_seconds=queue_seconds)


def _has_resident_data(step: ComputeStep, is_resident: list[bool]) -> bool:
    """Whether the result, or an input other than the filter, is resident, and so can have the algorithm's layout."""
    problem = step.operation.problem
    if not isinstance(problem, Convolution) or step.operation.conversion:
        return False
    data = step.inputs[: 2 if problem.output_role is Role.W else 1]
    return step.output is None or any(is_resident[index] for index in data)


def _part(context: TaskContext, step: ComputeStep, total: int) -> Part:
    """The range that the task's samples take, of a `total` of bytes or operations for the whole batch."""
    if context.samples is None:
        return 0, total
    per_sample = total // cast(Convolution, step.operation.problem).batch
    return context.samples[0] * per_sample, context.samples[1] * per_sample
