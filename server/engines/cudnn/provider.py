"""cuDNN's backend graph API as a kernel provider."""

from concurrent.futures import Future
from typing import cast

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import ConvSettings
from convserve.core.problem import Convolution, Direction, Problem, Softmax, StorageOrder
from convserve.server.engines.base import Candidate, EngineError, Plan, Recipe, Traits
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import LAUNCH_SECONDS
from convserve.server.engines.cudnn.compiler import Compiler
from convserve.server.engines.cudnn.configs import list_candidates, list_variations
from convserve.server.engines.cudnn.errata import Platform, banned_engines
from convserve.server.engines.cudnn.graph import is_native, operation_graph
from convserve.server.engines.cudnn.library import Descriptors, Library, cublas_version
from convserve.server.engines.cudnn.plans import ConvolutionPlan, Handle, SoftmaxPlan
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.provider import KernelProvider, build_one

_MIN_TF32_ARCHITECTURE = 80


class CudnnProvider(KernelProvider):
    name = "cudnn"

    def __init__(self, device: CudaDevice, cache: KernelCache) -> None:
        self._device = device
        self._cache = cache
        cublas = cublas_version()
        self._library = Library()
        self.versions = {"cudnn": self._library.version} | ({"cublas": cublas} if cublas else {})
        self._platform = Platform(device.architecture, _numbers(self._library.version), _numbers(cublas))
        self.traits = Traits(
            preferred_storage=StorageOrder.CHANNELS_LAST,
            channel_alignment=16,
            min_rank=2,
            takes_uneven_padding=False,
            # Some of cuDNN's kernels index with 32 bits, or put the batch on a grid axis that ends at 65,535.
            max_elements=2**31 - 1,
            max_batch=2**16 - 1,
            bytes_per_second=device.estimator.bytes_per_second,
            step_seconds=LAUNCH_SECONDS,
            splits_tf32=device.architecture >= _MIN_TF32_ARCHITECTURE,
        )

    def start(self, fingerprint: str) -> None:
        self._compiler = Compiler(self._device, self._library, self._cache, fingerprint)
        try:
            self._handle = Handle(self._library, self._device)
            # cuDNN takes seconds to load, which would otherwise use up the first problem's tuning budget.
            problem = geometry.describe(
                Direction.FORWARD, DType.FLOAT16, (1, 8, 8, 8), (8, 8, 3, 3), ConvSettings(), False
            )
            build_one(self, problem, self.candidates(problem, 0))
        except EngineError as error:
            raise self._device.cannot_start(f"cuDNN {self._library.version}", error) from error

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if any(spec.size > self.traits.max_elements for spec in (*problem.inputs, problem.output)):
            return []
        if isinstance(problem, Softmax):
            return [Candidate("cudnnSoftmaxForward", {})]
        if not is_native(problem):
            return []
        with Descriptors(self._library) as descriptors:
            try:
                graph = operation_graph(descriptors, self._handle.on_stream(), problem)
            except EngineError:
                # cuDNN refuses a graph for which it has no engine. A rewrite may still lead to one.
                return []
            banned = banned_engines(self._platform, problem)
            return list_candidates(descriptors, graph, problem, self._device.estimator, banned)

    def variations(self, problem: Problem, recipe: Recipe) -> list[Candidate]:
        if isinstance(problem, Softmax):
            return []
        with Descriptors(self._library) as descriptors:
            graph = operation_graph(descriptors, self._handle.on_stream(), problem)
            return list_variations(
                descriptors, graph, problem, self._device.estimator, recipe["engine"], recipe["knobs"]
            )

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        return self._compiler.start(cast(Convolution, problem), recipe)

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if isinstance(problem, Softmax):
            return SoftmaxPlan(self._library, self._handle, self._device.kernels, problem)
        return ConvolutionPlan(self._library, self._handle, self._compiler, problem, recipe)

    def close(self) -> None:
        self._compiler.close()
        self._handle.close()


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, version.split("."))) if version else ()
