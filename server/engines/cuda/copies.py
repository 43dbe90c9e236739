"""Strided copies on the GPU, by the kernels of `copy.cu`."""

import ctypes
import math

from convserve.core.problem import ActivationFunction
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant
from convserve.server.engines.strided_copy import Axis, Copier, Copy, merged_axes

_MAX_AXES = 8
_SQUARE = 64
_MAX_ACCESS_BYTES = 16
# Along a shorter axis, most of a square's threads would idle.
_MIN_TRANSPOSED_AXIS = 8


class _KernelAxis(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in Axis._fields),
        *((name, ctypes.c_uint32) for name in ("magic", "shift")),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("target", "source", "addend")),
        *((name, ctypes.c_int64) for name in ("count", "rank", "negate", "has_activation", "sigmoid")),
        *((name, ctypes.c_double) for name in ("slope", "low", "high")),
        ("axes", _KernelAxis * _MAX_AXES),
        ("tf32_offsets", ctypes.c_int64 * 2),
    )


def is_transposing(copy: Copy) -> bool:
    """Whether the copy reads along another axis than it writes, so that it pays to go through shared memory."""
    axes = merged_axes(copy)
    return bool(at := _read_along(axes)) and min(axes[0].size, axes[at].size) >= _MIN_TRANSPOSED_AXIS


def _read_along(axes: list[Axis]) -> int:
    return min(range(len(axes)), key=lambda index: abs(axes[index].source) or math.inf)


def copier(kernels: Kernels, copy: Copy) -> Copier:
    axes = merged_axes(copy)
    if is_transposing(copy):
        axes.insert(1, axes.pop(_read_along(axes)))
        steps = [-(-axis.size // _SQUARE) if index < 2 else axis.size for index, axis in enumerate(axes)]
        name = "transposing"
        vector_width = 1
        blocks = math.prod(steps)
    else:
        vector_width = _vector_width(copy, axes)
        axes[0] = Axis(axes[0].size // vector_width, *(stride * vector_width for stride in axes[0][1:]))
        steps = [axis.size for axis in axes]
        name = "elementwise"
        blocks = -(-math.prod(steps) // THREADS)
    kernel_axes = tuple((*axis, *_magic_number(count)) for axis, count in zip(axes, steps, strict=True))
    activation, count = _activation_fields(copy.activation), math.prod(steps)
    arguments = _Arguments(
        None, None, None, count, len(axes), copy.negate, *activation, kernel_axes, _tf32_offsets(copy)
    )
    computes = copy.addend or copy.negate or copy.activation or copy.tf32_offsets
    moves_bits = copy.target.dtype is copy.source.dtype and not computes
    gate = copy.activation.gate if copy.activation else None
    types = copy.target.dtype, copy.source.dtype
    variant = Variant("cuda/copy.cu", *types, count >= 2**31, vector_width, moves_bits, gate, bool(copy.tf32_offsets))
    launch = kernels.launcher(variant, name, blocks, arguments, overlaps=True)

    def run(target: int, source: int, addend: int) -> None:
        arguments.target, arguments.source = target, source
        arguments.addend = addend if copy.addend else None
        launch()

    return run


def _activation_fields(activation: ActivationFunction | None) -> tuple[bool, bool, float, float, float]:
    if activation is None:
        return False, False, 1, 0, 0
    low = -math.inf if activation.low is None else activation.low
    high = math.inf if activation.high is None else activation.high
    return True, activation.sigmoid, activation.slope, low, high


def _tf32_offsets(copy: Copy) -> tuple[int, ...]:
    """In elements."""
    return tuple(offset // copy.target.dtype.itemsize for offset in copy.tf32_offsets or ())


def _vector_width(copy: Copy, axes: list[Axis]) -> int:
    """How many neighbouring elements one aligned access can take, in every view."""
    first, *outer = axes
    if (first.target, first.source) != (1, 1) or first.addend not in (0, 1):
        return 1
    views = (copy.target, copy.source, copy.addend or copy.target)[: 3 if first.addend else 2]
    return math.gcd(
        first.size,
        *_tf32_offsets(copy),
        *(_MAX_ACCESS_BYTES // view.dtype.itemsize for view in views),
        *(view.offset // view.dtype.itemsize for view in views),
        *(stride for axis in outer for stride in axis[1 : 1 + len(views)]),
    )


def _magic_number(divisor: int) -> tuple[int, int]:
    """The multiplier and shift that replace a division by `divisor` in the kernel."""
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor) // divisor + 1) % 2**32, shift
