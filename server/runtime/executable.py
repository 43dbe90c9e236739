"""A program at one set of input shapes, ready to run: its plans, and every address that they use."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Problem, Softmax
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.compiler.lowering import Lowered, Step
from convserve.server.compiler.memory_plan import arrange
from convserve.server.engines.base import Copy, Engine, EngineError, OutOfMemoryError, Plan, Recording, TwoStagePlan
from convserve.server.faults.guard import Dossier
from convserve.server.memory.pool import DeviceMemory
from convserve.server.runtime.planner import Choice, Planner

log = logging.getLogger(__name__)


class Executable:
    """It owns its plans and its workspace, since a recording holds their kernels and addresses."""

    def __init__(
        self,
        engine: Engine,
        memory: DeviceMemory,
        planner: Planner,
        lowered: Lowered,
        choices: Mapping[Problem, Choice],
        weights: Sequence[int],
        dossier: Dossier,
    ) -> None:
        self._engine, self._planner, self._lowered = engine, planner, lowered
        self.choices, self.dossier = choices, dossier
        self.is_proven = False
        self._recording: Recording | None = None
        with ExitStack() as cleanup:
            self._plans: dict[Problem, Plan] = {}
            for problem, choice in choices.items():
                choice.dossier.begin(choice.trial.algorithm_id)
                self._plans[problem] = planner.build(problem, choice.trial)
                cleanup.callback(self._plans[problem].close)
            dossier.begin()
            offsets, tensor_bytes = arrange(lowered)
            workspace_bytes = aligned(max((plan.workspace_bytes for plan in self._plans.values()), default=0))
            self.nbytes = tensor_bytes + workspace_bytes + sum(map(self._filter_bytes, lowered.steps)) + ALIGNMENT
            block = memory.allocate(self.nbytes)
            cleanup.callback(memory.free, block)
            others = range(lowered.weight_count, len(lowered.sizes))
            self._addresses = [*weights, *(block.address + offsets.get(buffer, 0) for buffer in others)]
            self._workspace = block.address + tensor_bytes
            self._unused = self._workspace + workspace_bytes
            self._actions = [self._action(step) for step in lowered.steps]
            self._cleanup = cleanup.pop_all()
        self.inputs = [self._addresses[buffer] for buffer in lowered.inputs]
        self.outputs = [(self._addresses[buffer], spec) for buffer, spec in lowered.outputs]

    @property
    def description(self) -> str:
        count = len(self._actions)
        return f"{count} step{'s' * (count != 1)}" + ", as one graph" * bool(self._recording)

    def prove(self) -> None:
        """The first run. It waits for each step, so that a fault is put down to the right algorithm."""
        for step, action in zip(self._lowered.steps, self._actions, strict=True):
            choice = self.choices[step.work] if isinstance(step.work, Convolution | Softmax) else None
            choice.dossier.begin(choice.trial.algorithm_id) if choice else self.dossier.begin()
            try:
                action()
                self._engine.synchronize()
            except EngineError as error:
                if choice and not isinstance(error, OutOfMemoryError):
                    self._planner.forget(choice)
                raise
            if choice:
                choice.dossier.succeeded()
        self.dossier.begin()
        try:
            self._recording = self._engine.record(self._enqueue) if self._actions else None
        except EngineError as error:
            log.warning("a program runs step by step, since it cannot be recorded: %s", error)
        self.is_proven = True

    def run(self) -> None:
        self._recording.replay() if self._recording else self._enqueue()

    def close(self) -> None:
        self._engine.synchronize()
        if self._recording:
            self._recording.close()
        self._cleanup.close()

    def _enqueue(self) -> None:
        for action in self._actions:
            action()

    def _filter_bytes(self, step: Step) -> int:
        plan = self._plans[step.work] if isinstance(step.work, Convolution) else None
        return plan.filter_bytes if isinstance(plan, TwoStagePlan) else 0

    def _action(self, step: Step) -> Callable[[], None]:
        work, inputs, output = step.work, [self._addresses[each] for each in step.inputs], self._addresses[step.output]
        if isinstance(work, Copy):
            return partial(self._engine.copier(work), output + work.target.offset, inputs[0], inputs[-1])
        plan = self._engine.pooler(work) if isinstance(work, Pooling) else self._plans[work]
        if not (isinstance(plan, TwoStagePlan) and plan.filter_bytes):
            return partial(plan.run, inputs, output, self._workspace)
        transformed, self._unused = self._unused, self._unused + plan.filter_bytes
        plan.transform_filter(inputs[1], transformed, self._workspace)
        return partial(plan.run_transformed, inputs, output, self._workspace, transformed)
