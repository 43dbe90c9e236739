"""Carries out tasks on the device."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

from convserve.core.options import Tuning
from convserve.core.problem import Convolution, Role
from convserve.server.engines.base import Engine, EngineError, TwoStagePlan
from convserve.server.memory import DeviceMemory
from convserve.server.placement import Location, Part, Placement
from convserve.server.planner import Choice, Planner
from convserve.server.searches import Search
from convserve.server.tasks import Compute, Job, Ranking, Result, Step, Task, Transfer, Tune
from convserve.server.tensors import Resident, ResidentTensors
from convserve.server.transposition import transpositions


class Runner:
    def __init__(self, engine: Engine, memory: DeviceMemory, planner: Planner, tensors: ResidentTensors) -> None:
        self._engine = engine
        self._memory = memory
        self._planner = planner
        self._tensors = tensors
        self._transposer = lru_cache(maxsize=1024)(lambda form: engine.copier(form.copy))

    def prepare(
        self, task: Task, job: Job, locations: Sequence[Location]
    ) -> Generator[Search, None, Callable[[], Any]]:
        """Waits for the task's algorithms, and returns the work. Only that touches the task's buffers."""
        if isinstance(task, Tune):
            ranking = yield from self._rank(task)
            return lambda: ranking
        placement = Placement(self._engine, self._memory, self._tensors, self._transposer, locations)
        if isinstance(task, Transfer):
            return partial(self._transfer, task, job, placement)
        # A missing tensor is refused before any tuning.
        resident = [placement.resident(index) is not None for index in range(len(locations))]
        choices: list[Choice | None] = []
        for step in task.steps:
            problem = step.operation.problem
            if problem.is_empty:
                choices.append(None)
            else:
                choices.append((yield from self._planner.choose(problem, step.policy, _stays_here(step, resident))))
        return partial(self._compute, task, job, placement, choices)

    def _bind(self, choice: Choice, inputs: Sequence[int], output: int, w: Resident | None) -> Callable[[], None]:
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

    def _transfer(self, task: Transfer, job: Job, placement: Placement) -> list[Result]:
        engine, nbytes, tensor_id = self._engine, task.spec.nbytes, None
        queued, part = time.monotonic() - job.submitted, job.samples or (0, nbytes)
        with placement:
            start = engine.mark()
            if tensor := placement.resident(0):
                placement.deliver(1, placement.as_seen(tensor.block.address, nbytes, tensor.form), part)
            elif part[0]:
                placement.upload(0, placement.input(1, nbytes), part)
            else:
                tensor_id, address = placement.create(task.spec)
                placement.upload(0, address, part)
            seconds = engine.seconds_between(start, engine.mark())
        return [Result(tensor_id, queue_seconds=queued, transfer_seconds=seconds if job.timed else 0.0)]

    def _compute(self, task: Compute, job: Job, placement: Placement, choices: list[Choice | None]) -> list[Result]:
        tuned = sum([choice.tuning_seconds for choice in choices if choice])
        queued = max(time.monotonic() - job.submitted - tuned, 0.0)
        with placement:
            return [
                self._run(step, job, placement, choice, queued) if choice else self._zero(step, placement, queued)
                for step, choice in zip(task.steps, choices, strict=True)
            ]

    def _zero(self, step: Step, placement: Placement, queued: float) -> Result:
        """The result of an empty batch."""
        spec = step.operation.result
        tensor_id, output = placement.create(spec) if step.output is None else (None, placement.scratch(spec.nbytes))
        self._engine.fill(output, 0, spec.nbytes)
        if step.output is not None:
            placement.deliver(step.output, output, (0, spec.nbytes))
        return Result(tensor_id, queue_seconds=queued)

    def _run(self, step: Step, job: Job, placement: Placement, choice: Choice, queued: float) -> Result:
        engine, problem, spec = self._engine, step.operation.problem, step.operation.result
        *forms, result_form = transpositions(problem, choice.problem)
        tensor_id, nbytes = None, spec.nbytes
        if step.output is None:
            tensor_id, output = placement.create(spec, result_form)
        else:
            output = placement.scratch(nbytes) if result_form or job.samples else placement.output(step.output, nbytes)

        start = engine.mark() if job.timed else None
        inputs = [
            placement.partial_input(index, given.nbytes, _part(job, step, given.nbytes))
            if job.samples and index == step.inputs[0]
            else placement.input(index, given.nbytes, form)
            for index, given, form in zip(step.inputs, problem.inputs, forms, strict=True)
        ]
        try:
            run = self._bind(choice, inputs, output, placement.resident(step.inputs[1]) if len(inputs) > 1 else None)
            if job.timed:
                with engine.held_back():
                    uploaded = engine.mark()
                    run()
                    computed = engine.mark()
            else:
                run()
        except EngineError:
            self._planner.forget(choice)
            raise
        if step.output is not None:
            placement.deliver(step.output, placement.as_seen(output, nbytes, result_form), _part(job, step, nbytes))

        transfer = compute = 0.0
        if job.timed:
            transfer = engine.seconds_between(computed, engine.mark()) + engine.seconds_between(start, uploaded)
            compute = engine.seconds_between(uploaded, computed)
        trial = choice.trial
        named = (tensor_id, trial.algorithm_id, trial.name, choice.cache_hit)
        return Result(*named, trial.seconds, queued, choice.tuning_seconds, transfer, compute)


def _stays_here(step: Step, resident: list[bool]) -> bool:
    """Whether any of its data is resident, and so can be laid out to suit the algorithm."""
    problem = step.operation.problem
    if not isinstance(problem, Convolution):
        return False
    data = step.inputs[: 2 if problem.output_role is Role.W else 1]
    return step.output is None or any(resident[index] for index in data)


def _part(job: Job, step: Step, nbytes: int) -> Part:
    if job.samples is None:
        return 0, nbytes
    per_sample = nbytes // cast(Convolution, step.operation.problem).batch
    return job.samples[0] * per_sample, job.samples[1] * per_sample
