"""Solves a problem in pieces, when the library or the workspace cannot take it whole."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Convolution, Direction, Role, Softmax
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.tiles import largest_tile, tiles
from convserve.server.engines.views import View, channels_first


@dataclass(frozen=True)
class Split:
    """Solves a convolution with no epilogue in tiles. Each tile is copied through the workspace."""

    # A tile's size in y: the batch, then the spatial axes.
    tile: Sequence[int]

    def write(self, problem: Convolution, script: Script) -> None:
        def window(view: View, part: Sequence[slice]) -> View:
            return channels_first(view, problem.data_storage)[(part[0], slice(None), *part[1:])]

        given = dict(zip(roles(problem), script.operands, strict=True))
        largest = largest_tile(problem, tuple(self.tile))
        x_space, y_space = script.scratch(largest.spec(Role.X)), script.scratch(largest.spec(Role.Y))
        w = given[Role.W]
        if problem.direction is Direction.WGRAD:
            w = script.scratch(problem.output)
            total = script.scratch(TensorSpec(problem.out_dtype.accumulator, w.shape))
            script.zero(total)
        elif problem.direction is Direction.DGRAD:
            script.zero(given[Role.X])

        for tile in tiles(problem, tuple(self.tile)):
            x, y = x_space.recast(tile.problem.spec(Role.X)), y_space.recast(tile.problem.spec(Role.Y))
            x_part, y_part = window(given[Role.X], tile.x_window), window(given[Role.Y], tile.y_window)
            x_staged, y_staged = window(x, tile.x_local), channels_first(y, problem.data_storage)
            if problem.direction is not Direction.DGRAD:
                if tile.has_margins:
                    script.zero(x)
                script.copy(x_staged, x_part)
            if problem.direction is not Direction.FORWARD:
                script.copy(y_staged, y_part)
            staged = {Role.X: x, Role.W: w, Role.Y: y}
            script.solve(tile.problem, [staged[role] for role in roles(problem)])
            if problem.direction is Direction.FORWARD:
                script.copy(y_part, y_staged)
            elif problem.direction is Direction.DGRAD:
                script.copy(x_part, x_staged)
            else:
                script.copy(total, w, addend=total)

        if problem.direction is Direction.WGRAD:
            script.copy(given[Role.W], total)

    def __str__(self) -> str:
        return f"tiles of {'x'.join(map(str, self.tile))}"


@dataclass(frozen=True)
class SplitSoftmax:
    """Solves a softmax in pieces of whole rows. Each piece is copied through the workspace."""

    outer: int
    inner: int

    def write(self, problem: Softmax, script: Script) -> None:
        x, y = script.operands
        largest = replace(problem, outer=self.outer, inner=self.inner).output
        spaces = script.scratch(largest), script.scratch(largest)
        starts = itertools.product(range(0, problem.outer, self.outer), range(0, problem.inner, self.inner))
        for outer, inner in starts:
            window = (slice(outer, outer + self.outer), slice(None), slice(inner, inner + self.inner))
            piece = replace(problem, outer=x[window].shape[0], inner=x[window].shape[2])
            source, result = (space.recast(piece.output) for space in spaces)
            script.copy(source, x[window])
            script.solve(piece, (source, result))
            script.copy(y[window], result)

    def __str__(self) -> str:
        return f"pieces of {self.outer}x{self.inner} rows"
