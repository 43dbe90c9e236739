"""A program at one set of input shapes, ready to run: its plans, and every address that they use."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from convserve.core.dtypes import Array, TensorSpec
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Problem
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.compiler.instructions import Instruction, Lowered
from convserve.server.compiler.memory_plan import plan_memory
from convserve.server.engines.base import EngineError, Note, OutOfMemoryError, Plan, TwoStagePlan
from convserve.server.engines.device import CapturedGraph, Device
from convserve.server.engines.loops.kernel import Kernel, Launcher
from convserve.server.faults.guard import FaultGuard
from convserve.server.memory.pool import MemoryPool
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.tuning.harness import NAN_BYTE

log = logging.getLogger(__name__)


class Executable:
    """Owns its plans and its workspace, since a captured graph holds their kernels and addresses."""

    def __init__(
        self, device: Device, lowered: Lowered, choices: Mapping[Problem, Choice], guard: FaultGuard, size: int
    ) -> None:
        """`size` is its number of samples. A program that does not keep samples apart takes all of a call as one."""
        self._device, self._lowered = device, lowered
        self.choices, self.guard, self.size = choices, guard, size
        # Whether different callers may share a run.
        self.isolates_samples = True
        # What a run takes on the device.
        self.seconds = 0.0
        self.nbytes = self.runs = 0
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.input_sample_bytes = [lowered.sizes[buffer] // size for buffer in lowered.inputs]
        self.output_sample_bytes = [spec.nbytes // size for _, spec in lowered.outputs]
        self._actions: list[Callable[[], None]] = []
        self._graph: CapturedGraph | None = None
        self._cleanup = ExitStack()

    @property
    def description(self) -> str:
        count = len(self._actions)
        steps = "1 step" if count == 1 else f"{count} steps"
        return f"{steps}, as one graph" if self._graph else steps

    @property
    def is_tuned(self) -> bool:
        return all(choice.signature.timed and choice.entry.is_final for choice in self.choices.values())

    def output_specs(self, samples: int) -> list[TensorSpec]:
        specs = [spec for _, spec in self._lowered.outputs]
        if samples == self.size:
            return specs
        return [TensorSpec(spec.dtype, (spec.shape[0] // self.size * samples, *spec.shape[1:])) for spec in specs]

    def build(
        self, memory: MemoryPool, planner: Planner, weights: Sequence[int], inputs: Sequence[TensorSpec]
    ) -> Iterator[None]:
        """Yields between steps, so that requests are served meanwhile. The caller must close it if this fails."""
        plans: dict[Problem, Plan] = {}
        for problem, choice in self.choices.items():
            choice.guard.begin(choice.trial.algorithm_id)
            plans[problem] = planner.build(problem, choice.trial)
            self._cleanup.callback(plans[problem].close)
            yield
        launchers: dict[Kernel, Launcher] = {}
        for kernel in self._lowered.kernels:
            self.guard.begin()
            launchers[kernel] = self._device.launcher(kernel)
            self._cleanup.callback(launchers[kernel].close)
            yield
        self.guard.begin()
        self._bind(memory, weights, plans, launchers)
        yield
        yield from self._try_out(planner, inputs)
        yield from self._capture()

    def run(self, sources: Sequence[int], targets: Sequence[int], first: int, count: int) -> None:
        """Enqueues the work for `count` samples of the tensors at these addresses, which may be its own."""
        device = self._device
        for address, source, step in zip(self.inputs, sources, self.input_sample_bytes, strict=True):
            if source != address:
                device.copy_bytes(address, source + first * step, count * step)
            if count < self.size:
                # The rest holds what earlier calls left there.
                device.fill(address + count * step, 0, (self.size - count) * step)
        self._launch()
        for address, target, step in zip(self.outputs, targets, self.output_sample_bytes, strict=True):
            if target != address:
                device.copy_bytes(target + first * step, address, count * step)

    def close(self) -> None:
        self._device.synchronize()
        self._cleanup.close()

    def _launch(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            for action in self._actions:
                action()

    def _bind(
        self,
        memory: MemoryPool,
        weights: Sequence[int],
        plans: Mapping[Problem, Plan],
        launchers: Mapping[Kernel, Launcher],
    ) -> None:
        """Allocates one block for all buffers, and makes each instruction an action on their addresses."""
        lowered = self._lowered
        offsets, tensor_bytes = plan_memory(lowered)
        workspace_bytes = aligned(max((plan.workspace_bytes for plan in plans.values()), default=0))
        used = [plans[work] for work, _ in lowered.instructions if isinstance(work, Convolution)]
        filter_bytes = sum(plan.filter_bytes for plan in used if isinstance(plan, TwoStagePlan))
        block = memory.allocate(tensor_bytes + workspace_bytes + filter_bytes + ALIGNMENT)
        self._cleanup.callback(memory.free, block)
        self.nbytes, others = block.nbytes, range(lowered.weight_count, len(lowered.sizes))
        addresses = [*weights, *(block.address + offsets.get(buffer, 0) for buffer in others)]
        self.inputs = [addresses[buffer] for buffer in lowered.inputs]
        self.outputs = [addresses[buffer] for buffer, _ in lowered.outputs]
        workspace = block.address + tensor_bytes
        transformed = workspace + workspace_bytes
        for work, buffers in lowered.instructions:
            *inputs, output = (addresses[each] for each in buffers)
            if isinstance(work, Kernel):
                self._actions.append(partial(launchers[work].run, [*inputs, output]))
                continue
            plan = self._device.pooler(work) if isinstance(work, Pooling) else plans[work]
            if isinstance(plan, TwoStagePlan) and plan.filter_bytes:
                plan.transform_filter(inputs[1], transformed, workspace)
                self._actions.append(partial(plan.run_transformed, inputs, output, workspace, transformed))
                transformed += plan.filter_bytes
            else:
                self._actions.append(partial(plan.run, inputs, output, workspace))
        self._device.synchronize()

    def _try_out(self, planner: Planner, inputs: Sequence[TensorSpec]) -> Iterator[None]:
        """Runs it on zeros. With several samples, it then runs with NaNs in all but one, which must stay as it was."""
        for address, spec in zip(self.inputs, inputs, strict=True):
            self._device.fill(address, 0, spec.nbytes)
        self.seconds = yield from self._run_in_steps(planner)
        if self.size == 1:
            return
        sample = self.size // 2
        before = self._finite_outputs(sample)
        for address, spec, step in zip(self.inputs, inputs, self.input_sample_bytes, strict=True):
            self._device.fill(address, NAN_BYTE if spec.dtype.is_real_float else 0, spec.nbytes)
            self._device.fill(address + sample * step, 0, step)
        self.seconds = min(self.seconds, (yield from self._run_in_steps(planner)))
        # An FFT may transform two samples as one, so that the rounding error of a large value reaches both.
        has_fft = any(Note.FFT in choice.trial.notes for choice in self.choices.values())
        self.isolates_samples = not has_fft and all(map(np.array_equal, before, self._finite_outputs(sample)))

    def _run_in_steps(self, planner: Planner) -> Generator[None, None, float]:
        """Waits for each instruction, so that a fault is blamed on the right algorithm. Returns their seconds."""
        seconds = 0.0
        for instruction, action in zip(self._lowered.instructions, self._actions, strict=True):
            started = time.perf_counter()
            self._run_instruction(planner, instruction, action)
            seconds += time.perf_counter() - started
            yield
        return seconds

    def _run_instruction(self, planner: Planner, instruction: Instruction, action: Callable[[], None]) -> None:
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
                planner.forget(choice)
            raise
        if choice:
            choice.guard.succeeded()

    def _finite_outputs(self, sample: int) -> list[Array]:
        masks = []
        for address, spec in zip(self.outputs, self.output_specs(1), strict=True):
            elements = np.empty(spec.size, spec.dtype.numpy)
            self._device.download(elements.ctypes.data, address + sample * spec.nbytes, spec.nbytes)
            self._device.synchronize()
            masks.append(np.isfinite(elements))
        return masks

    def _capture(self) -> Iterator[None]:
        device = self._device
        self.guard.begin()
        try:
            self._graph = device.capture_graph(self._launch) if self._actions else None
        except EngineError as error:
            log.warning("a program runs step by step, since it cannot be recorded: %s", error)
        if self._graph:
            self._cleanup.callback(self._graph.close)
        # The first launch also sends the graph to the device.
        for _ in range(2 if self._graph else 0):
            yield
            self.guard.begin()
            with device.paused_stream():
                start = device.record_event()
                self._launch()
                end = device.record_event()
            self.seconds = device.seconds_between(start, end)
