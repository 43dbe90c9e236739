"""A program at one set of input shapes, ready to run: its plans, and every address that they use."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Problem
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.compiler.instructions import Instruction, Lowered
from convserve.server.compiler.memory_plan import plan_memory
from convserve.server.engines.base import EngineError, OutOfMemoryError, Plan, TwoStagePlan
from convserve.server.engines.device import CapturedGraph, Device
from convserve.server.engines.loops.kernel import Kernel, Launcher
from convserve.server.faults.guard import FaultGuard
from convserve.server.memory.pool import MemoryPool
from convserve.server.runtime.planner import Choice, Planner

log = logging.getLogger(__name__)


class Executable:
    """Owns its plans and its workspace, since a captured graph holds their kernels and addresses."""

    def __init__(
        self,
        device: Device,
        memory: MemoryPool,
        planner: Planner,
        lowered: Lowered,
        choices: Mapping[Problem, Choice],
        weights: Sequence[int],
        guard: FaultGuard,
    ) -> None:
        self._device, self._planner, self._lowered = device, planner, lowered
        self.choices, self.guard = choices, guard
        self.has_run = False
        self._graph: CapturedGraph | None = None
        with ExitStack() as cleanup:
            self._plans: dict[Problem, Plan] = {}
            for problem, choice in choices.items():
                choice.guard.begin(choice.trial.algorithm_id)
                self._plans[problem] = planner.build(problem, choice.trial)
                cleanup.callback(self._plans[problem].close)
            self._launchers: dict[Kernel, Launcher] = {}
            for kernel in lowered.kernels:
                guard.begin()
                self._launchers[kernel] = device.launcher(kernel)
                cleanup.callback(self._launchers[kernel].close)
            guard.begin()
            offsets, tensor_bytes = plan_memory(lowered)
            workspace_bytes = aligned(max((plan.workspace_bytes for plan in self._plans.values()), default=0))
            self.nbytes = (
                tensor_bytes + workspace_bytes + sum(map(self._filter_bytes, lowered.instructions)) + ALIGNMENT
            )
            block = memory.allocate(self.nbytes)
            cleanup.callback(memory.free, block)
            others = range(lowered.weight_count, len(lowered.sizes))
            self._addresses = [*weights, *(block.address + offsets.get(buffer, 0) for buffer in others)]
            self._workspace = block.address + tensor_bytes
            self._unused = self._workspace + workspace_bytes
            self._actions = [self._action(instruction) for instruction in lowered.instructions]
            self._cleanup = cleanup.pop_all()
        self.inputs = [self._addresses[buffer] for buffer in lowered.inputs]
        self.outputs = [(self._addresses[buffer], spec) for buffer, spec in lowered.outputs]

    @property
    def description(self) -> str:
        count = len(self._actions)
        steps = "1 step" if count == 1 else f"{count} steps"
        return f"{steps}, as one graph" if self._graph else steps

    def run(self) -> None:
        if not self.has_run:
            self._first_run()
        elif self._graph:
            self._graph.replay()
        else:
            self._enqueue()

    def close(self) -> None:
        self._device.synchronize()
        if self._graph:
            self._graph.close()
        self._cleanup.close()

    def _first_run(self) -> None:
        """Waits for each instruction, so that a fault is blamed on the right algorithm. Then captures the graph."""
        for instruction, action in zip(self._lowered.instructions, self._actions, strict=True):
            choice = self.choices[instruction.work] if isinstance(instruction.work, Convolution) else None
            if choice:
                choice.guard.begin(choice.trial.algorithm_id)
            else:
                self.guard.begin()
            try:
                action()
                self._device.synchronize()
            except EngineError as error:
                if choice and not isinstance(error, OutOfMemoryError):
                    self._planner.forget(choice)
                raise
            if choice:
                choice.guard.succeeded()
        self.guard.begin()
        try:
            self._graph = self._device.capture_graph(self._enqueue) if self._actions else None
        except EngineError as error:
            log.warning("a program runs step by step, since it cannot be recorded: %s", error)
        self.has_run = True

    def _enqueue(self) -> None:
        for action in self._actions:
            action()

    def _filter_bytes(self, instruction: Instruction) -> int:
        plan = self._plans[instruction.work] if isinstance(instruction.work, Convolution) else None
        return plan.filter_bytes if isinstance(plan, TwoStagePlan) else 0

    def _action(self, instruction: Instruction) -> Callable[[], None]:
        work, addresses = instruction.work, [self._addresses[each] for each in instruction.buffers]
        if isinstance(work, Kernel):
            return partial(self._launchers[work].run, addresses)
        *inputs, output = addresses
        plan = self._device.pooler(work) if isinstance(work, Pooling) else self._plans[work]
        if not (isinstance(plan, TwoStagePlan) and plan.filter_bytes):
            return partial(plan.run, inputs, output, self._workspace)
        transformed, self._unused = self._unused, self._unused + plan.filter_bytes
        plan.transform_filter(inputs[1], transformed, self._workspace)
        return partial(plan.run_transformed, inputs, output, self._workspace, transformed)
