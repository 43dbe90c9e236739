"""Space-to-depth: neighbouring pixels become channels, which fills a tensor core that few channels leave idle."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.base import Note
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.views import View

_ALL = slice(None)


class _Axis(NamedTuple):
    """One spatial axis of the inner problem, whose elements are blocks of x."""

    block: int
    size: int
    taps: int
    stride: int
    padding: int
    # Blocks of zeros written out ahead of x.
    lead: int
    # Zeros ahead of the filter, so that the padding is whole blocks.
    shift: int


@dataclass(frozen=True)
class SpaceToDepth:
    """Takes channels-last operands with one group and no dilation. Only forward may have an epilogue.

    In channels-last memory, neighbours along the last axis are already laid out like channels. So merging
    along that axis alone often copies neither x nor y, and only the filter changes.
    """

    # Per spatial axis, how many pixels of y merge into one, with the pixels of x that they stride over.
    # 0 leaves an axis as it is. Only the last may exceed 1, and it is a power of two.
    outputs: Sequence[int]
    # The channels of x are padded with zeros until those of a block are a multiple of this.
    channel_multiple: int = 1

    def inner(self, problem: Convolution) -> Convolution:
        axes = self._axes(problem)
        return replace(
            problem,
            channels=math.prod(axis.block for axis in axes) * self._pixel_channels(problem),
            filters=self._copies * problem.filters,
            x_size=tuple(axis.size for axis in axes),
            w_size=tuple(axis.taps for axis in axes),
            stride=tuple(axis.stride for axis in axes),
            padding=tuple((axis.padding, axis.padding) for axis in axes),
        )

    def leaves_x_in_place(self, problem: Convolution) -> bool:
        *outer, last = self._blocks(problem)
        whole = problem.x_size[-1] % last == 0 and self._pixel_channels(problem) == problem.channels
        return whole and math.prod(outer) == 1

    def write(self, problem: Convolution, script: Script) -> None:
        inner = self.inner(problem)
        given = dict(zip(roles(problem), script.operands, strict=True))
        in_place = {
            Role.X: self.leaves_x_in_place(problem),
            Role.Y: problem.y_size[-1] % self._copies == 0,
            Role.BIAS: self._copies == 1,
        }
        staged = {
            role: view.recast(inner.spec(role)) if in_place.get(role) else script.scratch(inner.spec(role), role)
            for role, view in given.items()
        }
        pieces = {Role.X: self._x_pieces, Role.Y: self._y_pieces, Role.BIAS: self._bias_pieces}
        for role in problem.input_roles:
            if role is Role.W:
                self._transform_filter(problem, script, given[role], staged[role])
            elif not in_place[role]:
                shared = list(pieces[role](problem, given[role], staged[role]))
                _copy_all(script, staged[role], [(inside, outside) for outside, inside in shared])
        script.solve(inner, list(staged.values()))
        role = problem.output_role
        if role is Role.W:
            self._gather_gradient(problem, script, given[role], staged[role])
        elif not in_place[role]:
            _copy_all(script, given[role], list(pieces[role](problem, given[role], staged[role])))
        script.notes.add(Note.ZERO_TAPS)

    @property
    def _copies(self) -> int:
        """How many copies of the filter the inner one holds, each shifted by one more stride."""
        return max(self.outputs[-1], 1)

    def _blocks(self, problem: Convolution) -> list[int]:
        return [max(outputs * stride, 1) for outputs, stride in zip(self.outputs, problem.stride, strict=True)]

    def _pixel_channels(self, problem: Convolution) -> int:
        step = self.channel_multiple // math.gcd(self.channel_multiple, math.prod(self._blocks(problem)))
        return -(-problem.channels // step) * step

    def _axes(self, problem: Convolution) -> list[_Axis]:
        in_place = self.leaves_x_in_place(problem)
        axes = []
        for index, (outputs, block) in enumerate(zip(self.outputs, self._blocks(problem), strict=True)):
            size, taps, stride = problem.x_size[index], problem.w_size[index], problem.stride[index]
            before = problem.padding[index][0]
            if not outputs:
                axes.append(_Axis(1, size, taps, stride, before, 0, 0))
                continue
            lead = -(-before // block)
            shift = lead * block - before
            taps = -(-(shift + (outputs - 1) * stride + taps) // block)
            needed = -(-problem.y_size[index] // outputs) + taps - 1
            if not in_place:
                axes.append(_Axis(block, needed, taps, 1, 0, lead, shift))
                continue
            # Padding must be even, so zero taps on one side make up for the other's.
            excess = needed - size // block - 2 * lead
            ahead = max(excess, 0)
            axes.append(_Axis(block, size // block, taps + abs(excess), 1, lead + ahead, 0, shift + ahead * block))
        return axes

    def _x_pieces(self, problem: Convolution, given: View, staged: View) -> Iterator[tuple[View, View]]:
        """Pairs views of the given and the staged x: the whole blocks, and along each axis perhaps a partial one."""
        axes = self._axes(problem)
        shape = (problem.batch, *(axis.size for axis in axes), *(axis.block for axis in axes))
        blocks = _interleaved(staged.recast(TensorSpec(staged.dtype, (*shape, self._pixel_channels(problem)))))
        runs = []
        for axis, size in zip(axes, problem.x_size, strict=True):
            room = axis.size - axis.lead
            whole, rest = divmod(size, axis.block)
            both = ((0, min(whole, room), axis.block), (whole, min(room - whole, 1), rest))
            runs.append([(first, count, width) for first, count, width in both if count > 0 and width])
        for run in itertools.product(*runs):
            outside, window = given, [_ALL]
            for index, (axis, (first, count, width)) in enumerate(zip(axes, run, strict=True)):
                start, position = first * axis.block, 1 + 2 * index
                outside = outside[[_ALL] * position + [slice(start, start + count * width)]].split(position, count)
                window += [slice(axis.lead + first, axis.lead + first + count), slice(width)]
            yield outside, blocks[[*window, slice(problem.channels)]]

    def _y_pieces(self, problem: Convolution, given: View, staged: View) -> Iterator[tuple[View, View]]:
        shape = (*staged.shape[:-2], staged.shape[-2] * self._copies, problem.filters)
        yield given, staged.recast(TensorSpec(staged.dtype, shape))[[slice(size) for size in given.shape]]

    def _bias_pieces(self, problem: Convolution, given: View, staged: View) -> Iterator[tuple[View, View]]:
        yield given.repeat(0, self._copies), staged.split(0, self._copies)

    def _transform_filter(self, problem: Convolution, script: Script, given: View, staged: View) -> None:
        spread, permutation = self._spread(problem, script, staged)
        script.zero(spread)
        script.copy(self._copies_in(problem, spread), given.repeat(0, self._copies))
        if permutation:
            script.copy(*permutation)

    def _gather_gradient(self, problem: Convolution, script: Script, given: View, staged: View) -> None:
        spread, permutation = self._spread(problem, script, staged)
        if permutation:
            script.copy(permutation[1], permutation[0])
        parts = self._copies_in(problem, spread)
        while (half := parts.shape[0] // 2) > 1:
            parts, rest = parts[[slice(half)]], parts[[slice(half, None)]]
            script.copy(parts, rest, addend=parts)
        script.copy(given, parts.select(0, 0), addend=parts.select(0, 1) if half else None)
        if half and problem.dtype.itemsize == 2:
            script.notes.add(Note.REDUCED_PRECISION)

    def _spread(self, problem: Convolution, script: Script, staged: View) -> tuple[View, tuple[View, View] | None]:
        """Returns the inner filter with its blocks spread out as pixels again.

        If that needs its own memory, also returns matching views of `staged` and of it, to copy between.
        """
        axes, channels = self._axes(problem), self._pixel_channels(problem)
        spec = TensorSpec(staged.dtype, (staged.shape[0], *(axis.taps * axis.block for axis in axes), channels))
        if all(axis.block == 1 for axis in axes[:-1]):
            return staged.recast(spec), None
        spread = script.scratch(spec, Role.W)
        shape = (*staged.shape[:-1], *(axis.block for axis in axes), channels)
        blocked = _interleaved(staged.recast(TensorSpec(staged.dtype, shape)))
        return spread, (blocked, spread.recast(TensorSpec(staged.dtype, blocked.shape)))

    def _copies_in(self, problem: Convolution, spread: View) -> View:
        places = zip(self._axes(problem), problem.w_size, strict=True)
        window = [_ALL, *(slice(axis.shift, axis.shift + taps) for axis, taps in places), slice(problem.channels)]
        copies = spread[window].split(0, self._copies)
        step = copies.strides[0] + problem.stride[-1] * copies.strides[-2]
        return replace(copies, strides=(step, *copies.strides[1:]))

    def __str__(self) -> str:
        return f"space-to-depth {'x'.join(map(str, self.outputs))}"


def supports_space_to_depth(problem: Convolution) -> bool:
    return (
        problem.dtype.is_real_float
        and problem.groups == 1
        and not problem.residual
        and max(problem.dilation) == 1
        and (problem.direction is Direction.FORWARD or not problem.has_epilogue)
    )


def _interleaved(view: View) -> View:
    """Reorders (outer, blocks per axis, pixels per axis, channels), to put each axis's pixels after its blocks."""
    rank = (len(view.shape) - 2) // 2
    for axis in range(rank):
        view = view.move(1 + rank + axis, 2 + 2 * axis)
    return view


def _copy_all(script: Script, whole: View, pairs: Sequence[tuple[View, View]]) -> None:
    """Copies each (target, source) pair. Any part of `whole` that the targets do not cover becomes zero."""
    if sum(math.prod(target.shape) for target, _ in pairs) < math.prod(whole.shape):
        script.zero(whole)
    for target, source in pairs:
        script.copy(target, source)
