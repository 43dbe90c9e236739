"""Pooling on the GPU, by the kernel of `pooling.cu`."""

import ctypes
import math
from collections.abc import Sequence

from convserve.core.pooling import PoolAxis, Pooling
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant

_RANK = 3
_WIDEST_ACCESS_BYTES = 16
# A window is shared out until the GPU has this many threads, or each would have fewer taps than this.
_ENOUGH_THREADS, _MIN_TAPS = 2**17, 3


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
        lanes = math.gcd(inner, _WIDEST_ACCESS_BYTES // pooling.dtype.itemsize)
        count, taps, parts = pooling.output.size // lanes, pooling.most_taps, 1
        while parts < THREADS and count * parts < _ENOUGH_THREADS and taps >= 2 * parts * _MIN_TAPS:
            parts *= 2
        axes = (PoolAxis(1, 1, 1),) * (_RANK - len(pooling.axes)) + pooling.axes
        flags = (pooling.takes_max, pooling.counts_padding)
        self._arguments = _Arguments(None, None, count, inner // lanes, parts, *flags, tuple(map(tuple, axes)))
        reaches = (axis.x_size + axis.taps * axis.dilation + axis.stride for axis in axes)
        is_huge = max(pooling.inputs[0].size, pooling.output.size, *reaches) >= 2**29
        variant = Variant("cuda/pooling.cu", pooling.dtype, pooling.dtype, is_huge, lanes)
        self._launch = kernels.launcher(variant, "pool", -(-count * parts // THREADS), self._arguments)

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._arguments.y, self._arguments.x = output, inputs[0]
        self._launch()

    def close(self) -> None:
        pass
