"""Carries out tasks on the device."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from convserve.core.dtypes import TensorSpec
from convserve.core.options import Tuning
from convserve.server.engines.base import Engine, EngineError
from convserve.server.memory import DeviceMemory
from convserve.server.planner import Choice, Planner
from convserve.server.searches import Search
from convserve.server.staging import HostBuffer
from convserve.server.tasks import Compute, Place, Ranking, Result, Step, Task, Transfer, Tune
from convserve.server.tensors import ResidentTensors


class Runner:
    """Device thread only."""

    def __init__(self, engine: Engine, memory: DeviceMemory, planner: Planner, tensors: ResidentTensors) -> None:
        self._engine = engine
        self._memory = memory
        self._planner = planner
        self._tensors = tensors

    def prepare(self, task: Task, submitted: float) -> Generator[Search, None, Callable[[], Any]]:
        """Waits for the task's algorithms, and returns the work. Only that touches the task's buffers."""
        if isinstance(task, Transfer):
            return lambda: [self._transfer(task, time.perf_counter() - submitted)]
        if isinstance(task, Tune):
            ranking = yield from self._rank(task)
            return lambda: ranking
        choices = []
        for step in task.steps:
            problem = step.operation.problem
            choices.append(None if problem.is_empty else (yield from self._planner.choose(problem, step.policy)))
        return lambda: self._compute(task, choices, time.perf_counter() - submitted)

    def _rank(self, task: Tune) -> Generator[Search, None, Ranking]:
        if task.problem.is_empty:
            return Ranking((), "", cache_hit=False)
        if not task.chosen_only:
            return (yield from self._planner.rank(task.problem, task.policy))
        choice = yield from self._planner.choose(task.problem, replace(task.policy, tuning=Tuning.WAIT))
        return Ranking((choice.entry.chosen,), choice.entry.chosen.algorithm_id, choice.cache_hit)

    def _transfer(self, task: Transfer, waited: float) -> Result:
        engine = self._engine
        with self._placement() as placement:
            start, tensor_id = engine.mark(), None
            if isinstance(task.source, HostBuffer):
                tensor_id, address = placement.resident(task.spec)
                engine.upload(address, task.source.address, task.spec.nbytes)
            elif task.output is not None:
                engine.download(task.output.address, placement.input(task.source), task.spec.nbytes)
            seconds = engine.seconds_between(start, engine.mark())
        return Result(tensor_id, queue_seconds=waited, transfer_seconds=seconds)

    def _compute(self, task: Compute, choices: list[Choice | None], waited: float) -> list[Result]:
        queued = max(waited - sum(choice.tuning_seconds for choice in choices if choice), 0.0)
        with self._placement() as placement:
            return [
                self._run(step, choice, placement, queued) for step, choice in zip(task.steps, choices, strict=True)
            ]

    def _run(self, step: Step, choice: Choice | None, placement: "_Placement", queued: float) -> Result:
        engine, spec = self._engine, step.operation.result
        tensor_id, output = placement.resident(spec) if step.output is None else (None, placement.output(step.output))
        if choice is None:
            engine.fill(output, 0, spec.nbytes)
            placement.deliver(step.output, output)
            return Result(tensor_id, queue_seconds=queued)

        trial = choice.entry.chosen
        plan = self._planner.plan(step.operation.problem, trial)
        workspace = self._memory.workspace(plan.workspace_bytes)
        start = engine.mark()
        inputs = [placement.input(place) for place in step.inputs]
        uploaded = engine.mark()
        try:
            plan.run(inputs, output, workspace)
        except EngineError:
            self._planner.forget(choice)
            raise
        computed = engine.mark()
        placement.deliver(step.output, output)
        download_seconds = engine.seconds_between(computed, engine.mark())
        return Result(
            tensor_id,
            trial.algorithm_id,
            trial.name,
            choice.cache_hit,
            queue_seconds=queued,
            tuning_seconds=choice.tuning_seconds,
            transfer_seconds=engine.seconds_between(start, uploaded) + download_seconds,
            compute_seconds=engine.seconds_between(uploaded, computed),
        )

    @contextmanager
    def _placement(self) -> Iterator["_Placement"]:
        with ExitStack() as on_failure:
            with ExitStack() as always:
                try:
                    yield _Placement(self._engine, self._memory, self._tensors, always, on_failure)
                finally:
                    # No buffer may be handed on while the device still uses it.
                    self._engine.synchronize()
            on_failure.pop_all()


class _Placement:
    """Where one task's tensors are on the device."""

    def __init__(
        self,
        engine: Engine,
        memory: DeviceMemory,
        tensors: ResidentTensors,
        always: ExitStack,
        on_failure: ExitStack,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._tensors = tensors
        self._always = always
        self._on_failure = on_failure
        self._uploaded: dict[HostBuffer, int] = {}

    def input(self, place: Place) -> int:
        if isinstance(place, str):
            return self._tensors.use(place).block.address
        if place not in self._uploaded:
            address = self._uploaded[place] = self.output(place)
            if address != place.address:
                self._engine.upload(address, place.address, place.nbytes)
        return self._uploaded[place]

    def output(self, buffer: HostBuffer) -> int:
        if self._engine.traits.shares_host_memory:
            return buffer.address
        block = self._memory.borrow(buffer.nbytes)
        self._always.callback(self._memory.give_back, block)
        return block.address

    def resident(self, spec: TensorSpec) -> tuple[str, int]:
        tensor_id, address = self._tensors.create(spec)
        self._on_failure.callback(self._tensors.free, tensor_id)
        return tensor_id, address

    def deliver(self, buffer: HostBuffer | None, address: int) -> None:
        if buffer is not None and address != buffer.address:
            self._engine.download(buffer.address, address, buffer.nbytes)
