"""A padding mode on a dask array, and its adjoint. Only the blocks near the ends get tasks."""

from functools import partial
from typing import Any, cast

import dask.array as da
import numpy as np

from convserve.core.boundaries import Boundary, source_positions
from convserve.core.dtypes import Array


def padded(x: da.Array, axis: int, widths: tuple[int, int], boundary: Boundary, fill: complex = 0) -> da.Array:
    before, after = (
        [_margin(x, axis, each, boundary, fill)] if each.size else [] for each in _outside(x.shape[axis], widths)
    )
    return cast(da.Array, da.concatenate([*before, x, *after], axis))


def folded(dx: da.Array, axis: int, widths: tuple[int, int], boundary: Boundary) -> da.Array:
    """Adds the margins of a padded array to the elements that they repeat."""
    size = dx.shape[axis] - sum(widths)
    result = _along(dx, axis, widths[0], widths[0] + size)
    for outside in filter(len, _outside(size, widths)):
        sources = source_positions(boundary, size, outside)
        low, high = int(sources.min()), int(sources.max()) + 1
        margin = _along(dx, axis, int(outside[0]) + widths[0], int(outside[-1]) + widths[0] + 1)
        sums = _whole_axis(partial(_add_at, sources - low, axis), margin, axis, high - low)
        parts = _along(result, axis, 0, low), _along(result, axis, low, high) + sums, _along(result, axis, high, size)
        result = da.concatenate([part for part in parts if part.shape[axis]], axis)
    return result


def _outside(size: int, widths: tuple[int, int]) -> tuple[Array, Array]:
    return np.arange(-widths[0], 0), np.arange(size, size + widths[1])


def _margin(x: da.Array, axis: int, outside: Array, boundary: Boundary, fill: complex) -> Any:
    if boundary is Boundary.ZEROS:
        chunks = (*x.chunks[:axis], (len(outside),), *x.chunks[axis + 1 :])
        return da.full(tuple(map(sum, chunks)), fill, dtype=x.dtype, chunks=chunks)
    sources = source_positions(boundary, x.shape[axis], outside)
    strip = _along(x, axis, low := int(sources.min()), int(sources.max()) + 1)
    return _whole_axis(partial(np.take, indices=sources - low, axis=axis), strip, axis, len(outside))


def _along(x: da.Array, axis: int, start: int, stop: int) -> da.Array:
    return cast(da.Array, x[(*[slice(None)] * axis, slice(start, stop))])


def _whole_axis(function: Any, strip: da.Array, axis: int, new_size: int) -> Any:
    strip = strip.rechunk({axis: -1})
    chunks = (*strip.chunks[:axis], (new_size,), *strip.chunks[axis + 1 :])
    return strip.map_blocks(function, chunks=chunks, meta=np.empty((0,) * strip.ndim, strip.dtype))


def _add_at(positions: Array, axis: int, block: Array) -> Array:
    sums = np.zeros((*block.shape[:axis], positions.max() + 1, *block.shape[axis + 1 :]), block.dtype)
    np.add.at(np.moveaxis(sums, axis, 0), positions, np.moveaxis(block, axis, 0))
    return sums
