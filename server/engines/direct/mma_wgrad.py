"""The tilings of `mma_wgrad.cu`, for wgrad on tensor cores."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction
from convserve.server.engines.base import Note
from convserve.server.engines.direct import fragments
from convserve.server.engines.direct.fragments import CHUNK_BYTES, WARP, Box, Load
from convserve.server.engines.direct.template import (
    MAX_WINDOW,
    Axis,
    Gpu,
    Instance,
    Launch,
    Tiling,
    adding_splits,
    axes_of,
    source_of,
)

_FRAGMENT_ROWS = 16
_MIN_WARPS, _MAX_WARPS = 4, 16
_MAX_UNROLLED_PRODUCTS = 480


class _Tiling(NamedTuple):
    # Of dy, in a tile.
    rows: int
    filter_fragments: int
    term_fragments: int
    filter_warps: int
    # The channels of a part.
    slab: int
    sharers: int
    stages: int
    box_samples: int
    box_rows: int
    box_columns: int


class _Block(NamedTuple):
    axes: list[Axis]
    box: Box
    threads: int
    parts: int
    splits: int
    rounds: int
    # By each thread in a round.
    fetches: int
    # The source's and dy's.
    pitches: tuple[int, int]
    shared_bytes: int
    resident: int
    # Of each thread.
    sums: int


def tilings(problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
    chunk, gathers = fragments.chunk_of(problem), fragments.is_gathered(problem)
    if problem.direction is not Direction.WGRAD or not fragments.takes(problem, gpu):
        return {}
    if problem.group_filters % chunk or (gathers and not fragments.can_gather(problem)):
        return {}
    found: dict[_Tiling, float] = {}

    def add(shape: _Tiling, sharers: int, turns: int, stages: int) -> bool:
        axes = tuple(axes_of(problem, (1, shape.rows, 1)))
        box = fragments.best_box(problem.batch, axes, 2 * chunk * sharers * turns, True)
        tiling = _Tiling(*shape[:5], sharers, stages, *box)
        block = _block(problem, tiling, gpu)
        if fits := block.resident > 0 and _MIN_WARPS <= block.threads // WARP <= _MAX_WARPS:
            found[tiling] = _cycles(problem, tiling, block, gpu)
        return fits

    for shape in _shapes(problem):
        add(shape, shape.sharers, 2, 2) or add(shape, shape.sharers, 1, 2)
    for shape in sorted(found, key=found.__getitem__)[: fragments.VARIED_TILINGS]:
        for sharers, turns, stages in itertools.product((1, 2), (1, 2, 4), (2, 3)):
            add(shape, shape.sharers * sharers, turns, stages)
    return {tiling: fragments.cost_of(problem, cycles, gpu) for tiling, cycles in found.items()}


def notes(problem: Convolution, tiling: Tiling) -> frozenset[Note]:
    """Past the edge of dy, a box multiplies x by zeros."""
    return fragments.arithmetic_notes(problem) | {Note.ZERO_TAPS}


def instance(problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
    given = _Tiling(*tiling)
    block = _block(problem, given, gpu)
    weights = block.parts * block.sums * block.threads // given.sharers
    constants, adding = adding_splits(weights, block.splits)
    constants |= {
        "BLOCK": block.threads,
        "BLOCKS_PER_PROCESSOR": max(block.resident, 1),
        "IS_GATHERED": fragments.is_gathered(problem),
        "FILTER_FRAGMENTS": given.filter_fragments,
        "TERM_FRAGMENTS": given.term_fragments,
        "FILTER_WARPS": given.filter_warps,
        "SLAB": given.slab,
        "SHARERS": given.sharers,
        "STAGES": given.stages,
        "SOURCE_PITCH": block.pitches[0],
        "RESULT_PITCH": block.pitches[1],
        "SHARED_BYTES": block.shared_bytes,
        **block.box.constants,
    }
    source = source_of([*fragments.FILES, "direct/splits.cu", "direct/mma_wgrad.cu"], problem, block.axes, constants)
    summing = Launch("sum_parts", block.parts * block.splits, block.threads, block.shared_bytes)
    return Instance(source, (summing, adding), block.splits * weights * DType.FLOAT32.itemsize)


def _shapes(problem: Convolution) -> Iterator[_Tiling]:
    """The ways to divide the filter, with as few sharers as a block needs, whatever the stages and the box."""
    channels, filter_fragments = problem.group_channels, -(-problem.group_filters // _FRAGMENT_ROWS)
    gathers = fragments.is_gathered(problem)
    for rows, own, filter_warps, slab, terms in itertools.product(
        sorted({axes_of(problem, (1, rows, 1))[1].tile for rows in (4, 7, 8)}),
        sorted({min(filter_fragments, each) for each in (1, 2, 4)}),
        (1, 2, 4),
        [channels] if gathers else sorted({min(channels, each) for each in (16, 32, 64, 128)}),
        (1, 2, 3, 4),
    ):
        term_fragments = -(-_terms(problem, slab) // _FRAGMENT_ROWS)
        term_warps = -(-term_fragments // terms)
        is_filled = own * (filter_warps - 1) < filter_fragments and -(-term_fragments // term_warps) == terms
        if is_filled and 8 * own * terms * (1 if gathers else (1, *problem.w_size)[-2]) <= fragments.MAX_SUMS:
            sharers = 1 << (-(-_MIN_WARPS // (filter_warps * term_warps)) - 1).bit_length()
            yield _Tiling(rows, own, terms, filter_warps, slab, sharers, 0, 0, 0, 0)


def _terms(problem: Convolution, slab: int) -> int:
    return slab * (math.prod(problem.w_size) if fragments.is_gathered(problem) else problem.w_size[-1])


def _pitch(channels: int, itemsize: int) -> int:
    """Eight pixels of 16 bytes, or in float32 four of 32, must lie in different banks."""
    unit = CHUNK_BYTES * itemsize // 2
    return (-(-channels * itemsize // unit) | 1) * unit


def _block(problem: Convolution, tiling: _Tiling, gpu: Gpu) -> _Block:
    z, y, x = axes = axes_of(problem, (1, tiling.rows, 1))
    box, itemsize, gathers = Box(*tiling[-3:]), problem.dtype.itemsize, fragments.is_gathered(problem)
    term_warps = -(-_terms(problem, tiling.slab) // (_FRAGMENT_ROWS * tiling.term_fragments))
    threads = WARP * tiling.filter_warps * term_warps * tiling.sharers
    filters = tiling.filter_warps * tiling.filter_fragments * _FRAGMENT_ROWS
    pitches = _pitch(tiling.slab, itemsize), _pitch(filters, itemsize)
    taps, is_split = 1 if gathers else y.taps, problem.dtype is DType.FLOAT32
    sums = taps * tiling.filter_fragments * tiling.term_fragments * 8
    parts = problem.groups * -(-problem.group_filters // filters)
    shared_bytes = tiling.stages * math.prod(box) * y.tile * pitches[1]
    chunk = fragments.chunk_of(problem)
    fetches = box.fetches(Axis(tile=y.tile), Axis(), 1, filters // chunk, threads)
    if gathers:
        shared_bytes += box.pixels(y, x) * z.window * tiling.slab * itemsize + CHUNK_BYTES
        gathered = box.fetches(y, x, z.window, tiling.slab, threads)
    else:
        shared_bytes += tiling.stages * box.pixels(y, x, True) * pitches[0]
        fetches, gathered = fetches + box.fetches(y, x, 1, tiling.slab // chunk, threads), 0
        parts *= -(-problem.group_channels // tiling.slab) * z.taps
    shared_bytes = max(shared_bytes, (tiling.sharers > 1) * sums * 4 * threads // tiling.sharers)
    operands = 4 * (min(taps, y.tile) * tiling.filter_fragments + tiling.term_fragments)
    resident = fragments.resident_blocks(threads, 40 + (sums + operands) * (1 + is_split) + gathered, shared_bytes, gpu)
    resident *= (
        sums * (1 + is_split) <= fragments.MAX_SUMS
        and fetches + gathered <= fragments.MAX_FETCHES
        and y.window <= MAX_WINDOW
        and parts * sums * threads <= fragments.MAX_COUNT
        and y.tile * sums // 4 * (1 + 2 * is_split) <= _MAX_UNROLLED_PRODUCTS
    )
    # All blocks must run at once, or the last few would double the time.
    boxes = box.needed(problem.batch, axes)
    rounds = -(-boxes // max(gpu.processors * resident // parts, 1))
    return _Block(
        axes,
        box,
        threads,
        parts,
        -(-boxes // rounds),
        rounds,
        fetches + gathered,
        pitches,
        shared_bytes,
        resident,
        sums,
    )


def _load(problem: Convolution, tiling: _Tiling, block: _Block) -> Load:
    """Of one round."""
    z, y, x = block.axes
    itemsize, tiles, warps = problem.dtype.itemsize, math.prod(block.box), block.threads // WARP
    steps = warps * tiles * itemsize / (2 * CHUNK_BYTES * tiling.sharers)
    fetched = tiles * y.tile * tiling.filter_warps * tiling.filter_fragments * _FRAGMENT_ROWS * itemsize
    source, rows, other = block.box.pixels(y, x) * tiling.slab * itemsize, float(y.loads), 0.0
    if fragments.is_gathered(problem):
        source, rows = source * z.window, y.tile * 4 / itemsize
        other = steps * tiling.term_fragments * (10 + 14 * y.tile)
    shared = steps * 4 * (rows * tiling.term_fragments + y.tile * tiling.filter_fragments)
    other += shared * (4 if itemsize == 4 else 0.25) + warps * (80 + 8 * block.fetches)
    products = steps * y.tile * block.sums / 4 * (3 if itemsize == 4 else 1)
    return Load(1.6 * products, 0.75 * shared + (fetched + source) / 170, (fetched + source) / 45, other / 2.8)


def _cycles(problem: Convolution, tiling: _Tiling, block: _Block, gpu: Gpu) -> float:
    load, turns = _load(problem, tiling, block), -(-block.parts * block.splits // gpu.processors)
    adding = turns * block.sums * block.threads / tiling.sharers / 2.1 + 350 * tiling.sharers
    waiting = block.rounds * (400 / tiling.stages + 1.4 * sum(load) * WARP / block.threads) + load.l2_cache
    return turns * block.rounds * load.cycles + -(-turns // block.resident) * waiting + adding
