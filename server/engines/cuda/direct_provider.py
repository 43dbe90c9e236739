"""Generated kernels as candidates, for layers with so little arithmetic that memory and launches set their time.

The whole epilogue is part of the kernel, whatever the activation.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import cast

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Convolution, Problem
from convserve.server.common.alignment import aligned
from convserve.server.engines.base import Candidate, Plan, Recipe, TwoStagePlan
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import Method
from convserve.server.engines.cuda.loop_kernels import CudaLauncher
from convserve.server.engines.loops import convolutions
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.provider import KernelProvider
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View

# The rows, columns and channels of results that one thread computes.
_TILES = ((1, 4, 8), (1, 2, 8), (1, 1, 8), (1, 7, 4), (2, 4, 4), (1, 2, 2), (1, 4, 4), (2, 7, 2), (1, 1, 2))
# A tile that leaves fewer threads than this cannot win, and one that makes more than this shares too few loads.
_MIN_THREADS, _MAX_THREADS = 2**12, 2**19
_ALWAYS_SHARING_RESULTS = 28
_COMPILE_SECONDS = 0.2


class DirectProvider(KernelProvider):
    name = "direct"

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        # A version here would change the keys of stored bars, so these kernels change along with TUNER_VERSION.
        self.versions = {}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if not isinstance(problem, Convolution):
            return []
        recipes: dict[str, Recipe] = {"direct dot products": {}} if convolutions.can_dot(problem) else {}
        for rows, columns, lanes in _TILES if convolutions.can_unroll(problem) else ():
            results = rows * columns * lanes
            threads = problem.output.size // results
            is_enough = threads >= _MIN_THREADS or rows * columns == 1
            is_sharing = threads <= _MAX_THREADS or results >= _ALWAYS_SHARING_RESULTS
            if is_enough and is_sharing and rows <= problem.y_size[-2:][0] and columns <= problem.y_size[-1]:
                recipes[f"direct {rows}x{columns}x{lanes}"] = {"tile": [rows, columns], "lanes": lanes}
        seconds = self._device.estimator.kernel_seconds(problem, Method.DEPTHWISE)
        return [
            Candidate(name, each, frozenset(), True, seconds, seconds, _COMPILE_SECONDS)
            for name, each in recipes.items()
        ]

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        return self._device.loop_compiler.start(_kernel(cast(Convolution, problem), recipe))

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        return _DirectPlan(self._device, cast(Convolution, problem), recipe)


def _kernel(problem: Convolution, recipe: Recipe) -> Kernel:
    if "tile" in recipe:
        return convolutions.unrolled(problem, tuple(recipe["tile"]), recipe["lanes"])
    return convolutions.dot_products(problem)


class _DirectPlan(TwoStagePlan):
    def __init__(self, device: CudaDevice, problem: Convolution, recipe: Recipe) -> None:
        if "tile" in recipe:
            w = View.dense(TensorSpec(problem.dtype, (problem.filters, problem.reduction_length))).move(0, 1)
            self._transpose = device.copier(Copy(View.dense(TensorSpec(problem.dtype, w.shape)), w))
            self.filter_bytes = aligned(problem.inputs[1].nbytes)
        self._launcher = CudaLauncher(device, device.kernels, _kernel(problem, recipe))

    def transform_filter(self, w: int, transformed: int, scratch: int) -> None:
        self._transpose(transformed, w, transformed)

    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None:
        x, w, *others = inputs
        self._launcher.run((x, transformed if self.filter_bytes else w, *others, output))

    def close(self) -> None:
        self._launcher.close()
