"""Rough times of cuDNN's kernels and of the FFT route, from the problem's shape and the GPU's size.

They need only be right within a small factor, and must not vary between runs, since they order the candidates of a
deterministic choice. The rates are those of an H100.
"""

import math
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.fourier import planes, signal_size

LAUNCH_SECONDS = 3e-6

# For each multiprocessor, in a second.
_BYTES, _FLOAT32_OPERATIONS = 2e10, 2.5e11
_TENSOR_CORE_GAINS = {DType.FLOAT16: 12, DType.BFLOAT16: 12, DType.FLOAT32: 6, DType.INT8: 20}
# A kernel works on tiles of this many result channels, and idles through those that a layer lacks.
_TILE_CHANNELS, _TENSOR_CORE_TILE_CHANNELS = 32, 64
_TENSOR_CORE_DEPTH_BYTES = 16
# Kernels made for depthwise layers reach this share of the peak, on filters up to this size.
_DEPTHWISE_SHARE, _DEPTHWISE_TAPS = 0.25, 7
# How often the FFT route reads or writes each point of a signal, and how many kernels it launches.
_FFT_PASSES, _FFT_LAUNCHES = 10, 20
# The poorest kernels compute this much slower than the peak, or give one thread all the terms of a result.
_POOREST_SHARE, _SERIAL_TERM_SECONDS = 1e-3, 1e-7


class Estimator(NamedTuple):
    processors: int
    # How many times slower float64 is than float32.
    float64_slowdown: int

    @property
    def bytes_per_second(self) -> float:
        return _BYTES * self.processors

    def kernel_seconds(self, problem: Convolution, tensor_cores: bool) -> float:
        """Of a kernel that suits the problem."""
        width, depth = problem.group_filters, problem.group_channels
        if problem.direction is Direction.DGRAD:
            width, depth = depth, width
        share = min(width / _TILE_CHANNELS, 1)
        if tensor_cores and problem.dtype in _TENSOR_CORE_GAINS:
            filled = min(depth * problem.dtype.itemsize / _TENSOR_CORE_DEPTH_BYTES, 1)
            share = _TENSOR_CORE_GAINS[problem.dtype] * min(width / _TENSOR_CORE_TILE_CHANNELS, 1) * filled
        if width == depth == 1 and problem.rank == 2 and max(problem.w_size) <= _DEPTHWISE_TAPS:
            share = _DEPTHWISE_SHARE
        moving = sum(spec.nbytes for spec in (*problem.inputs, problem.output)) / self.bytes_per_second
        return LAUNCH_SECONDS + moving + problem.operations / (share * self._peak(problem))

    def worst_kernel_seconds(self, problem: Convolution) -> float:
        computing = problem.operations / (_POOREST_SHARE * self._peak(problem))
        return max(computing, problem.reduction_length * _SERIAL_TERM_SECONDS)

    def fft_seconds(self, problem: Convolution) -> float:
        signal_bytes = math.prod(signal_size(problem)) * problem.dtype.accumulator.itemsize
        signals = sum(planes(problem, role) for role in (Role.X, Role.W, Role.Y))
        products = problem.batch * problem.filters * problem.group_channels
        moved = signal_bytes * (_FFT_PASSES * signals + products)
        return _FFT_LAUNCHES * LAUNCH_SECONDS + moved / self.bytes_per_second

    def _peak(self, problem: Convolution) -> float:
        return _FLOAT32_OPERATIONS * self.processors / (self.float64_slowdown if problem.dtype is DType.FLOAT64 else 1)
