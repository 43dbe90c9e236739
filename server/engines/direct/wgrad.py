"""The tilings of `wgrad.cu`, for filters that are small beside the data, as in depthwise and first layers."""

import itertools
import math
from typing import NamedTuple

from convserve.core.problem import Convolution, Direction, StorageOrder
from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import (
    MAX_UNROLLED_PRODUCTS,
    MAX_WINDOW,
    Axis,
    Gpu,
    Instance,
    Launch,
    Tiling,
    adding_splits,
    axes_of,
    cost_of,
    fitting_lanes,
    source_lanes,
    source_of,
)

_BLOCK = 128
# The rows and columns of dy that a thread takes at once; and its filters, and the most sums that it keeps.
_TILES = ((1, 4), (1, 7), (1, 8), (2, 4), (2, 7), (4, 4), (4, 7), (7, 2))
_LANES = ((2, 30), (2, 100), (4, 60), (4, 112), (8, 80))
# Tensor cores win on a group with more channels.
_MAX_GROUP_CHANNELS, _MAX_DENSE_CHANNELS = 8, 4
# An FFT wins long before a filter has this many taps.
_MAX_TAPS = 4096
_MAX_WIDTH = 16
_REGISTERS_PER_PROCESSOR, _MAX_REGISTERS = 2**16, 200
_MIN_RESIDENT, _MAX_RESIDENT = 2, 8


class _Division(NamedTuple):
    """How the filter and the tiles of dy are divided among the threads."""

    # With the taps of one part.
    axes: list[Axis]
    channels: int
    sums: int
    parts: int
    # A block's parts.
    width: int
    splits: int
    # The tiles of each thread.
    rounds: int
    registers: float
    # The blocks on one processor.
    resident: int


def tilings(problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
    is_thin = problem.group_channels <= (_MAX_GROUP_CHANNELS if problem.groups > 1 else _MAX_DENSE_CHANNELS)
    if problem.direction is not Direction.WGRAD or not is_thin or math.prod(problem.w_size) > _MAX_TAPS:
        return {}
    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    found: dict[Tiling, float] = {}
    for tile, (most, max_sums) in itertools.product(_TILES, _LANES):
        lanes = fitting_lanes(problem, most if is_last else min(most, problem.group_filters))
        division = _divide(problem, (*tile, lanes, max_sums), gpu)
        z, y, x = division.axes
        products, window = division.sums * y.tile * x.tile, max(z.taps * y.window, x.window)
        if products > MAX_UNROLLED_PRODUCTS or division.registers > _MAX_REGISTERS or window > MAX_WINDOW:
            continue
        # The fewer neighbours a load has in its warp, the more cache lines the warp touches.
        load = 4 + (0 if is_last and lanes > 1 else x.step * problem.dtype.itemsize / 4)
        loads = z.taps * y.loads * x.loads * (source_lanes(problem, lanes, division.channels) + load)
        instructions = division.rounds * (40 + products + loads + y.tile * x.tile * (lanes + load)) + 5 * division.sums
        threads = division.parts * division.splits * (_BLOCK // division.width)
        found[y.tile, x.tile, lanes, division.sums] = cost_of(threads, instructions, gpu)
    return found


def notes(problem: Convolution, tiling: Tiling) -> frozenset[Note]:
    return frozenset()


def instance(problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
    axes, channels, _, parts, width, splits, *_, resident = _divide(problem, tiling, gpu)
    block, weights = _BLOCK // width * width, problem.output.size
    constants, adding = adding_splits(weights, splits)
    constants |= {
        "BLOCK": block,
        "BLOCKS_PER_PROCESSOR": resident,
        "LANES": tiling[2],
        "PART_CHANNELS": channels,
        "WIDTH": width,
        **{f"FILTER_{name}": taps for name, taps in zip("ZYX", (1, 1, *problem.w_size)[-3:], strict=True)},
    }
    launches = Launch("sum_parts", parts // width * splits, block), adding
    scratch_bytes = splits * weights * problem.dtype.accumulator.itemsize
    return Instance(
        source_of(["direct/splits.cu", "direct/wgrad.cu"], problem, axes, constants), launches, scratch_bytes
    )


def _divide(problem: Convolution, tiling: Tiling, gpu: Gpu) -> _Division:
    rows, columns, lanes, max_sums = tiling
    z, y, x = axes_of(problem, (1, rows, columns))
    # Lanes that span groups load all their channels as one vector.
    channels = problem.group_channels if lanes > problem.group_filters else 1
    x = x._replace(taps=_largest_divisor(x.taps, min(max_sums // (lanes * channels), MAX_WINDOW // 2)))
    channels = max(channels, _largest_divisor(problem.group_channels, max_sums // (lanes * x.taps)))
    y = y._replace(taps=_largest_divisor(y.taps, max_sums // (lanes * channels * x.taps)))
    z = z._replace(taps=_largest_divisor(z.taps, max_sums // (lanes * channels * x.taps * y.taps)))
    sums = lanes * channels * x.taps * y.taps * z.taps

    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    parts, width = problem.output.size // sums, _largest_divisor(problem.filters // lanes, _MAX_WIDTH if is_last else 1)
    # All blocks must run at once, or the last few would double the time. How many can depends on their registers.
    values = 1.25 * sums + lanes * y.tile * x.tile + x.loads * source_lanes(problem, lanes, channels)
    registers = 30 + values * problem.dtype.accumulator.itemsize / 4
    resident = min(max(int(_REGISTERS_PER_PROCESSOR / registers) // _BLOCK, _MIN_RESIDENT), _MAX_RESIDENT)
    turns = -(-problem.batch * z.tiles * y.tiles * x.tiles // (_BLOCK // width))
    rounds = -(-turns // max(gpu.processors * resident // (parts // width), 1))
    return _Division([z, y, x], channels, sums, parts, width, -(-turns // rounds), rounds, registers, resident)


def _largest_divisor(number: int, most: int) -> int:
    return next((each for each in range(min(number, most), 1, -1) if number % each == 0), 1)
