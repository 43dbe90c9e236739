"""Confines NaNs and infinities in an FFT to the results that depend on them, by the kernels of `nonfinite.cu`.

The device alone decides whether there are any, so a run never waits for the host and can be captured in a graph.
"""

import ctypes
import math
from collections.abc import Mapping

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Role
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant
from convserve.server.engines.cufft.spectra import Product
from convserve.server.engines.fourier import dependency_shifts, planes

# A signal has under 2**31 points, and each of three axes may round its number of shifts up.
_MAX_SHIFTS = 40
_WORD_BITS = 32
_WORDS_AT_ONCE = 4


class _MaskArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("signal", "header", "marks")),
        *((name, ctypes.c_int64) for name in ("planes", "points", "words", "used")),
    )


class _Operand(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("header", "marks")),
        *((name, ctypes.c_int64) for name in ("g", "row", "j", "whole_plane", "shift_count")),
        ("shifts", ctypes.c_int64 * _MAX_SHIFTS),
    )


class _SpreadArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("result", "scratch")),
        *((name, ctypes.c_int64) for name in ("points", "words", "groups", "ps", "qs", "js")),
        *((name, ctypes.c_int64) for name in ("result_g", "result_p", "result_q")),
        ("operands", _Operand * 2),
    )


class NonFiniteGuard:
    """Marks an operand's non-finite points. The marks are a header and then, aligned, one bit for each point."""

    def __init__(
        self, device: CudaDevice, kernels: Kernels, problem: Convolution, size: Shape, used: Mapping[Role, int]
    ) -> None:
        """`used` is how many of the first points of each signal may be other than zero."""
        self._used = used
        self._device = device
        self._problem = problem
        product = Product.of(problem)
        self._sources = product.roles[1:]
        points = math.prod(size)
        real = problem.dtype.accumulator.real
        self._words = words = -(-points // _WORD_BITS)
        variant = Variant("cufft/nonfinite.cu", real, real, vector_width=2 if problem.dtype.is_complex else 1)

        self._mask_arguments = _MaskArguments(None, None, None, 0, points, words, 0)
        self._masks = {}
        for role in self._sources:
            warps = planes(problem, role) * -(-used[role] // (_WORD_BITS * _WORDS_AT_ONCE))
            self._masks[role] = kernels.launcher(
                variant, "mask_nonfinite", -(-warps * 32 // THREADS), self._mask_arguments
            )

        operands = []
        for side, role in enumerate(self._sources):
            shifts = dependency_shifts(problem, role, size)
            whole_plane = shifts is None
            if shifts is None:
                shifts = [1 << power for power in range((points - 1).bit_length())]
            g, p, q, j = product.strides[role]
            operands.append((None, None, g, q if side else p, j, whole_plane, len(shifts), tuple(shifts)))
        result = product.roles[0]
        self._spread_arguments = _SpreadArguments(
            None, None, points, words, *product.sizes, *product.strides[result][:3], tuple(operands)
        )
        blocks = -(-planes(problem, result) * words // THREADS)
        self._spread = kernels.launcher(variant, "spread", blocks, self._spread_arguments, cooperative=True)

    def mark_bytes(self, role: Role) -> int:
        return ALIGNMENT + aligned(planes(self._problem, role) * self._words * _WORD_BITS // 8)

    def mask(self, role: Role, signal: int, marks: int) -> None:
        """Zeroes and marks what is not finite in an operand's signals."""
        arguments = self._mask_arguments
        arguments.signal, arguments.header, arguments.marks = signal, marks, marks + ALIGNMENT
        arguments.planes, arguments.used = planes(self._problem, role), self._used[role]
        self._device.fill(marks, 0, self.mark_bytes(role))
        self._masks[role]()

    def spread(self, result: int, marks: Mapping[Role, int], scratch: int) -> None:
        """Writes the NaNs into the result's signals. The scratch memory must be as large as their spectra."""
        arguments = self._spread_arguments
        arguments.result, arguments.scratch = result, scratch
        for operand, role in zip(arguments.operands, self._sources, strict=True):
            operand.header, operand.marks = marks[role], marks[role] + ALIGNMENT
        self._spread()
