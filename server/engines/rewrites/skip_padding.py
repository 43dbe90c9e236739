"""Shrinks the padding of a filter whose dilation puts most of its taps outside x."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.views import channels_first

# The rewrite is worthwhile if the padded x shrinks by this factor, and by this many elements of a sample.
_MIN_FACTOR = 4
_MIN_ELEMENTS = 2**18


class _Axis(NamedTuple):
    # The taps that are kept, in the order of a cross-correlation.
    taps: range
    dilation: int
    padding: tuple[int, int]


@dataclass(frozen=True)
class SkipPadding:
    """Drops the outer taps that meet only padding, and closes gaps between taps that are wider than x.

    x and y stay as they are. Without it, a dilation of 5,000 pads even a tiny x to 10,000 pixels a side.
    """

    def inner(self, problem: Convolution) -> Convolution:
        taps, dilation, padding = zip(*_axes(problem), strict=True)
        return replace(problem, w_size=tuple(map(len, taps)), dilation=dilation, padding=padding)

    def is_worthwhile(self, problem: Convolution) -> bool:
        given, inner = (math.prod(each.padded_size) * each.channels for each in (problem, self.inner(problem)))
        return given >= max(_MIN_FACTOR * inner, inner + _MIN_ELEMENTS)

    def write(self, problem: Convolution, script: Script) -> None:
        inner = self.inner(problem)
        operands = dict(zip(roles(problem), script.operands, strict=True))
        if inner.w_size == problem.w_size:
            script.solve(inner, script.operands)
            return
        window = [slice(None)] * 2
        for axis, count in zip(_axes(problem), problem.w_size, strict=True):
            first = count - axis.taps.stop if problem.flip else axis.taps.start
            window.append(slice(first, first + len(axis.taps)))
        given = operands[Role.W]
        operands[Role.W] = script.scratch(inner.spec(Role.W), Role.W)
        kept = channels_first(given, problem.filter_storage)[window]
        staged = channels_first(operands[Role.W], problem.filter_storage)
        if problem.direction is not Direction.WGRAD:
            script.copy(staged, kept)
        script.solve(inner, list(operands.values()))
        if problem.direction is Direction.WGRAD:
            script.zero(given)
            script.copy(kept, staged)

    def __str__(self) -> str:
        return "skip padding"


def _axes(problem: Convolution) -> list[_Axis]:
    return [_axis(problem, axis) for axis in range(problem.rank)]


def _axis(problem: Convolution, axis: int) -> _Axis:
    size, count, dilation = problem.x_size[axis], problem.w_size[axis], problem.dilation[axis]
    before, after = problem.padding[axis]
    # Over all of y, a tap that starts at position i of x meets positions from i to i + reach - 1.
    reach = (problem.y_size[axis] - 1) * problem.stride[axis] + 1

    # A dropped tap takes one dilation of padding with it, and padding cannot become negative.
    last_start = (count - 1) * dilation - before
    ahead = max(min((before - reach) // dilation + 1, before // dilation, count - 1), 0)
    behind = max(min((last_start - size) // dilation + 1, after // dilation, count - 1 - ahead), 0)
    taps = range(ahead, count - behind)
    before, after = before - ahead * dilation, after - behind * dilation

    narrow = size + reach
    if dilation <= narrow or len(taps) == 1:
        return _Axis(taps, dilation, (before, after))
    # At most one tap meets x. It stays where it is, and the others close up to it.
    nearest = min(max((before - reach) // dilation + 1, 0), len(taps) - 1)
    start = nearest * dilation - before
    new_before = nearest * narrow - min(start, size)
    new_after = after + before - new_before - (len(taps) - 1) * (dilation - narrow)
    return _Axis(taps, narrow, (new_before, new_after))
