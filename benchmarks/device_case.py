"""One case of the device benchmark: the server's own runtime and PyTorch, in this process.

Each side's warm call is captured whole as a CUDA graph, so that neither pays for Python.
"""

import atexit
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from benchmarks.turns import Turns, TurnTakingDevice
from benchmarks.workloads import Workload, channels_last, check
from convserve.core import geometry
from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.core.options import Policy, Precision, parse_settings
from convserve.core.problem import Direction
from convserve.server.common.config import Config
from convserve.server.engines.device import Device
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.memory.task_buffers import HostOperand, ResidentOperand
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import Compute, ComputeStep, Result, TaskContext, Transfer, Tune

_ROUNDS = 9
_NAN_BYTE = 0xFF
_GRAPH_SECONDS, _MAX_RUNS_PER_GRAPH = 400e-6, 20


@dataclass(frozen=True)
class Case:
    workload: Workload
    op: str
    dtype: str
    precision: str
    # With a bias and a ReLU.
    fused: bool = False

    @property
    def tolerance(self) -> float:
        return 1e-4 if (self.dtype, self.precision) == ("float32", "full") else 2e-3


class Rig:
    def __init__(self, state_dir: Path, lock_file: Path) -> None:
        self._turns, kernels = Turns(lock_file), KernelCache(state_dir / "kernels")
        engine, config = open_engine("cudnn", 0, kernels)[0], Config(state_dir=state_dir)
        self._device = TurnTakingDevice(engine.device, self._turns)
        engine.device = cast(Device, self._device)
        self._scheduler = Scheduler(Runtime(engine, kernels, config, DeviceMetrics(), clock=self._turns.clock))
        # An unfinished search needs the lock file to end, which the interpreter's exit may close first.
        atexit.register(self._scheduler.runtime.planner.close)
        self._stream = torch.cuda.ExternalStream(int(self._device.stream))
        self.info = engine.info
        torch.backends.cudnn.benchmark = True

    def measure(self, case: Case) -> dict[str, Any]:
        """Times are in microseconds."""
        layer, policy = case.workload, Policy(Precision(case.precision))
        settings = parse_settings({**layer.keywords, "activation": "relu" if case.fused else None})
        problem = geometry.describe(Direction(case.op), DType(case.dtype), layer.x, layer.w, settings, case.fused)
        started = self._turns.clock()
        self.tune(Tune(problem, policy, chosen_only=True))
        figures: dict[str, Any] = {"tuning_seconds": round(self._turns.clock() - started, 2)}
        step = partial(
            ComputeStep, geometry.Operation(problem, problem.output), policy, tuple(range(len(problem.inputs)))
        )

        torch.backends.cudnn.allow_tf32 = case.precision == "fast"
        with self._turns.kept(), torch.cuda.stream(self._stream):
            x, w, dy = operands = layer.operands(getattr(torch, case.dtype), "cuda")
            bias = [torch.randn(layer.w[0], dtype=x.dtype, device="cuda")] if case.fused else []
            expected = layer.expected(case.op, *operands, *bias)
            inputs = {"forward": [x, w, *bias], "dgrad": [dy, w], "wgrad": [dy, x]}[case.op]
            resident = [self._put(tensor, spec) for tensor, spec in zip(inputs, problem.inputs, strict=True)]
            result = np.empty(problem.output.shape, case.dtype)

            arrays = [tensor.cpu().numpy() for tensor in inputs]
            on_host = [HostOperand(array.ctypes.data) for array in (*arrays, result)]
            on_arrays = partial(self._scheduler.complete, Compute((step(len(inputs)),)), on_host)
            kept = partial(self._scheduler.complete, Compute((step(None),)), list(map(ResidentOperand, resident)))

            def on_resident() -> None:
                self._scheduler.runtime.tensors.free(kept()[0].tensor_id)

            self._replay_on_arrays(on_arrays)
            check(f"{case} on arrays", result, expected, case.tolerance)
            on_resident()
            figures["algorithm"] = self._replay_on_resident(kept, problem.output, result)
            figures["error"] = float(f"{check(str(case), result, expected, case.tolerance):.1e}")

            peers = {
                "pytorch_nchw": partial(layer.in_pytorch, case.op, *operands, *bias),
                "pytorch_nhwc": partial(layer.in_pytorch, case.op, *map(channels_last, operands), *bias),
            }
            for name, run in peers.items():
                # PyTorch does not check its algorithms' accuracy; this is only to catch a wrong call.
                check(f"{name} on {case}", run(), expected, 5e-2)
            del expected
            figures |= self._time({**peers, "resident": on_resident, "nchw": on_arrays})
            for tensor_id in resident:
                self._scheduler.runtime.tensors.free(tensor_id)
            torch.cuda.synchronize()
        return figures

    def tune(self, task: Tune) -> None:
        """Other processes get the GPU between its trials."""
        outcomes: list[object] = []
        self._scheduler.submit(task, (), TaskContext(), outcomes.append)
        while not outcomes:
            self._scheduler.run_next()
            if self._turns.is_mine:
                self._device.synchronize()
                self._turns.give()
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]

    def _put(self, tensor: torch.Tensor, spec: TensorSpec) -> str:
        tensor_id, address = self._scheduler.runtime.tensors.create(spec)
        self._device.copy_bytes(address, tensor.data_ptr(), spec.nbytes)
        return tensor_id

    def _replay_on_arrays(self, call: Callable[[], object]) -> None:
        """A graph like the timed one overwrites a poisoned result, which shows that it holds all the work."""
        call()
        graph = self._capture(call, 1)
        host, address, nbytes = self._device.skipped_download
        self._device.fill(address, _NAN_BYTE, nbytes)
        graph.replay()
        self._device.download(host, address, nbytes)
        self._device.synchronize()

    def _replay_on_resident(self, call: Callable[[], Any], spec: TensorSpec, result: Array) -> str:
        """The same for a kept result. Returns its algorithm."""
        outcomes: list[Result] = []
        graph = self._capture(lambda: outcomes.extend(call()), 1)
        tensors, tensor_id = self._scheduler.runtime.tensors, outcomes[0].tensor_id or ""
        self._device.fill(tensors.use(tensor_id).block.address, _NAN_BYTE, spec.nbytes)
        graph.replay()
        self._scheduler.complete(Transfer(spec), (ResidentOperand(tensor_id), HostOperand(result.ctypes.data)))
        tensors.free(tensor_id)
        return outcomes[0].algorithm

    def _time(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        graphs = {}
        for name, call in calls.items():
            call()
            runs = min(int(_GRAPH_SECONDS / _replay_seconds(self._capture(call, 1))) + 1, _MAX_RUNS_PER_GRAPH)
            graphs[name] = self._capture(call, runs), runs
        rounds = [
            {name: _replay_seconds(graph) / runs for name, (graph, runs) in graphs.items()} for _ in range(_ROUNDS)
        ]
        return {name: round(1e6 * statistics.median(each[name] for each in rounds), 2) for name in calls}

    def _capture(self, call: Callable[[], object], runs: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._device.capturing = True
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for _ in range(runs):
                call()
        finally:
            self._device.capturing = False
            graph.capture_end()
        return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first replay keeps the GPU busy while the second is launched.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
