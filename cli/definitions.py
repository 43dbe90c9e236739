"""The selftest's reference results, in float64 or complex128 and with no engine. Arrays are channels-first."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convserve.core.dtypes import Array, Shape


@dataclass(frozen=True)
class Geometry:
    """A convolution's shapes and settings. Each setting holds for every spatial axis."""

    x: Shape
    w: Shape
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    groups: int = 1

    @property
    def y(self) -> Shape:
        axes = zip(self.x[2:], self.w[2:], strict=True)
        sizes = ((size + sum(self.padding) - self.dilation * (taps - 1) - 1) // self.stride + 1 for size, taps in axes)
        return (self.x[0], self.w[0], *sizes)

    def results(self, x: Array, w: Array, dy: Array) -> dict[str, Array]:
        """Computes all three directions. The gradients of a complex convolution are its adjoints."""
        x = np.pad(widened(x), [(0, 0)] * 2 + [self.padding] * (x.ndim - 2))
        w, dy = widened(w), widened(dy)
        y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
        for in_x, in_w, in_y in self._products():
            y[in_y] += np.einsum("nc...,kc->nk...", x[in_x], w[in_w])
            dx[in_x] += np.einsum("nk...,kc->nc...", dy[in_y], w[in_w].conj())
            summed = (0, *range(2, x.ndim))
            dw[in_w] = np.tensordot(dy[in_y], x[in_x].conj(), (summed, summed))
        inside = [slice(self.padding[0], self.padding[0] + size) for size in self.x[2:]]
        return {"forward": y, "dgrad": dx[:, :, *inside], "wgrad": dw}

    def _products(self) -> Iterator[tuple[tuple[slice | int, ...], ...]]:
        """For each group and tap, the parts of the padded x, of w and of y that meet."""
        filters, channels, whole = self.w[0] // self.groups, self.w[1], slice(None)
        for group, *tap in np.ndindex(self.groups, *self.w[2:]):
            k, c = (slice(group * count, (group + 1) * count) for count in (filters, channels))
            reaches = zip((index * self.dilation for index in tap), self.y[2:], strict=True)
            window = (slice(start, start + (size - 1) * self.stride + 1, self.stride) for start, size in reaches)
            yield (whole, c, *window), (k, whole, *tap), (whole, k)


def log_softmax(x: Array, axis: int) -> Array:
    shifted = widened(x) - widened(x).max(axis, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return result


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(widened(actual) - expected) / np.linalg.norm(expected))
