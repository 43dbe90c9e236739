"""Convolution as a product of spectra, which wins on large filters."""

import math
from typing import Any

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.base import Note
from convserve.server.engines.cpu.algorithms import CALL_COST, ELEMENT_COST, Scratch
from convserve.server.engines.cpu.arrays import Buffers, working_dtype
from convserve.server.engines.fourier import dependency_shifts, fast_length

# For each operand of a direction: its axis that is summed over, and the result's axis that its other one becomes.
_MARK_AXES = {
    Direction.FORWARD: {Role.X: (1, 2), Role.W: (2, 1)},
    Direction.DGRAD: {Role.Y: (1, 2), Role.W: (1, 1)},
    Direction.WGRAD: {Role.X: (2, 2), Role.Y: (2, 1)},
}


class Fft:
    """FFT convolution. The transform is at least as long as x, so that nothing wraps around."""

    notes = frozenset({Note.FFT})
    block_bytes: tuple[int, ...] = (256 * 2**20,)

    def dtype(self, block: Convolution) -> np.dtype[Any]:
        return working_dtype(block.dtype)

    def buffers(self, block: Convolution) -> Buffers:
        real = self.dtype(block)
        spectral = np.result_type(real, np.complex64)
        size = _transform_size(block)
        frequencies = (*size[:-1], size[-1] // 2 + 1)
        planes = _planes(block)
        max_planes = max(map(math.prod, planes.values()))
        return {
            **{f"{name}_spectrum": ((*outer, *frequencies), spectral) for name, outer in planes.items()},
            "spare_spectrum": ((max_planes * math.prod(frequencies),), spectral),
            "signal": ((max_planes * math.prod(size),), real),
        }

    def cost(self, block: Convolution) -> float:
        points = math.prod(_transform_size(block))
        transforms = sum(map(math.prod, _planes(block).values())) * (1 + math.log2(points) / 2)
        products = 2 * block.batch * block.filters * block.group_channels
        return points * (transforms + products) * ELEMENT_COST + 10 * CALL_COST

    def solve(self, block: Convolution, x: Array, w: Array, y: Array, scratch: Scratch) -> None:
        size = _transform_size(block)
        spectra = {role: scratch[f"{role}_spectrum"] for role in (Role.X, Role.W, Role.Y)}
        arrays = {Role.X: x, Role.W: w, Role.Y: y}
        steps = {Role.X: (1,) * block.rank, Role.W: block.dilation, Role.Y: block.stride}
        marks = {
            role: _transform(arrays[role], steps[role], size, spectra[role], scratch) for role in block.input_roles[:2]
        }

        xs, ws, ys = spectra.values()
        if block.direction is Direction.FORWARD:
            np.einsum("gkc...,gcn...->gkn...", np.conjugate(ws, out=ws), xs, out=ys)
        elif block.direction is Direction.DGRAD:
            np.einsum("gkc...,gkn...->gcn...", ws, ys, out=xs)
        else:
            np.einsum("gkn...,gcn...->gkc...", np.conjugate(ys, out=ys), xs, out=ws)

        output = block.output_role
        _invert(spectra[output], steps[output], size, arrays[output], scratch)
        for role, marked in marks.items():
            if marked is not None:
                dependents = _strided_view(_dependents(block, role, marked), arrays[output], steps[output])
                np.copyto(arrays[output], np.nan, where=dependents)


def _planes(block: Convolution) -> dict[str, Shape]:
    return {
        "x": (block.groups, block.group_channels, block.batch),
        "w": (block.groups, block.group_filters, block.group_channels),
        "y": (block.groups, block.group_filters, block.batch),
    }


def _transform_size(block: Convolution) -> Shape:
    return tuple(map(fast_length, block.x_size))


def _leading(flat: Array, shape: Shape) -> Array:
    return flat[: math.prod(shape)].reshape(shape)


def _strided_view(signal: Array, array: Array, steps: Shape) -> Array:
    """The view of `signal` that holds the elements of `array`, `steps` apart."""
    axes = zip(array.shape[3:], steps, strict=True)
    window = [slice(0, count * step, step) for count, step in axes]
    return signal[:, :, :, *window]


def _transform(array: Array, steps: Shape, size: Shape, spectrum: Array, scratch: Scratch) -> Array | None:
    """Writes the array's spectrum, with NaNs and infinities as zeros. Returns a mask of those, if there are any."""
    signal = _leading(scratch["signal"], (*array.shape[:3], *size))
    signal.fill(0)
    _strided_view(signal, array, steps)[...] = array
    marks = None
    if not (math.isfinite(array.min()) and math.isfinite(array.max())):
        marks = ~np.isfinite(signal)
        np.copyto(signal, 0, where=marks)
    # Each axis goes from one buffer to the other, and the last must end in `spectrum`.
    current, other = spectrum, _leading(scratch["spare_spectrum"], spectrum.shape)
    if len(size) % 2 == 0:
        current, other = other, current
    # Unscaled transforms run in float64 whatever their input, through temporaries of the whole array.
    np.fft.rfft(signal, norm="ortho", out=current)
    for axis in range(-len(size), -1):
        current, other = np.fft.fft(current, axis=axis, norm="ortho", out=other), current
    return marks


def _dependents(block: Convolution, role: Role, marks: Array) -> Array:
    """The places in the result's signals that depend on an operand's marks, along one of the result's two axes."""
    size = marks.shape[3:]
    summed, kept = _MARK_AXES[block.direction][role]
    flat = np.expand_dims(marks.any(summed).reshape(block.groups, -1, math.prod(size)), 3 - kept)
    shifts = dependency_shifts(block, role, size)
    if shifts is None:
        flat |= flat.any(-1, keepdims=True)
    for shift in shifts or ():
        if shift > 0:
            flat[..., :-shift] |= flat[..., shift:]
        else:
            flat[..., -shift:] |= flat[..., :shift]
    return flat.reshape(*flat.shape[:3], *size)


def _invert(spectrum: Array, steps: Shape, size: Shape, array: Array, scratch: Scratch) -> None:
    current, other = spectrum, _leading(scratch["spare_spectrum"], spectrum.shape)
    for axis in range(-len(size), -1):
        current, other = np.fft.ifft(current, axis=axis, norm="ortho", out=other), current
    signal = _leading(scratch["signal"], (*array.shape[:3], *size))
    np.fft.irfft(current, size[-1], norm="ortho", out=signal)
    np.multiply(_strided_view(signal, array, steps), math.sqrt(math.prod(size)), out=array)
