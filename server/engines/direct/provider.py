"""Our own kernels as candidates, for the layers on which a matrix product wastes most of its work.

Each is compiled for one problem, with the whole epilogue, and sums its products in a fixed order.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import cast

from convserve.core.problem import Convolution, Direction, Problem
from convserve.server.engines.base import Candidate, Note, Plan, Recipe
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import Method
from convserve.server.engines.cuda.loop_kernels import CudaLauncher
from convserve.server.engines.direct import dot_products, grouped, tiled, wgrad
from convserve.server.engines.direct.plan import TemplatePlan
from convserve.server.engines.direct.template import Kernel, is_supported
from convserve.server.engines.provider import KernelProvider

TEMPLATES = {"grouped": grouped, "tiled": tiled, "wgrad": wgrad}

# Each costs a compilation. The best of these is within about 3% of the best of all.
_TILINGS_PER_TEMPLATE = 4
_COMPILE_SECONDS = 0.2


class DirectProvider(KernelProvider):
    name = "direct"

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        # A version here would change the keys of stored bars, so these kernels change along with TUNER_VERSION.
        self.versions = {}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if not (isinstance(problem, Convolution) and is_supported(problem)):
            return []
        estimator, processors = self._device.estimator, self._device.processors
        found: list[tuple[float, str, Recipe]] = []
        if dot_products.is_suited(problem):
            found.append((estimator.kernel_seconds(problem, Method.DEPTHWISE), "dot products", {}))
        for name, template in TEMPLATES.items():
            costs = [(work.cost(processors), each) for each, work in template.tilings(problem, processors).items()]
            for cost, tiling in sorted(costs)[:_TILINGS_PER_TEMPLATE]:
                seconds = estimator.counted_seconds(problem, 1 + (problem.direction is Direction.WGRAD), cost)
                found.append((seconds, f"{name} {'x'.join(map(str, tiling))}", {"template": name, "tiling": [*tiling]}))
        notes = {"tiled": frozenset({Note.SEPARABLE})} if tiled.finds_factors(problem) else {}
        return [
            Candidate(
                f"direct {name}",
                recipe,
                notes.get(recipe.get("template", ""), frozenset()),
                True,
                seconds,
                seconds,
                _COMPILE_SECONDS,
            )
            for seconds, name, recipe in sorted(found, key=lambda each: each[0])
        ]

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        problem, compiler = cast(Convolution, problem), self._device.loop_compiler
        if "template" in recipe:
            return compiler.start_source(self._kernel(problem, recipe).source)
        return compiler.start(dot_products.kernel(problem))

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        problem = cast(Convolution, problem)
        if "template" in recipe:
            return TemplatePlan(self._device, problem, self._kernel(problem, recipe))
        return _DotProductsPlan(self._device, problem)

    def _kernel(self, problem: Convolution, recipe: Recipe) -> Kernel:
        tiling = tuple(map(int, recipe["tiling"]))
        return cast(Kernel, TEMPLATES[recipe["template"]].kernel(problem, tiling, self._device.processors))


class _DotProductsPlan:
    workspace_bytes = 0

    def __init__(self, device: CudaDevice, problem: Convolution) -> None:
        self._launcher = CudaLauncher(device, device.kernels, dot_products.kernel(problem))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._launcher.run((*inputs, output))

    def close(self) -> None:
        self._launcher.close()
