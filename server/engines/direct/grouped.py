"""The tilings of `grouped.cu`, for channels-last layers that are depthwise or have few channels in a group."""

import math

from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import (
    MAX_WINDOW,
    Axis,
    Gpu,
    Instance,
    Launch,
    Tiling,
    axes_of,
    can_unroll,
    cost_of,
    fitting_lanes,
    group_sizes,
    source_lanes,
    source_of,
)

_BLOCK = 128
# The rows, columns and channels of results that one thread computes.
_TILINGS = (
    *((1, 1, 2), (1, 2, 2), (2, 4, 2), (4, 4, 2), (1, 7, 2), (2, 7, 2), (4, 7, 2)),
    *((2, 2, 4), (1, 4, 4), (2, 4, 4), (4, 4, 4), (1, 7, 4), (2, 7, 4)),
    *((1, 1, 8), (1, 2, 8), (2, 2, 8), (1, 4, 8), (1, 8, 8)),
)
# Tensor cores win on a dense layer with more terms in a sum, and on a group with more channels.
_MAX_DENSE_TERMS, _MAX_GROUP_SOURCES = 49, 8
_MAX_SUMS, _MAX_ROW_VALUES = 64, 160


def tilings(problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
    sources, results = group_sizes(problem)
    is_thin = sources <= _MAX_GROUP_SOURCES if problem.groups > 1 else problem.reduction_length <= _MAX_DENSE_TERMS
    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    if problem.direction is Direction.WGRAD or not (is_last and is_thin and problem.groups * results > 1):
        return {}
    found: dict[Tiling, float] = {}
    for rows, columns, most in _TILINGS:
        lanes = fitting_lanes(problem, most)
        z, y, x = axes = axes_of(problem, (1, rows, columns))
        loaded = source_lanes(problem, lanes, sources)
        fits = (
            z.tile * y.tile * x.tile * lanes <= _MAX_SUMS
            and x.loads * loaded * problem.dtype.itemsize <= 4 * _MAX_ROW_VALUES
            and max(z.window, y.window, x.window) <= MAX_WINDOW
            and can_unroll((), x, lanes * sources * z.tile * y.tile)
        )
        if fits:
            filters = (
                sources * x.taps * (z.taps * y.taps if _is_unrolled(problem, axes, lanes) else z.products * y.products)
            )
            loads = z.loads * y.loads * x.loads * (loaded + 4) + (filters + z.tile * y.tile * x.tile) * (lanes + 2)
            found[y.tile, x.tile, lanes] = cost_of(
                _threads(problem, axes, lanes), 40 + loads + _products(problem, axes, lanes), gpu
            )
    return found


def notes(problem: Convolution, tiling: Tiling) -> frozenset[Note]:
    return frozenset()


def instance(problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
    rows, columns, lanes = tiling
    axes = axes_of(problem, (1, rows, columns))
    constants = {"BLOCK": _BLOCK, "LANES": lanes, "IS_UNROLLED": _is_unrolled(problem, axes, lanes)}
    launch = Launch("convolve", -(-_threads(problem, axes, lanes) // _BLOCK), _BLOCK)
    weights = problem.spec(Role.W).size
    return Instance(source_of(["direct/grouped.cu"], problem, axes, constants), (launch,), arranged_weights=weights)


def _is_unrolled(problem: Convolution, axes: list[Axis], lanes: int) -> bool:
    return can_unroll(axes[:2], axes[2], lanes * group_sizes(problem)[0])


def _products(problem: Convolution, axes: list[Axis], lanes: int) -> int:
    return lanes * group_sizes(problem)[0] * math.prod(axis.products for axis in axes)


def _threads(problem: Convolution, axes: list[Axis], lanes: int) -> int:
    return problem.batch * problem.groups * group_sizes(problem)[1] // lanes * math.prod(axis.tiles for axis in axes)
