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
from convserve.server.engines.base import Engine, EngineError, OutOfMemoryError, TwoStagePlan
from convserve.server.faults.guard import Dossiers, Errand
from convserve.server.memory.pool import DeviceMemory
from convserve.server.memory.resident import Resident, ResidentTensors
from convserve.server.memory.task_buffers import Location, Part, Placement
from convserve.server.memory.transposition import transpositions
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.runtime.program_cache import Shelf
from convserve.server.runtime.program_runner import ProgramRunner
from convserve.server.runtime.timing import Stopwatch
from convserve.server.tasks import Compute, Job, Ranking, Result, Run, Step, Task, Transfer, Tune
from convserve.server.tuning.queue import Search

_NOT_HELD_BACK = nullcontext()


class Runner:
    def __init__(
        self,
        engine: Engine,
        memory: DeviceMemory,
        planner: Planner,
        tensors: ResidentTensors,
        shelf: Shelf,
        dossiers: Dossiers,
        metrics: DeviceMetrics,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._planner = planner
        self._tensors = tensors
        self._dossiers = dossiers
        self._metrics = metrics
        self.stopwatch = Stopwatch(engine, metrics)
        self._programs = ProgramRunner(engine, memory, planner, shelf, dossiers, self.stopwatch, metrics)
        self._transposer = lru_cache(maxsize=1024)(lambda form: engine.copier(form.copy))

    def carry_out(self, task: Task, job: Job, locations: Sequence[Location]) -> Generator[Search, None, Any]:
        """Yields the searches that it waits for, and uses none of the task's buffers meanwhile.

        Short of memory, it releases what is kept for speed and tries again, and then with ever leaner algorithms.
        """
        shortage = ""
        for attempt in itertools.count():
            choices: list[Choice | None] = []
            try:
                return (yield from self._attempt(task, job, locations, choices))
            except (DeviceFullError, OutOfMemoryError) as error:
                shortage = str(error)
            except NoAlgorithmError:
                if attempt < 2:
                    raise
                break
            self._metrics.shortages.add(1)
            self._planner.searches.rewind_unawaited()
            self._tensors.drop_all_transformed()
            self._programs.shelf.drop_all()
            self._memory.release_all()
            if attempt:
                if not (leaner := _with_less_workspace(task, choices)):
                    break
                task = leaner
        raise DeviceFullError(shortage)

    def _attempt(
        self, task: Task, job: Job, locations: Sequence[Location], choices: list[Choice | None]
    ) -> Generator[Search, None, Any]:
        if isinstance(task, Tune):
            return (yield from self._rank(task))
        placement = Placement(self._engine, self._memory, self._tensors, self._transposer, locations, job.owner)
        if isinstance(task, Transfer):
            return self._transfer(task, job, placement)
        if isinstance(task, Run):
            return (yield from self._programs.run(task, job, placement, choices))
        # A missing tensor is refused before any tuning.
        resident = [placement.resident(index) is not None for index in range(len(locations))]
        for step in task.steps:
            problem = step.operation.problem
            if problem.is_empty:
                choices.append(None)
            else:
                choices.append((yield from self._planner.choose(problem, step.policy, _stays_here(step, resident))))
        return self._compute(task, job, placement, choices)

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
        dossier = self._dossiers.of(Errand(f"a transfer of {task.spec.dtype} {task.spec.shape}", 0, nbytes))
        dossier.require_harmless()
        dossier.begin()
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
        self._metrics.queue.observe(queued)
        self._metrics.transfer.observe(seconds)
        dossier.succeeded()
        return [Result(tensor_id, queue_seconds=queued, transfer_seconds=seconds)]

    def _compute(self, task: Compute, job: Job, placement: Placement, choices: list[Choice | None]) -> list[Result]:
        tuned = sum([choice.tuning_seconds for choice in choices if choice])
        queued = max(time.monotonic() - job.submitted - tuned, 0.0)
        results: list[Result] = []
        with placement:
            for step, choice in zip(task.steps, choices, strict=True):
                if results:
                    # A fault must show before the next step takes the blame.
                    self._engine.synchronize()
                results.append(
                    self._run(step, job, placement, choice, queued) if choice else self._zero(step, placement, queued)
                )
        self._metrics.queue.observe(queued)
        for step, choice in zip(task.steps, choices, strict=True):
            if choice:
                start, end = _part(job, step, choice.dossier.operations)
                self._metrics.operations.add(end - start)
                choice.dossier.succeeded()
        return results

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
        choice.dossier.begin(choice.trial.algorithm_id)
        *forms, result_form = transpositions(problem, choice.problem)
        tensor_id, nbytes = None, spec.nbytes
        if step.output is None:
            tensor_id, output = placement.create(spec, result_form)
        else:
            output = placement.scratch(nbytes) if result_form or job.samples else placement.output(step.output, nbytes)

        start = engine.mark()
        inputs = [
            placement.partial_input(index, given.nbytes, _part(job, step, given.nbytes))
            if job.samples and index == step.inputs[0]
            else placement.input(index, given.nbytes, form)
            for index, given, form in zip(step.inputs, problem.inputs, forms, strict=True)
        ]
        try:
            run = self._bind(choice, inputs, output, placement.resident(step.inputs[1]) if len(inputs) > 1 else None)
            with engine.held_back() if job.timed else _NOT_HELD_BACK:
                uploaded = engine.mark()
                run()
                computed = engine.mark()
        except EngineError as error:
            if not isinstance(error, OutOfMemoryError):
                self._planner.forget(choice)
            raise
        if step.output is not None:
            placement.deliver(step.output, placement.as_seen(output, nbytes, result_form), _part(job, step, nbytes))

        marks = (start, uploaded, computed, engine.mark())
        transfer, compute = self.stopwatch.read(marks) if job.timed else self.stopwatch.read_later(marks)
        trial = choice.trial
        named = (tensor_id, trial.algorithm_id, trial.name, choice.cache_hit)
        return Result(*named, trial.seconds, queued, choice.tuning_seconds, transfer, compute)


def _with_less_workspace(task: Task, choices: list[Choice | None]) -> Compute | Run | None:
    """None if no step may take another algorithm, or it was not an algorithm that ran short."""
    most = max((choice.trial.workspace_bytes or 0 for choice in choices if choice), default=0)
    # A power of two, so that the cache gains few signatures.
    limit = 1 << most.bit_length() >> 3
    if isinstance(task, Run) and most and not task.policy.deterministic:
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
