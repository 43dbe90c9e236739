"""cuDNN's backend graph API as an engine."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import cast

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import Settings
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Direction, Problem, Softmax, Storage
from convserve.server.common.engine_info import Identity
from convserve.server.engines.base import (
    Candidate,
    Copier,
    Copy,
    EngineError,
    EngineUnavailableError,
    Load,
    Note,
    Plan,
    Recipe,
    Traits,
)
from convserve.server.engines.cuda import copies
from convserve.server.engines.cuda.context import CudaDevice
from convserve.server.engines.cuda.estimates import LAUNCH_SECONDS, Estimator
from convserve.server.engines.cuda.graph import CudaGraph
from convserve.server.engines.cuda.kernels import Kernels, nvrtc_version
from convserve.server.engines.cuda.load import Meter
from convserve.server.engines.cuda.pooling import PoolingPlan
from convserve.server.engines.cuda.stream_pause import Gate
from convserve.server.engines.cudnn.compiler import Compiler
from convserve.server.engines.cudnn.configs import list_candidates, list_variations
from convserve.server.engines.cudnn.errata import Platform, banned_engines
from convserve.server.engines.cudnn.graph import is_native, operation_graph
from convserve.server.engines.cudnn.library import Descriptors, Library, cublas_version
from convserve.server.engines.cudnn.plans import ConvolutionPlan, SoftmaxPlan
from convserve.server.engines.cufft import library as cufft
from convserve.server.engines.cufft import plans
from convserve.server.engines.fourier import signal_size
from convserve.server.engines.kernel_cache import KernelStore
from convserve.server.engines.self_check import build_one
from convserve.server.engines.views import View

_FFT_RECIPE: Recipe = {"library": "cufft"}
# Shorter transforms, with more odd factors, are sometimes faster.
_TIGHT_FFT_RECIPE: Recipe = {"library": "cufft", "tight": True}


class CudnnEngine(CudaDevice):
    def __init__(self, ordinal: int, store: KernelStore) -> None:
        super().__init__(ordinal)
        self._estimator = Estimator(self.processors, self.float64_slowdown)
        versions = {"nvrtc": nvrtc_version()}
        if cublas := cublas_version():
            versions["cublas"] = cublas
        self._library = Library()
        versions["cudnn"] = self._library.version
        self._platform = Platform(self.architecture, _numbers(self._library.version), _numbers(cublas))
        self._cufft = cufft.load()
        if self._cufft:
            versions["cufft"] = cufft.version(self._cufft)
        self.identity = Identity("cudnn", self.name, versions, self.processors, self.memory_bytes, self.device_count)
        # Kernels have indexed with 32 bits, and have put the batch on a grid axis that ends at 65,535.
        self.traits = Traits(
            preferred_storage=Storage.CHANNELS_LAST,
            channel_alignment=16,
            min_rank=2,
            takes_uneven_padding=False,
            max_elements=2**31 - 1,
            max_batch=2**16 - 1,
            bytes_per_second=self._estimator.bytes_per_second,
            step_seconds=LAUNCH_SECONDS,
            has_fft_route=self._cufft is not None,
        )
        self._meter = Meter(self.uuid)
        self._kernels = Kernels(self, store)
        self._compiler = Compiler(self, self._library, store, self.identity.fingerprint)
        try:
            self._handle = self._library.create_handle()
            self._library.cudnnSetStream(self._handle, int(self.stream))
            self._gate = Gate(self._kernels)
            self._load_libraries()
        except EngineError as error:
            raise EngineUnavailableError(
                f"cuDNN {self._library.version} cannot start on {self.name} ({error}). "
                "It needs compute capability 7.5 or later, and free GPU memory"
            ) from error

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if any(spec.size > self.traits.max_elements for spec in (*problem.inputs, problem.output)):
            return []
        if isinstance(problem, Softmax):
            return [Candidate("cudnnSoftmaxForward", {})]
        spectral = self._fft_candidates(problem, workspace_limit)
        if not is_native(problem):
            return spectral
        with Descriptors(self._library) as made:
            try:
                graph = operation_graph(made, self._handle, problem)
            except EngineError:
                # cuDNN refuses a graph for which it has no engine, and another route takes over.
                return spectral
            listed = list_candidates(made, graph, problem, self._estimator, banned_engines(self._platform, problem))
        return [*listed[:1], *spectral, *listed[1:]]

    def variations(self, problem: Problem, recipe: Recipe) -> list[Candidate]:
        if isinstance(problem, Softmax) or recipe in (_FFT_RECIPE, _TIGHT_FFT_RECIPE):
            return []
        with Descriptors(self._library) as made:
            graph = operation_graph(made, self._handle, problem)
            return list_variations(made, graph, problem, self._estimator, recipe["engine"], recipe["knobs"])

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        return self._compiler.start(cast(Convolution, problem), recipe)

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if isinstance(problem, Softmax):
            return SoftmaxPlan(self._library, self._handle, self._kernels, problem)
        if self._cufft and recipe in (_FFT_RECIPE, _TIGHT_FFT_RECIPE):
            return plans.FftPlan(self, self._cufft, self._kernels, problem, tight=recipe == _TIGHT_FFT_RECIPE)
        return ConvolutionPlan(self._library, self._handle, self._compiler, problem, recipe)

    def copier(self, copy: Copy) -> Copier:
        return copies.copier(self._kernels, copy)

    def pooler(self, pooling: Pooling) -> Plan:
        return PoolingPlan(self._kernels, pooling)

    def record(self, work: Callable[[], None]) -> CudaGraph:
        return CudaGraph(self.stream, work)

    def held_back(self) -> Gate:
        return self._gate

    def load(self) -> Load:
        return self._meter.read()

    def close(self) -> None:
        self.synchronize()
        self._compiler.close()
        self._gate.close()
        self._kernels.close()
        self._library.cudnnDestroy(self._handle)
        super().close()

    def _fft_candidates(self, problem: Convolution, workspace_limit: int) -> list[Candidate]:
        if not (self._cufft and problem.rank >= 2 and plans.suits(problem, workspace_limit, self._estimator)):
            return []
        usual = Candidate("cuFFT", _FFT_RECIPE, frozenset({Note.FFT}), estimate=self._estimator.fft_seconds(problem))
        if signal_size(problem, tight=True) == signal_size(problem):
            return [usual]
        return [usual, replace(usual, name="cuFFT, tight", recipe=_TIGHT_FFT_RECIPE)]

    def _load_libraries(self) -> None:
        """cuDNN and NVRTC take seconds to load on first use, which would be the first problem's whole tuning budget."""
        problem = geometry.describe(Direction.FORWARD, DType.FLOAT16, (1, 8, 8, 8), (8, 8, 3, 3), Settings(), False)
        build_one(self, problem, self.candidates(problem, 0))
        self.copier(Copy(View.dense(problem.output), View.dense(problem.output)))


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, version.split("."))) if version else ()
