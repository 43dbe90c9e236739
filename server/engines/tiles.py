"""Cuts a convolution, along the batch and the spatial axes of y, into unpadded convolutions."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from convserve.core.dtypes import Shape
from convserve.core.halos import ConvAxis
from convserve.core.problem import Convolution, Direction

# With more tiles than this, the work of each is too small to matter beside the cost of starting it.
MAX_TILES = 2**16


@dataclass(frozen=True)
class Tile:
    """One piece of a convolution. Its windows have one slice for the batch and one per spatial axis.

    The tile's x is zero outside `x_local`. In dgrad, the `x_window`s of different tiles do not overlap, and
    dx is zero where none of them reaches.
    """

    problem: Convolution
    y_window: tuple[slice, ...]
    x_window: tuple[slice, ...]
    x_local: tuple[slice, ...]

    @property
    def has_margins(self) -> bool:
        sizes = (self.problem.batch, *self.problem.x_size)
        return any(part.stop - part.start < size for part, size in zip(self.x_local, sizes, strict=True))


class _Piece(NamedTuple):
    y: slice
    x: slice
    local: slice


def whole(problem: Convolution) -> Shape:
    return (problem.batch, *problem.y_size)


def count_tiles(problem: Convolution, size: Shape) -> int:
    return math.prod(-(-total // part) for total, part in zip(whole(problem), size, strict=True))


def largest_tile(problem: Convolution, size: Shape) -> Convolution:
    """A problem at least as large as that of any tile."""
    rows = [min(part + _halo(problem, axis), problem.y_size[axis]) for axis, part in enumerate(size[1:])]
    return _unpadded(problem, (size[0], *rows))


def tiles(problem: Convolution, size: Shape) -> Iterator[Tile]:
    samples = [slice(start, min(start + size[0], problem.batch)) for start in range(0, problem.batch, size[0])]
    batch = [_Piece(part, part, slice(0, part.stop - part.start)) for part in samples]
    spatial = [list(_pieces(problem, axis, part)) for axis, part in enumerate(size[1:])]
    problems: dict[Shape, Convolution] = {}
    for pieces in itertools.product(batch, *spatial):
        y_window, x_window, x_local = zip(*pieces, strict=True)
        extent = tuple(part.stop - part.start for part in y_window)
        if extent not in problems:
            problems[extent] = _unpadded(problem, extent)
        yield Tile(problems[extent], y_window, x_window, x_local)


def smallest_efficient_tile(problem: Convolution) -> Shape:
    """The tile size below which dgrad would spend most of its work on the halo."""
    return (1, *(min(max(_halo(problem, axis), 1), rows) for axis, rows in enumerate(problem.y_size)))


def fit_tile(problem: Convolution, fits: Callable[[Convolution], bool]) -> Shape | None:
    """The largest tile size that fits, cutting the outer axes first."""
    floors = (smallest_efficient_tile(problem), (1,) * (1 + problem.rank))
    floor = next((size for size in floors if fits(largest_tile(problem, size))), None)
    if floor is None:
        return None
    size = list(whole(problem))
    for axis, total in enumerate(whole(problem)):
        fitting, too_large = floor[axis], total + 1
        while too_large - fitting > 1:
            size[axis] = (fitting + too_large) // 2
            if fits(largest_tile(problem, tuple(size))):
                fitting = size[axis]
            else:
                too_large = size[axis]
        pieces = -(-total // fitting)
        size[axis] = -(-total // pieces)
        if fits(largest_tile(problem, tuple(size))):
            break
    return tuple(size) if count_tiles(problem, tuple(size)) <= MAX_TILES else None


def _halo(problem: Convolution, axis: int) -> int:
    """How many earlier rows of dy reach into the rows of dx that a tile owns."""
    return ConvAxis.of(problem, axis).halo if problem.direction is Direction.DGRAD else 0


def _pieces(problem: Convolution, axis: int, rows: int) -> Iterator[_Piece]:
    conv_axis, total = ConvAxis.of(problem, axis), problem.y_size[axis]
    for start in range(0, total, rows):
        first, stop = max(start - _halo(problem, axis), 0), min(start + rows, total)
        x = conv_axis.x_for(range(first, stop))
        low, high = max(conv_axis.window_start(start), 0), min(x.stop, problem.x_size[axis])
        if problem.direction is Direction.DGRAD and stop < total:
            high = min(high, conv_axis.window_start(stop))
        high = max(high, low)
        yield _Piece(slice(first, stop), slice(low, high), slice(low - x.start, high - x.start))


def _unpadded(problem: Convolution, y_extent: Shape) -> Convolution:
    axes = zip(y_extent[1:], problem.stride, problem.span, strict=True)
    return replace(
        problem,
        batch=y_extent[0],
        x_size=tuple((rows - 1) * stride + span for rows, stride, span in axes),
        padding=((0, 0),) * problem.rank,
    )
