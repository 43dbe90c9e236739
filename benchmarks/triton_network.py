"""ResNet-50 in eager PyTorch, as a model of Triton's Python backend. It runs inside Triton, from a copy."""

# ruff: noqa: E402
import json
import os
import sys
from typing import Any

# The backend's interpreter does not see the benchmark's environment.
sys.path[:0] = json.loads(os.environ["BENCHMARK_PACKAGES"])

import torch
import triton_python_backend_utils as backend
from torch.utils import dlpack

from benchmarks.resnet import ResNet


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        torch.backends.cudnn.benchmark = True
        is_last = arguments["model_name"].endswith("channels_last")
        self._layout = torch.channels_last if is_last else torch.contiguous_format
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = ResNet(50).eval()
        self._model.load_state_dict(torch.load(os.environ["BENCHMARK_WEIGHTS"]), assign=True)
        self._model.to(self._device, memory_format=self._layout)  # type: ignore[call-overload]

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            x = dlpack.from_dlpack(backend.get_input_tensor_by_name(request, "x").to_dlpack()).to(self._device)
            with torch.inference_mode():
                y = self._model(x.contiguous(memory_format=self._layout)).cpu()
            capsule = dlpack.to_dlpack(y)  # type: ignore[attr-defined]
            responses.append(backend.InferenceResponse([backend.Tensor.from_dlpack("y", capsule)]))
        return responses
