"""Rough times of cuDNN's kernels, our own and the FFT route, from the problem's shape and the GPU's size.

They need only be right within a small factor, and must not vary between runs, since they order the candidates of a
deterministic choice. The rates are those of an H100.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.fourier import planes, signal_size

LAUNCH_SECONDS = 3e-6

# The peak rates of one multiprocessor, per second.
_BYTES = 2e10
_FLOAT32_OPERATIONS = 2.5e11
_TENSOR_CORE_GAINS = {DType.FLOAT16: 12, DType.BFLOAT16: 12, DType.FLOAT32: 6, DType.INT8: 20}
# A kernel works on tiles of this many result channels, so a layer with fewer wastes the rest.
_TILE_CHANNELS, _TENSOR_CORE_TILE_CHANNELS = 32, 64
_TENSOR_CORE_DEPTH_BYTES = 16
# Depthwise kernels reach this share of the peak rate, on filters up to this size.
_DEPTHWISE_SHARE = 1 / 4
_MAX_DEPTHWISE_TAPS = 7
# The plain loops of cuDNN's engine 0 do better where neighbouring threads read neighbouring pixels of one channel.
_PLAIN_SHARE, _PLAIN_PLANAR_SHARE = 1 / 64, 1 / 8
_PLAIN_LAUNCHES = 4
# A tile of wgrad spans this many of the filter's elements.
_WGRAD_TILE_ELEMENTS = 64
# How often the FFT route reads or writes each point of a signal, and how many kernels it launches.
_FFT_PASSES, _FFT_LAUNCHES = 10, 20
# The slowest kernels compute at this share of the peak, or go through all the terms of a result, or all the products
# of one image, one after another.
_MIN_SHARE = 1e-3
_SERIAL_TERM_SECONDS, _SERIAL_PRODUCT_SECONDS = 1e-7, 2e-8


class Method(Enum):
    """How a kernel computes its sums."""

    MATRIX_PRODUCT = auto()
    TENSOR_CORES = auto()
    DEPTHWISE = auto()
    PLAIN_LOOPS = auto()


def is_depthwise(problem: Convolution) -> bool:
    return problem.group_channels == problem.group_filters == 1 and problem.rank == 2


class Estimator(NamedTuple):
    processors: int
    # How many times slower float64 is than float32.
    float64_slowdown: int

    @property
    def bytes_per_second(self) -> float:
        return _BYTES * self.processors

    def kernel_seconds(self, problem: Convolution, method: Method) -> float:
        launching = LAUNCH_SECONDS * (_PLAIN_LAUNCHES if method is Method.PLAIN_LOOPS else 1)
        computing = problem.operations / (_share_of_peak(problem, method) * self._peak(problem))
        return launching + self._moving_seconds(problem) + computing

    def counted_seconds(self, problem: Convolution, instructions: float) -> float:
        """For a kernel of our own, given the instructions of all its threads. wgrad's second kernel overlaps it."""
        launches = 1.5 if problem.direction is Direction.WGRAD else 1
        return launches * LAUNCH_SECONDS + self._moving_seconds(problem) + instructions / self._peak(problem)

    def worst_kernel_seconds(self, problem: Convolution) -> float:
        return max(
            problem.operations / (_MIN_SHARE * self._peak(problem)),
            problem.reduction_length * _SERIAL_TERM_SECONDS,
            math.prod(problem.y_size) * math.prod(problem.w_size) * _SERIAL_PRODUCT_SECONDS,
        )

    def fft_seconds(self, problem: Convolution) -> float:
        signal_bytes = math.prod(signal_size(problem)) * problem.dtype.accumulator.itemsize
        signals = sum(planes(problem, role) for role in (Role.X, Role.W, Role.Y))
        products = problem.batch * problem.filters * problem.group_channels
        moved = signal_bytes * (_FFT_PASSES * signals + products)
        return _FFT_LAUNCHES * LAUNCH_SECONDS + moved / self.bytes_per_second

    def _moving_seconds(self, problem: Convolution) -> float:
        return sum(spec.nbytes for spec in (*problem.inputs, problem.output)) / self.bytes_per_second

    def _peak(self, problem: Convolution) -> float:
        return _FLOAT32_OPERATIONS * self.processors / (self.float64_slowdown if problem.dtype is DType.FLOAT64 else 1)


def _share_of_peak(problem: Convolution, method: Method) -> float:
    if method is Method.DEPTHWISE and max(problem.w_size) <= _MAX_DEPTHWISE_TAPS:
        return _DEPTHWISE_SHARE
    if method is Method.PLAIN_LOOPS:
        is_planar = problem.data_storage is StorageOrder.CHANNELS_FIRST or problem.channels == 1
        is_quick = is_planar and is_depthwise(problem) and problem.direction is not Direction.WGRAD
        return _PLAIN_PLANAR_SHARE if is_quick else _PLAIN_SHARE
    width, depth = problem.group_filters, problem.group_channels
    if problem.direction is Direction.DGRAD:
        width, depth = depth, width
    share = min(width / _TILE_CHANNELS, 1)
    if method is Method.TENSOR_CORES and problem.dtype in _TENSOR_CORE_GAINS:
        filled = min(depth * problem.dtype.itemsize / _TENSOR_CORE_DEPTH_BYTES, 1)
        share = _TENSOR_CORE_GAINS[problem.dtype] * min(width / _TENSOR_CORE_TILE_CHANNELS, 1) * filled
    if problem.direction is Direction.WGRAD:
        share *= min(depth * math.prod(problem.w_size) / _WGRAD_TILE_ELEMENTS, 1)
    return share
