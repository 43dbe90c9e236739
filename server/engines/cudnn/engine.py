"""cuDNN's backend graph API as an engine."""

import ctypes

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import Settings
from convserve.core.problem import Direction, Problem, Softmax, Storage
from convserve.server.engines.base import (
    Candidate,
    Copier,
    Copy,
    EngineError,
    EngineUnavailableError,
    Identity,
    Plan,
    Recipe,
    Traits,
)
from convserve.server.engines.cudnn import copies
from convserve.server.engines.cudnn.configs import list_candidates
from convserve.server.engines.cudnn.device import CudaDevice
from convserve.server.engines.cudnn.graph import is_native, operation_graph
from convserve.server.engines.cudnn.kernels import Kernels, nvrtc_version
from convserve.server.engines.cudnn.library import Descriptors, Library
from convserve.server.engines.cudnn.plans import ConvolutionPlan, SoftmaxPlan
from convserve.server.engines.views import View


class CudnnEngine(CudaDevice):
    # Kernels have indexed with 32 bits, and have put the batch on a grid axis that ends at 65,535.
    traits = Traits(
        preferred_storage=Storage.CHANNELS_LAST,
        channel_alignment=16,
        min_rank=2,
        takes_uneven_padding=False,
        max_elements=2**31 - 1,
        max_batch=2**16 - 1,
    )

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        versions = {"nvrtc": nvrtc_version()}
        self._library = Library()
        versions["cudnn"] = self._library.version
        self.identity = Identity("cudnn", self.name, versions, self.processors, self.memory_bytes)
        self._kernels = Kernels(self)
        handle = ctypes.c_void_p()
        try:
            self._library.cudnnCreate(ctypes.byref(handle))
            self._library.cudnnSetStream(handle, int(self.stream))
            self._handle = handle.value or 0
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
        if not is_native(problem):
            return []
        with Descriptors(self._library) as made:
            try:
                graph = operation_graph(made, self._handle, problem)
            except EngineError:
                # cuDNN refuses a graph for which it has no engine, and another route takes over.
                return []
            return list_candidates(made, graph, problem)

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if isinstance(problem, Softmax):
            return SoftmaxPlan(self._library, self._handle, self._kernels, problem)
        return ConvolutionPlan(self._library, self._handle, problem, recipe)

    def copier(self, copy: Copy) -> Copier:
        return copies.copier(self._kernels, copy)

    def close(self) -> None:
        self.synchronize()
        self._kernels.close()
        self._library.cudnnDestroy(self._handle)
        super().close()

    def _load_libraries(self) -> None:
        """cuDNN and NVRTC take seconds to load on first use, which would be the first problem's whole tuning budget."""
        problem = geometry.describe(Direction.FORWARD, DType.FLOAT16, (1, 8, 8, 8), (8, 8, 3, 3), Settings(), False)
        candidates = self.candidates(problem, 0)
        if not candidates:
            raise EngineError("it has no algorithm for a plain convolution")
        self.build(problem, candidates[0].recipe).close()
        self.copier(Copy(View.dense(problem.output), View.dense(problem.output)))
