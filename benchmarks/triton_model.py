"""The convolution as a model of Triton's Python backend. It runs inside Triton, from a copy named model.py."""

# ruff: noqa: E402
import json
import os
import sys
from typing import Any

# The backend's interpreter does not see the benchmark's environment.
sys.path[:0] = json.loads(os.environ["BENCHMARK_PACKAGES"])

import numpy as np
import torch
import triton_python_backend_utils as backend
from torch.utils import dlpack


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        torch.backends.cudnn.benchmark = True
        self._stays_on_gpu = arguments["model_instance_kind"] == "GPU"
        weights = torch.from_numpy(np.load(os.environ["BENCHMARK_WEIGHTS"]))
        self._w = weights.to("cuda" if torch.cuda.is_available() else "cpu")
        # So that no batch size is tuned under load.
        for batch in range(1, 1 + json.loads(arguments["model_config"])["max_batch_size"]):
            torch.conv2d(self._w.new_zeros(batch, 64, 56, 56), self._w, padding=1)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [backend.get_input_tensor_by_name(request, "x").to_dlpack() for request in requests]
        xs = [dlpack.from_dlpack(capsule).to(self._w.device) for capsule in inputs]
        y = torch.conv2d(torch.cat(xs) if len(xs) > 1 else xs[0], self._w, padding=1)
        if self._stays_on_gpu:
            torch.cuda.synchronize()
        ys = torch.split(y if self._stays_on_gpu else y.cpu(), [len(x) for x in xs])
        capsules = map(dlpack.to_dlpack, ys)  # type: ignore[attr-defined]
        return [backend.InferenceResponse([backend.Tensor.from_dlpack("y", each)]) for each in capsules]
