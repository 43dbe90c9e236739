"""Pooling on the GPU, by the kernel of `pooling.cu`."""

import ctypes
import math
from collections.abc import Sequence

from convserve.core.pooling import PoolAxis, Pooling
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant

_RANK = 3
_MAX_ACCESS_BYTES = 16
# Threads split a window until the GPU has this many of them, or each would have fewer taps than this.
_ENOUGH_THREADS = 2**17
_MIN_TAPS = 3


class _KernelAxis(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in PoolAxis._fields)


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("y", "x")),
        *((name, ctypes.c_int64) for name in ("count", "inner", "parts", "takes_max", "counts_padding")),
        ("axes", _KernelAxis * _RANK),
    )


class PoolingPlan:
    workspace_bytes = 0

    def __init__(self, kernels: Kernels, pooling: Pooling) -> None:
        inner = pooling.outer_and_inner[1]
        vector_width = math.gcd(inner, _MAX_ACCESS_BYTES // pooling.dtype.itemsize)
        count = pooling.output.size // vector_width
        taps = pooling.max_taps
        parts = 1
        while parts < THREADS and count * parts < _ENOUGH_THREADS and taps >= 2 * parts * _MIN_TAPS:
            parts *= 2
        axes = (PoolAxis(1, 1, 1),) * (_RANK - len(pooling.axes)) + pooling.axes
        flags = (pooling.takes_max, pooling.counts_padding)
        self._arguments = _Arguments(None, None, count, inner // vector_width, parts, *flags, tuple(map(tuple, axes)))
        reaches = (axis.x_size + axis.taps * axis.dilation + axis.stride for axis in axes)
        wide_index = max(pooling.inputs[0].size, pooling.output.size, *reaches) >= 2**29
        variant = Variant("cuda/pooling.cu", pooling.dtype, pooling.dtype, wide_index, vector_width)
        self._launch = kernels.launcher(variant, "pool", -(-count * parts // THREADS), self._arguments, overlaps=True)

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._arguments.y, self._arguments.x = output, inputs[0]
        self._launch()

    def close(self) -> None:
        pass
