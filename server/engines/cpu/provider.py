"""The kernel provider that runs anywhere: convolutions and softmax in NumPy."""

import math
from collections.abc import Iterator

import numpy as np

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Direction, Problem, Softmax, StorageOrder
from convserve.server.engines.base import Candidate, Plan, Recipe
from convserve.server.engines.cpu import clipped
from convserve.server.engines.cpu.algorithms import COST_PER_SECOND, Algorithm, Im2col, Taps
from convserve.server.engines.cpu.blocked import BlockedPlan, cost, workspace_bytes
from convserve.server.engines.cpu.fft import Fft
from convserve.server.engines.cpu.softmax import SoftmaxPlan, rows_per_block
from convserve.server.engines.cpu.threads import thread_count
from convserve.server.engines.provider import KernelProvider
from convserve.server.engines.tiles import MAX_TILES, count_tiles, fit_tile, largest_tile, smallest_efficient_tile

_ALGORITHMS: dict[str, Algorithm] = {"im2col": Im2col(), "taps": Taps(), "fft": Fft()}
_CLIPPED = {"algorithm": "clipped"}

# A float32 sum of like-signed terms drifts, so a block of wgrad sums only this many; blocks add up in float64.
_MAX_BLOCK_SUM = 2**15
# A narrower matrix product spends its time on reading the filter.
_MIN_COLUMNS = 128
# The cheapest candidates are also offered on threads, if each thread would work for longer than it takes to wake.
_THREADED_CANDIDATES = 3
_MIN_COST_PER_THREAD = 10**7


class NumpyProvider(KernelProvider):
    name = "cpu"

    def __init__(self) -> None:
        self.versions = {"numpy": np.__version__}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if isinstance(problem, Softmax):
            return [Candidate("softmax", {"rows": rows_per_block(problem, workspace_limit)})]
        if not _is_native(problem):
            return []
        costs = {
            (name, tile): cost(problem, algorithm, tile)
            for name, algorithm in _ALGORITHMS.items()
            for tile in _tile_sizes(problem, algorithm, workspace_limit)
        }
        # The first candidate is never threaded, so that a deterministic choice does not depend on the thread count.
        listed: dict[tuple[str, Shape, int], float] = {}
        for place, (name, tile) in enumerate(sorted(costs, key=costs.__getitem__)):
            listed[name, tile, 1] = seconds = costs[name, tile] / COST_PER_SECOND
            if place < _THREADED_CANDIDATES and (shared := _threaded_tile(problem, name, tile, workspace_limit)):
                listed.setdefault((name, *shared), seconds)
        candidates = [_candidate(*each, seconds) for each, seconds in listed.items()]
        if clipped.is_applicable(problem):
            candidates.append(Candidate("clipped taps", _CLIPPED, estimate=clipped.cost(problem) / COST_PER_SECOND))
        return candidates

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if isinstance(problem, Softmax):
            return SoftmaxPlan(problem, recipe["rows"])
        if recipe == _CLIPPED:
            return clipped.ClippedPlan(problem)
        return BlockedPlan(problem, _ALGORITHMS[recipe["algorithm"]], tuple(recipe["tile"]), recipe.get("threads", 1))


def _is_native(problem: Convolution) -> bool:
    return (
        problem.dtype.is_real_float
        and problem.out_dtype is problem.dtype
        and not (problem.flip or problem.residual)
        and (problem.direction is Direction.FORWARD or not problem.has_epilogue)
    )


def _candidate(name: str, tile: Shape, threads: int, seconds: float) -> Candidate:
    label = f"{name} in blocks of {'x'.join(map(str, tile))}"
    recipe: Recipe = {"algorithm": name, "tile": tile}
    if threads > 1:
        label += f" on {threads} threads"
        recipe = {**recipe, "threads": threads}
    return Candidate(label, recipe, _ALGORITHMS[name].notes, estimate=seconds)


def _threaded_tile(problem: Convolution, name: str, tile: Shape, workspace_limit: int) -> tuple[Shape, int] | None:
    """Shrinks a tile until threads can share its blocks evenly. Returns it and the thread count, or None for one."""
    algorithm = _ALGORITHMS[name]
    threads = min(thread_count(), int(cost(problem, algorithm, tile) // _MIN_COST_PER_THREAD))
    if threads < 2:
        return None
    rounds = -(-problem.batch // (tile[0] * threads))
    size = [-(-problem.batch // (rounds * threads)), *tile[1:]]
    for axis, min_size in enumerate(smallest_efficient_tile(problem)):
        pieces = -(-threads // count_tiles(problem, tuple(size)))
        size[axis] = max(-(-size[axis] // pieces), min(min_size, size[axis]))
    tile = tuple(size)
    blocks = count_tiles(problem, tile)
    threads = min(threads, blocks, workspace_limit // workspace_bytes(algorithm, largest_tile(problem, tile)))
    return (tile, threads) if threads > 1 and blocks <= MAX_TILES else None


def _tile_sizes(problem: Convolution, algorithm: Algorithm, workspace_limit: int) -> Iterator[Shape]:
    max_sum = problem.reduction_length
    if problem.direction is Direction.WGRAD and not algorithm.notes:
        max_sum = max(_MAX_BLOCK_SUM, 4 * max_sum // MAX_TILES)

    def within(limit: int) -> Shape | None:
        return fit_tile(
            problem, lambda block: block.reduction_length <= max_sum and workspace_bytes(algorithm, block) <= limit
        )

    min_bytes, efficient_bytes = (
        workspace_bytes(algorithm, largest_tile(problem, size))
        for size in ((1,) * (1 + problem.rank), smallest_efficient_tile(problem))
    )
    for extra in algorithm.block_bytes:
        # A tile over the limit is listed anyway, so that the error can say which limit would be enough.
        limit = max(min(workspace_limit, 2 * efficient_bytes + extra), min_bytes)
        while (tile := within(limit)) is None and limit < 2**80:
            limit *= 2
        if tile:
            yield tile
            # One channels-first sample is already a matrix, whereas several must be staged.
            single = (1, *tile[1:])
            is_wide = math.prod(single) >= _MIN_COLUMNS and count_tiles(problem, single) <= MAX_TILES
            if is_wide and problem.data_storage is StorageOrder.CHANNELS_FIRST and not algorithm.notes:
                yield single
