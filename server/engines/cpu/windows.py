"""Moves data between the x of an unpadded block and its columns, which hold what lies under each filter tap."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.problem import Convolution
from convserve.server.engines.cpu.arrays import LONG_ROW, Buffers, assign


def under_tap(block: Convolution, x: Array, tap: Shape) -> Array:
    axes = zip(tap, block.dilation, block.stride, block.y_size, strict=True)
    window = [slice(t * d, t * d + (rows - 1) * s + 1, s) for t, d, s, rows in axes]
    return x[:, :, :, *window]


def im2col(block: Convolution, x: Array, columns: Array) -> None:
    spatial = x.strides[3:]
    strides = (
        *x.strides[:2],
        *(step * d for step, d in zip(spatial, block.dilation, strict=True)),
        x.strides[2],
        *(step * s for step, s in zip(spatial, block.stride, strict=True)),
    )
    assign(columns, np.lib.stride_tricks.as_strided(x, columns.shape, strides))


def col2im_buffers(block: Convolution, dtype: np.dtype[Any]) -> Buffers:
    shape = (block.groups, block.group_channels, block.batch, *_phase_size(block))
    return {"phase": (shape, dtype), "term": (shape, dtype)} if _overlaps(block) else {}


def col2im(block: Convolution, columns: Array, x: Array, scratch: Mapping[str, Array]) -> None:
    """Sets each element of x to the sum of the elements of `columns` that `im2col` would copy from it."""
    if not _overlaps(block):
        x.fill(0)
        for tap in np.ndindex(block.w_size):
            assign(under_tap(block, x, tap), columns[:, :, *tap])
    elif block.y_size[-1] < LONG_ROW and math.prod(_phase_size(block)) <= 2 * math.prod(block.y_size):
        _col2im_by_phase(block, columns, x, scratch["phase"], scratch["term"])
    else:
        x.fill(0)
        for tap in np.ndindex(block.w_size):
            window = under_tap(block, x, tap)
            window += columns[:, :, *tap]


def _col2im_by_phase(block: Convolution, columns: Array, x: Array, phase: Array, term: Array) -> None:
    """NumPy is slow to add short or strided rows, so this adds flat arrays.

    A phase is the elements of x that lie a whole number of strides apart, and each tap lands in one. With zeros
    around it to give it the phase's shape, a tap's term is the phase shifted by a flat offset.
    """
    taps_of = defaultdict(list)
    for tap in np.ndindex(block.w_size):
        places = (divmod(t * d, s) for t, d, s in zip(tap, block.dilation, block.stride, strict=True))
        shift, start = zip(*places, strict=True)
        taps_of[start].append((tap, int(np.ravel_multi_index(shift, phase.shape[3:]))))
    if len(taps_of) < math.prod(block.stride):
        x.fill(0)
    term.fill(0)
    flat_phase, flat_term = phase.reshape(-1), term.reshape(-1)
    for start, taps in taps_of.items():
        phase.fill(0)
        for tap, offset in taps:
            assign(_corner(term, block.y_size), columns[:, :, *tap])
            flat_phase[offset:] += flat_term[: term.size - offset]
        target = x[:, :, :, *(slice(first, None, s) for first, s in zip(start, block.stride, strict=True))]
        assign(target, _corner(phase, target.shape[3:]))


def _overlaps(block: Convolution) -> bool:
    return any(span > stride for span, stride in zip(block.span, block.stride, strict=True))


def _phase_size(block: Convolution) -> Shape:
    return tuple(-(-size // stride) for size, stride in zip(block.x_size, block.stride, strict=True))


def _corner(array: Array, size: Shape) -> Array:
    return array[:, :, :, *map(slice, size)]
