"""cuFFT as a kernel provider. It wins on large filters with few channels."""

import math
from dataclasses import replace

from convserve.core.problem import Convolution, Problem, Role
from convserve.server.engines.base import Candidate, EngineError, Note, Plan, Recipe
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import Estimator, Method
from convserve.server.engines.cufft import library
from convserve.server.engines.cufft.plans import FftPlan
from convserve.server.engines.fourier import planes, signal_size
from convserve.server.engines.provider import KernelProvider

# An FFT can win only if this many of the filter's taps meet each element of x.
_MIN_TAPS = 32
# Fewer are enough on a layer with so few channels that, by the estimates, cuDNN's kernels are mostly idle.
_MIN_TAPS_IF_THIN = 8
_MAX_POINTS = 2**31 - 1


class CufftProvider(KernelProvider):
    """Lists nothing where cuFFT is not installed."""

    name = "cufft"

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._dll = library.load()
        self.is_installed = self._dll is not None
        self.versions = {"cufft": library.version(self._dll)} if self._dll else {}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        estimator = self._device.estimator
        if not (self._dll and isinstance(problem, Convolution) and _is_applicable(problem, workspace_limit, estimator)):
            return []
        usual = Candidate("cuFFT", {}, frozenset({Note.FFT}), estimate=estimator.fft_seconds(problem))
        if signal_size(problem, tight=True) == signal_size(problem):
            return [usual]
        # Shorter transforms, with more odd factors, are sometimes faster.
        return [usual, replace(usual, name="cuFFT, tight", recipe={"tight": True})]

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if not (self._dll and isinstance(problem, Convolution)):
            raise EngineError(f"cuFFT cannot solve {problem}")
        return FftPlan(self._device, self._dll, problem, recipe.get("tight", False))


def _is_applicable(problem: Convolution, workspace_limit: int, estimator: Estimator) -> bool:
    if problem.rank < 2:
        return False
    points = math.prod(signal_size(problem)) * sum(planes(problem, role) for role in (Role.X, Role.W, Role.Y))
    is_thin = estimator.fft_seconds(problem) < 2 * estimator.kernel_seconds(problem, Method.MATRIX_PRODUCT)
    return (
        not problem.dtype.is_integer
        and problem.out_dtype is problem.dtype
        and not (problem.has_epilogue or problem.flip)
        and all(after >= 0 for _, after in problem.padding)
        and math.prod(problem.w_size) >= (_MIN_TAPS_IF_THIN if is_thin else _MIN_TAPS) * math.prod(problem.stride)
        and points <= min(_MAX_POINTS, workspace_limit // problem.dtype.accumulator.itemsize)
    )
