"""Strided copies on the GPU, by the kernels of `copy.cu`."""

import ctypes
import math
from typing import NamedTuple

from convserve.server.engines.base import Copier, Copy
from convserve.server.engines.cudnn.kernels import THREADS, Kernels, Variant

_MAX_AXES = 8
_SQUARE = 32


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("target", "source", "addend")),
        *((name, ctypes.c_int64) for name in ("count", "rank", "negate", "relu")),
        *((name, ctypes.c_int64 * _MAX_AXES) for name in ("size", "target_stride", "source_stride", "addend_stride")),
    )


class _Axis(NamedTuple):
    size: int
    target: int
    source: int
    addend: int


def copier(kernels: Kernels, copy: Copy) -> Copier:
    axes = _merged_axes(copy)
    count = elements = math.prod(axis.size for axis in axes)
    name, blocks = "elementwise", -(-count // THREADS)
    read_along = min(range(len(axes)), key=lambda index: abs(axes[index].source))
    if read_along and min(axes[0].size, axes[read_along].size) >= _SQUARE // 4:
        axes.insert(1, axes.pop(read_along))
        squares = math.prod(-(-axis.size // _SQUARE) for axis in axes[:2])
        count = squares * math.prod(axis.size for axis in axes[2:])
        name, blocks = "transposing", count
    arguments = _Arguments(None, None, None, count, len(axes), copy.negate, copy.relu, *zip(*axes, strict=True))
    variant = Variant("copy.cu", copy.target.dtype, copy.source.dtype, huge=elements >= 2**32)
    launch = kernels.launcher(variant, name, blocks, arguments)

    def run(target: int, source: int, addend: int) -> None:
        arguments.target, arguments.source, arguments.addend = target, source, addend if copy.addend else None
        launch()

    return run


def _merged_axes(copy: Copy) -> list[_Axis]:
    """From the target's innermost axis outwards, with neighbours joined where every view allows it."""
    views = (copy.target, copy.source, copy.addend or copy.target)
    strides = ([stride // view.dtype.itemsize for stride in view.strides] for view in views)
    axes = (_Axis(*axis) for axis in zip(copy.target.shape, *strides, strict=True) if axis[0] > 1)
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.target)):
        if merged and axis[1:] == tuple(stride * merged[-1].size for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged or [_Axis(1, 0, 0, 0)]
