"""Pooling one axis at a time, since a window's maximum and its mean are both separable."""

from collections.abc import Sequence

import numpy as np

from convserve.core.dtypes import Array
from convserve.core.pooling import PoolAxis, Pooling
from convserve.server.engines.cpu.arrays import dense_array, working_dtype

_BLOCK_ELEMENTS = 2**18
_MAX_FLOAT32_SUM = 1024


class PoolingPlan:
    workspace_bytes = 0

    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        pooling = self._pooling
        outer, inner = pooling.outer_and_inner
        x = dense_array(inputs[0], pooling.inputs[0]).reshape(outer, *(axis.x_size for axis in pooling.axes), inner)
        y = dense_array(output, pooling.output).reshape(outer, *(axis.y_size for axis in pooling.axes), inner)
        step = max(_BLOCK_ELEMENTS // max(x[0].size, y[0].size), 1)
        # The axes that shrink go first, so that nothing in between is larger than x and y.
        in_order = sorted(enumerate(pooling.axes, 1), key=lambda each: each[1].y_size / each[1].x_size)
        with np.errstate(all="ignore"):
            for start in range(0, outer, step):
                block = x[start : start + step].astype(working_dtype(pooling.dtype), copy=False)
                for position, axis in in_order:
                    block = np.moveaxis(self._pooled(np.moveaxis(block, position, 0), axis), 0, position)
                y[start : start + step] = block

    def close(self) -> None:
        pass

    def _pooled(self, x: Array, axis: PoolAxis) -> Array:
        """Pools along the first axis. The Python loop is over the taps or over the windows, whichever are fewer."""
        takes_max = self._pooling.takes_max
        combine, identity = (np.maximum, -np.inf) if takes_max else (np.add, 0)
        dtype = np.float64 if axis.taps > _MAX_FLOAT32_SUM and not takes_max else x.dtype
        y = np.full_like(x, identity, dtype, shape=(axis.y_size, *x.shape[1:]))
        if axis.taps < axis.y_size:
            for tap in range(axis.taps):
                windows, pixels = _within(tap * axis.dilation - axis.before, axis.stride, axis.y_size, axis.x_size)
                combine(y[windows], x[pixels], out=y[windows])
        else:
            for window in range(axis.y_size):
                _, pixels = _within(window * axis.stride - axis.before, axis.dilation, axis.taps, axis.x_size)
                y[window] = combine.reduce(x[pixels], dtype=None if takes_max else np.float64, initial=identity)
        if not takes_max:
            y /= _divisors(axis, self._pooling.counts_padding).astype(y.dtype).reshape(-1, *[1] * (y.ndim - 1))
        return y


def _within(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Clips `count` positions, `step` apart, to an axis. Returns the indexes of those inside, and their positions."""
    first = max(-(start // step), 0)
    end = max(min((size - 1 - start) // step + 1, count), first)
    return slice(first, end), slice(start + first * step, start + end * step, step)


def _divisors(axis: PoolAxis, counts_padding: bool) -> Array:
    low, high = (-axis.before, axis.x_size + axis.after) if counts_padding else (0, axis.x_size)
    starts = np.arange(axis.y_size) * axis.stride - axis.before
    first = np.maximum(-((starts - low) // axis.dilation), 0)
    counts: Array = np.maximum(np.minimum((high - 1 - starts) // axis.dilation + 1, axis.taps) - first, 0)
    return counts
