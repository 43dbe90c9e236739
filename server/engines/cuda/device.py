"""An NVIDIA GPU as a `Device`: its context, and the kernels of our own for copies, pooling, loops and timing."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.pooling import Pooling
from convserve.server.engines.base import EngineError, EngineUnavailableError, Plan
from convserve.server.engines.cuda import copies
from convserve.server.engines.cuda.context import CudaContext
from convserve.server.engines.cuda.estimates import Estimator
from convserve.server.engines.cuda.exported import allocate_exported
from convserve.server.engines.cuda.graph import CudaGraph
from convserve.server.engines.cuda.kernels import Kernels, nvrtc_version
from convserve.server.engines.cuda.load import LoadReader
from convserve.server.engines.cuda.loop_kernels import CudaLauncher, LoopCompiler, Module
from convserve.server.engines.cuda.pooling import PoolingPlan
from convserve.server.engines.cuda.stream_pause import StreamPause
from convserve.server.engines.device import Load
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.loops.kernel import CopyLauncher, Kernel, Launcher
from convserve.server.engines.strided_copy import Copier, Copy
from convserve.server.engines.views import View


class CudaDevice(CudaContext):
    shares_host_memory = False

    def __init__(self, ordinal: int, cache: KernelCache) -> None:
        super().__init__(ordinal)
        self.versions: Mapping[str, str] = {"nvrtc": nvrtc_version()}
        self.estimator = Estimator(self.processors, self.float64_slowdown)
        self.kernels = Kernels(self, cache)
        self.loop_compiler = LoopCompiler(self.kernels)
        self._cache = cache
        self._load_reader = LoadReader(self.uuid)
        try:
            self._pause = StreamPause(self.kernels)
            # NVRTC takes seconds to load, which would otherwise use up the first problem's tuning budget.
            view = View.dense(TensorSpec(DType.FLOAT16, (8,)))
            self.copier(Copy(view, view))
        except EngineError as error:
            raise self.cannot_start("convserve's own CUDA code", error) from error

    def cannot_start(self, library: str, error: EngineError) -> EngineUnavailableError:
        return EngineUnavailableError(
            f"{library} cannot start on {self.name} ({error}). "
            "It needs compute capability 7.5 or later, and free GPU memory"
        )

    def allocate_exported(self, nbytes: int, cleanup: ExitStack) -> tuple[int, int]:
        return allocate_exported(self.ordinal, nbytes, cleanup)

    def copier(self, copy: Copy) -> Copier:
        return copies.copier(self.kernels, copy)

    def pooler(self, pooling: Pooling) -> Plan:
        return PoolingPlan(self.kernels, pooling)

    def precompile(self, kernel: Kernel) -> Future[None] | None:
        return None if _transposing_copy(kernel) else self.loop_compiler.start(kernel)

    def launcher(self, kernel: Kernel) -> Launcher:
        if copy := _transposing_copy(kernel):
            return CopyLauncher(copy, self.copier(copy))
        with self._cache.persisting():
            return CudaLauncher(self, self.kernels, kernel)

    def load_module(self, source: str) -> Module:
        return Module(self, self.kernels, source)

    def capture_graph(self, work: Callable[[], None]) -> CudaGraph:
        return CudaGraph(self, work)

    def paused_stream(self) -> StreamPause:
        return self._pause

    def load(self) -> Load:
        return self._load_reader.read()

    def close(self) -> None:
        self.loop_compiler.close()
        self._pause.close()
        self.kernels.close()
        super().close()


def _transposing_copy(kernel: Kernel) -> Copy | None:
    copy = kernel.as_copy()
    return copy if copy and copies.is_transposing(copy) else None
