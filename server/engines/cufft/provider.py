"""cuFFT as a kernel provider. It wins on large filters with few channels."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from convserve.core.problem import Convolution, Problem, Role
from convserve.server.engines.base import Candidate, EngineError, Note, Plan, Purpose, Recipe
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.estimates import Estimator, Method
from convserve.server.engines.cuda.loop_kernels import CudaLauncher
from convserve.server.engines.cufft import library
from convserve.server.engines.cufft.plans import FftPlan
from convserve.server.engines.cufft.signals import block_signals, block_sizes, in_blocks, whole_signals
from convserve.server.engines.fourier import planes, signal_size
from convserve.server.engines.provider import KernelProvider

# An FFT can win only if this many of the filter's taps meet each element of x.
_MIN_TAPS = 32
# Fewer are enough on a layer with so few channels that, by the estimates, cuDNN's kernels are mostly idle.
_MIN_TAPS_IF_THIN = 8
_MAX_POINTS = 2**31 - 1
# The estimates know nothing of how much quicker short transforms are, so blocks are tried even if they look slower.
_BLOCKS_RATIO, _MIN_POINTS_FOR_BLOCKS = 1.15, 2**19


class CufftProvider(KernelProvider):
    """Lists nothing where cuFFT is not installed."""

    name = "cufft"
    gains_nothing_from = Purpose.EXTRA_CHANNELS | Purpose.MATRIX_SHAPE

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._dll = library.load()
        self.is_installed = self._dll is not None
        self.versions = {"cufft": library.version(self._dll)} if self._dll else {}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        estimator = self._device.estimator
        if not (self._dll and isinstance(problem, Convolution) and _is_applicable(problem, estimator)):
            return []
        whole_seconds = estimator.fft_seconds(problem)
        whole = Candidate("cuFFT", {}, frozenset({Note.FFT}), estimate=whole_seconds, plans_slowly=True)
        is_large = math.prod(signal_size(problem)) >= _MIN_POINTS_FOR_BLOCKS
        listed, fits = [], _fits(problem, workspace_limit)
        for size in block_sizes(problem):
            seconds = estimator.fft_seconds(inner := in_blocks(problem, size))
            if _fits(inner, workspace_limit) and ((is_large and seconds < _BLOCKS_RATIO * whole_seconds) or not fits):
                name = f"cuFFT in blocks of {'x'.join(map(str, size))}"
                listed.append(replace(whole, name=name, recipe={"block": list(size)}, estimate=seconds))
        if fits:
            listed.append(whole)
        if fits and signal_size(problem, tight=True) != signal_size(problem):
            # Shorter transforms, with more odd factors, are sometimes faster.
            listed.append(replace(whole, name="cuFFT, tight", recipe={"tight": True}))
        return listed

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if not (self._dll and isinstance(problem, Convolution)):
            raise EngineError(f"cuFFT cannot solve {problem}")
        device = self._device
        with ExitStack() as cleanup:
            if "block" in recipe:
                launcher = partial(CudaLauncher, device, device.kernels)
                signals = block_signals(device, problem, tuple(map(int, recipe["block"])), launcher, cleanup)
            else:
                signals = whole_signals(device, problem, signal_size(problem, recipe.get("tight", False)))
            return FftPlan(device, self._dll, signals, cleanup)


def _is_applicable(problem: Convolution, estimator: Estimator) -> bool:
    if problem.rank < 2:
        return False
    is_thin = estimator.fft_seconds(problem) < 2 * estimator.kernel_seconds(problem, Method.MATRIX_PRODUCT)
    return (
        not problem.dtype.is_integer
        and problem.out_dtype is problem.dtype
        and not (problem.has_epilogue or problem.flip)
        and all(after >= 0 for _, after in problem.padding)
        and math.prod(problem.w_size) >= (_MIN_TAPS_IF_THIN if is_thin else _MIN_TAPS) * math.prod(problem.stride)
    )


def _fits(problem: Convolution, workspace_limit: int) -> bool:
    points = math.prod(signal_size(problem)) * sum(planes(problem, role) for role in (Role.X, Role.W, Role.Y))
    return points <= min(_MAX_POINTS, workspace_limit // problem.dtype.accumulator.itemsize)
