"""Convolution as a product of spectra, which wins on large filters."""

import math
from typing import Any

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.problem import Convolution, Direction
from convserve.server.engines.base import Note
from convserve.server.engines.cpu.algorithms import CALL_COST, ELEMENT_COST, Scratch
from convserve.server.engines.cpu.arrays import Buffers, working_dtype
from convserve.server.engines.fourier import fast_length


class Fft:
    """The transform is at least as long as x, so that nothing wraps around."""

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
        most = max(map(math.prod, planes.values()))
        return {
            **{f"{name}_spectrum": ((*outer, *frequencies), spectral) for name, outer in planes.items()},
            "spare_spectrum": ((most * math.prod(frequencies),), spectral),
            "signal": ((most * math.prod(size),), real),
        }

    def cost(self, block: Convolution) -> float:
        points = math.prod(_transform_size(block))
        transforms = sum(map(math.prod, _planes(block).values())) * (1 + math.log2(points) / 2)
        products = 2 * block.batch * block.filters * block.group_channels
        return points * (transforms + products) * ELEMENT_COST + 10 * CALL_COST

    def solve(self, block: Convolution, x: Array, w: Array, y: Array, scratch: Scratch) -> None:
        size = _transform_size(block)
        xs, ws, ys = (scratch[f"{name}_spectrum"] for name in "xwy")
        ones = (1,) * block.rank
        if block.direction is not Direction.DGRAD:
            _transform(x, ones, size, xs, scratch)
        if block.direction is not Direction.WGRAD:
            _transform(w, block.dilation, size, ws, scratch)
        if block.direction is not Direction.FORWARD:
            _transform(y, block.stride, size, ys, scratch)

        if block.direction is Direction.FORWARD:
            np.einsum("gkc...,gcn...->gkn...", np.conjugate(ws, out=ws), xs, out=ys)
            _invert(ys, block.stride, size, y, scratch)
        elif block.direction is Direction.DGRAD:
            np.einsum("gkc...,gkn...->gcn...", ws, ys, out=xs)
            _invert(xs, ones, size, x, scratch)
        else:
            np.einsum("gkn...,gcn...->gkc...", np.conjugate(ys, out=ys), xs, out=ws)
            _invert(ws, block.dilation, size, w, scratch)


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


def _spread(signal: Array, array: Array, steps: Shape) -> Array:
    """Where the elements of `array` lie in `signal`, `steps` apart."""
    axes = zip(array.shape[3:], steps, strict=True)
    window = [slice(0, count * step, step) for count, step in axes]
    return signal[:, :, :, *window]


def _transform(array: Array, steps: Shape, size: Shape, spectrum: Array, scratch: Scratch) -> None:
    signal = _leading(scratch["signal"], (*array.shape[:3], *size))
    signal.fill(0)
    _spread(signal, array, steps)[...] = array
    # Each axis goes from one buffer to the other, and the last must end in `spectrum`.
    current, other = spectrum, _leading(scratch["spare_spectrum"], spectrum.shape)
    if len(size) % 2 == 0:
        current, other = other, current
    # Unscaled transforms run in float64 whatever their input, through temporaries of the whole array.
    np.fft.rfft(signal, norm="ortho", out=current)
    for axis in range(-len(size), -1):
        current, other = np.fft.fft(current, axis=axis, norm="ortho", out=other), current


def _invert(spectrum: Array, steps: Shape, size: Shape, array: Array, scratch: Scratch) -> None:
    current, other = spectrum, _leading(scratch["spare_spectrum"], spectrum.shape)
    for axis in range(-len(size), -1):
        current, other = np.fft.ifft(current, axis=axis, norm="ortho", out=other), current
    signal = _leading(scratch["signal"], (*array.shape[:3], *size))
    np.fft.irfft(current, size[-1], norm="ortho", out=signal)
    np.multiply(_spread(signal, array, steps), math.sqrt(math.prod(size)), out=array)
