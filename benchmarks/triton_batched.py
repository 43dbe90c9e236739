"""ResNet-50 behind Triton's dynamic batcher, replayed as CUDA graphs. It runs inside Triton, from a copy."""

# ruff: noqa: E402
import json
import os
import sys
from collections.abc import Callable
from typing import Any

# The backend's interpreter does not see the benchmark's environment.
sys.path[:0] = json.loads(os.environ["BENCHMARK_PACKAGES"])

import torch
import triton_python_backend_utils as backend
from torch.utils import dlpack

from benchmarks.resnet import ResNet

_SIZES = (1, 4, 8, 16, 32)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        self._has_gpu = torch.cuda.is_available()
        self._model = ResNet(50).eval()
        self._model.load_state_dict(torch.load(os.environ["BENCHMARK_WEIGHTS"]), assign=True)
        self._model.to("cuda" if self._has_gpu else "cpu", memory_format=torch.channels_last)  # type: ignore[call-overload]
        weight = self._model.fc.weight
        self._staged = torch.zeros(_SIZES[-1], 3, 224, 224, dtype=weight.dtype, pin_memory=self._has_gpu)
        self._x = torch.zeros_like(self._staged, device=weight.device)
        self._runs = {size: self._prepared(self._x[:size]) for size in _SIZES}

    def execute(self, requests: list[Any]) -> list[Any]:
        images = [dlpack.from_dlpack(backend.get_input_tensor_by_name(each, "x").to_dlpack()) for each in requests]
        count = sum(map(len, images))
        torch.cat(images, out=self._staged[:count])
        self._x[:count].copy_(self._staged[:count], non_blocking=True)
        y = self._runs[next(size for size in _SIZES if size >= count)]()[:count].cpu()
        capsules = map(dlpack.to_dlpack, y.split(list(map(len, images))))  # type: ignore[attr-defined]
        return [backend.InferenceResponse([backend.Tensor.from_dlpack("y", each)]) for each in capsules]

    def _prepared(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            y: torch.Tensor = self._model(x.contiguous(memory_format=torch.channels_last))
            return y

        if not self._has_gpu:
            return run
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return y

        return replay
