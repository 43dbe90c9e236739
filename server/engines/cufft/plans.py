"""Convolution as a product of spectra, through cuFFT. It wins on large filters with few channels."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import ExitStack

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.common.alignment import aligned
from convserve.server.engines.base import TwoStagePlan
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cufft.library import Transform
from convserve.server.engines.cufft.nonfinite import NonFiniteGuard
from convserve.server.engines.cufft.signals import Signals, window
from convserve.server.engines.cufft.spectra import Product, multiplier
from convserve.server.engines.fourier import planes


class FftPlan(TwoStagePlan):
    """The scratch memory holds each operand's marks and spectra, then one operand's signals, then cuFFT's own."""

    def __init__(self, device: CudaDevice, dll: ctypes.CDLL, signals: Signals, cleanup: ExitStack) -> None:
        """Takes over `cleanup`, unless it raises."""
        self._device = device
        kernels, (problem, size, self._movers) = device.kernels, signals
        self._roles = (*problem.input_roles, problem.output_role)
        dtype = problem.dtype.accumulator
        lengths = tuple(length for length in size if length > 1)
        frequencies = math.prod(lengths[:-1]) * (lengths[-1] if dtype.is_complex else lengths[-1] // 2 + 1)
        signal_bytes = max(planes(problem, role) for role in self._roles) * math.prod(size) * dtype.itemsize
        self._multiply = multiplier(kernels, problem, frequencies, 1 / math.prod(size))
        used = {role: _used_points(problem, role, size) for role in problem.input_roles}
        self._guard = NonFiniteGuard(device, kernels, problem, size, used)

        self._mark_bytes = {role: self._guard.mark_bytes(role) for role in problem.input_roles}
        self._offsets: dict[Role, int] = {}
        self._signal_offset = 0
        for role in self._roles:
            nbytes = self._mark_bytes.get(role, 0) + aligned(
                planes(problem, role) * frequencies * 2 * dtype.real.itemsize
            )
            if role is Role.W and problem.direction is not Direction.WGRAD:
                self.filter_bytes = nbytes
            else:
                self._offsets[role] = self._signal_offset
                self._signal_offset += nbytes
        self._library_offset = self._signal_offset + aligned(signal_bytes)

        self._transforms: dict[Role, Transform] = {}
        for role in self._roles:
            inverse = role in Product.of(problem).inverted
            self._transforms[role] = Transform(dll, dtype, lengths, planes(problem, role), inverse)
            cleanup.callback(self._transforms[role].close)
        self._cleanup = cleanup.pop_all()
        self.scratch_bytes = self._library_offset + max(each.workspace_bytes for each in self._transforms.values())

    def transform_filter(self, w: int, transformed: int, scratch: int) -> None:
        if self.filter_bytes:
            self._to_spectrum(Role.W, w, transformed, scratch)

    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None:
        marks = {Role.W: transformed} | {role: scratch + at for role, at in self._offsets.items()}
        spectra = {role: at + self._mark_bytes.get(role, 0) for role, at in marks.items()}
        for role, address in zip(self._roles, inputs, strict=False):
            if role in self._offsets:
                self._to_spectrum(role, address, marks[role], scratch)
        self._multiply(spectra)
        role = self._roles[-1]
        signal = scratch + self._signal_offset
        self._transform(role, spectra[role], signal, scratch)
        self._guard.spread(signal, marks, spectra[role])
        self._movers[role](output, signal)

    def close(self) -> None:
        self._cleanup.close()

    def _to_spectrum(self, role: Role, address: int, marks: int, scratch: int) -> None:
        signal = scratch + self._signal_offset
        self._movers[role](address, signal)
        self._guard.mask(role, signal, marks)
        self._transform(role, signal, marks + self._mark_bytes[role], scratch)

    def _transform(self, role: Role, source: int, target: int, scratch: int) -> None:
        self._transforms[role].run(source, target, scratch + self._library_offset, int(self._device.stream))


def _used_points(problem: Convolution, role: Role, size: Shape) -> int:
    return 1 + sum((part.stop - 1) * math.prod(size[axis + 1 :]) for axis, part in enumerate(window(problem, role)))
