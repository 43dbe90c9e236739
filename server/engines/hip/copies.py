"""Strided copies: by HIP where they only move rows of bytes, and otherwise through the host."""

import itertools
import math

from convserve.server.engines.device import Device
from convserve.server.engines.hip.context import HipContext
from convserve.server.engines.hip.host_fallback import byte_range, host_copier
from convserve.server.engines.strided_copy import Axis, Copier, Copy, merged_axes

_MAX_PITCH_BYTES = 2**31 - 1
# A copy through the host costs about as much as this many HIP calls, plus one for every _BYTES_PER_CALL that it moves.
_CALLS_PER_HOST_COPY = 16
_BYTES_PER_CALL = 2**16


def copier(device: HipContext, host: Device, copy: Copy) -> Copier:
    return _row_copier(device, copy) or host_copier(device, host, copy)


def _row_copier(device: HipContext, copy: Copy) -> Copier | None:
    """Copies with HIP's 2-D memcpy. Returns None if that cannot do the copy, or if the host would be faster.

    One call covers two axes, the inner of them dense. Each index of the other axes takes a call of its own.
    """
    row, *outer = merged_axes(copy)
    computes = copy.target.dtype is not copy.source.dtype or copy.addend or copy.negate or copy.activation
    if computes or (row.size > 1 and (row.target, row.source) != (1, 1)):
        return None
    itemsize = copy.target.dtype.itemsize
    pitched = [
        axis
        for axis in outer
        if all(row.size <= pitch <= _MAX_PITCH_BYTES // itemsize for pitch in (axis.target, axis.source))
    ]
    rows = max(pitched, key=lambda axis: axis.size, default=Axis(1, row.size, row.size, 0))
    looped = [axis for axis in outer if axis is not rows]
    host_bytes = 2 * len(byte_range(copy.target)) + len(byte_range(copy.source))
    if math.prod(axis.size for axis in looped) > _CALLS_PER_HOST_COPY + host_bytes // _BYTES_PER_CALL:
        return None
    steps = ([(index * axis.target, index * axis.source) for index in range(axis.size)] for axis in looped)
    offsets = [[itemsize * sum(side) for side in zip((0, 0), *each, strict=True)] for each in itertools.product(*steps)]
    width, target_pitch, source_pitch = (itemsize * count for count in (row.size, rows.target, rows.source))

    def run(target: int, source: int, addend: int) -> None:
        for to, start in offsets:
            if rows.size == 1:
                device.copy_bytes(target + to, source + start, width)
            else:
                device.copy_rows(target + to, target_pitch, source + start, source_pitch, width, rows.size)

    return run
