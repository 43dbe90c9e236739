"""Our own kernels as candidates, for the layers on which a matrix product wastes most of its work.

Each is compiled for one problem, with the whole epilogue, and sums its products in a fixed order.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import cast

from convserve.core.problem import Convolution, Problem
from convserve.server.engines.base import Candidate, Note, Plan, Purpose, Recipe
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import Method
from convserve.server.engines.cuda.loop_kernels import CudaLauncher
from convserve.server.engines.direct import dot_products, grouped, mma, mma_wgrad, tiled, wgrad
from convserve.server.engines.direct.plan import TemplatePlan
from convserve.server.engines.direct.template import Gpu, Instance, Template, is_supported
from convserve.server.engines.provider import KernelProvider

TEMPLATES: dict[str, Template] = {
    "grouped": grouped,
    "tiled": tiled,
    "wgrad": wgrad,
    "mma": mma,
    "mma_wgrad": mma_wgrad,
}

# Each costs a compilation. The best of these is within about 3% of the best of all.
_TILINGS_PER_TEMPLATE = 4
_COMPILE_SECONDS = 0.2


class DirectProvider(KernelProvider):
    name = "direct"
    gains_nothing_from = Purpose.SEPARATE_EPILOGUE | Purpose.MATRIX_SHAPE

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._gpu = Gpu(device.processors, device.architecture, device.shared_bytes)
        # A version here would change the keys of stored bars, so these kernels change along with TUNER_VERSION.
        self.versions = {}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if not (isinstance(problem, Convolution) and is_supported(problem)):
            return []
        estimator, found = self._device.estimator, []
        if dot_products.is_suited(problem):
            found.append(
                _candidate("dot products", {}, frozenset(), estimator.kernel_seconds(problem, Method.DEPTHWISE))
            )
        for name, template in TEMPLATES.items():
            costs = sorted((cost, tiling) for tiling, cost in template.tilings(problem, self._gpu).items())
            for cost, tiling in costs[:_TILINGS_PER_TEMPLATE]:
                seconds = estimator.counted_seconds(problem, cost)
                recipe, notes = {"template": name, "tiling": [*tiling]}, template.notes(problem, tiling)
                found.append(_candidate(f"{name} {'x'.join(map(str, tiling))}", recipe, notes, seconds))
        return sorted(found, key=lambda each: each.worst_case)

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        problem, compiler = cast(Convolution, problem), self._device.loop_compiler
        if "template" in recipe:
            return compiler.start_source(self._instance(problem, recipe).source)
        return compiler.start(dot_products.kernel(problem))

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        problem = cast(Convolution, problem)
        if "template" in recipe:
            return TemplatePlan(self._device, problem, self._instance(problem, recipe))
        return _DotProductsPlan(self._device, problem)

    def _instance(self, problem: Convolution, recipe: Recipe) -> Instance:
        return TEMPLATES[recipe["template"]].instance(problem, tuple(map(int, recipe["tiling"])), self._gpu)


def _candidate(name: str, recipe: Recipe, notes: frozenset[Note], seconds: float) -> Candidate:
    return Candidate(f"direct {name}", recipe, notes, True, seconds, seconds, _COMPILE_SECONDS)


class _DotProductsPlan:
    workspace_bytes = 0

    def __init__(self, device: CudaDevice, problem: Convolution) -> None:
        self._launcher = CudaLauncher(device, device.kernels, dot_products.kernel(problem))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._launcher.run((*inputs, output))

    def close(self) -> None:
        self._launcher.close()
