"""The tilings of `mma.cu`, for forward and dgrad on tensor cores."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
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
    axes_of,
    group_sizes,
    source_of,
)

_OCTET, _OCTET_BYTES, _OFFSET_BYTES = 8, 256, 4
# The rows and columns of a tile, and the warps across a box's tiles and across a pixel's results.
_TILES = ((1, 1), (2, 1), (4, 1), (7, 1), (8, 1), (1, 2), (1, 4))
_WARPS = ((4, 1), (8, 1), (2, 2), (4, 2), (1, 4))
# A longer sum would fail the check on three TF32 products.
_MAX_FLOAT32_TERMS = 4096
_MAX_UNROLLED_PRODUCTS, _MAX_UNROLLED_TAPS, _MAX_UNROLLED_GATHERS = 320, 32, 16


class _Tiling(NamedTuple):
    # A tile of results.
    planes: int
    rows: int
    columns: int
    merged: int
    octets: int
    tile_warps: int
    result_warps: int
    # The depth of a slab, in matrix products.
    steps: int
    stages: int
    box_samples: int
    box_rows: int
    box_columns: int


class _Block(NamedTuple):
    axes: tuple[Axis, ...]
    box: Box
    threads: int
    blocks: int
    rounds: int
    # Of the source, by each thread in a round.
    fetches: int
    pitch: int
    source_bytes: int
    slice_bytes: int
    # The slices of one block.
    slices: int
    shared_bytes: int
    resident: int
    # A warp's matrix products at one tap along x and one step.
    products: int
    sums: int


def tilings(problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
    if problem.direction is Direction.WGRAD or not fragments.takes(problem, gpu):
        return {}
    gathers = fragments.is_gathered(problem)
    if gathers and not (fragments.can_gather(problem) and all(axis.up == 1 for axis in axes_of(problem, (1, 1, 1)))):
        return {}
    taps = math.prod(-(-axis.taps // axis.up) for axis in axes_of(problem, (1, 1, 1)))
    if problem.dtype is DType.FLOAT32 and group_sizes(problem)[0] * taps > _MAX_FLOAT32_TERMS:
        return {}
    terms = group_sizes(problem)[0] * (math.prod(problem.w_size) if gathers else 1)
    all_steps = -(-terms // (2 * fragments.chunk_of(problem)))
    found: dict[_Tiling, float] = {}

    def add(tiling: _Tiling) -> bool:
        block = _block(problem, tiling, gpu)
        if fits := block.resident > 0 and tiling.stages <= block.rounds:
            found[tiling] = _cycles(problem, tiling, block, gpu)
        return fits

    for tiling in _shapes(problem):
        trials = [(all_steps, 1)] if gathers else [(min(all_steps, 2), 2), (1, 2), (1, 1)]
        any(add(tiling._replace(steps=steps, stages=stages)) for steps, stages in trials)
    for tiling in [] if gathers else sorted(found, key=found.__getitem__)[: fragments.VARIED_TILINGS]:
        for steps, stages in itertools.product((1, 2, 4), (1, 2, 3)):
            add(tiling._replace(steps=min(all_steps, steps), stages=stages))
    return {tiling: fragments.cost_of(problem, cycles, gpu) for tiling, cycles in found.items()}


def notes(problem: Convolution, tiling: Tiling) -> frozenset[Note]:
    return fragments.arithmetic_notes(problem) | frozenset([Note.ZERO_TAPS] if _Tiling(*tiling).merged > 1 else [])


def instance(problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
    given = _Tiling(*tiling)
    block, gathers = _block(problem, given, gpu), fragments.is_gathered(problem)
    x = block.axes[2]
    per_step = block.products * (1 if gathers else x.taps) * given.planes
    constants = {
        "BLOCK": block.threads,
        "BLOCKS_PER_PROCESSOR": max(block.resident, 1),
        "IS_GATHERED": gathers,
        "MERGED": given.merged,
        "OCTETS": given.octets,
        "TILE_WARPS": given.tile_warps,
        "RESULT_WARPS": given.result_warps,
        "SLAB": given.steps * 2 * fragments.chunk_of(problem),
        "STAGES": given.stages,
        "SOURCE_PITCH": block.pitch,
        "SHARED_BYTES": block.shared_bytes,
        "UNROLLS_TAPS": (per_step <= _MAX_UNROLLED_PRODUCTS or x.up > 1) and x.taps <= _MAX_UNROLLED_TAPS,
        "UNROLLS_STEPS": per_step * given.steps <= _MAX_UNROLLED_PRODUCTS
        and gathers * given.steps * given.rows * given.columns <= _MAX_UNROLLED_GATHERS,
        **block.box.constants,
    }
    source = source_of([*fragments.FILES, "direct/mma.cu"], problem, block.axes, constants)
    slices = block.blocks // block.box.needed(problem.batch, block.axes) * block.slices
    launch = Launch("convolve", block.blocks, block.threads, block.shared_bytes)
    return Instance(source, (launch,), arranged_weights=slices * block.slice_bytes // problem.dtype.itemsize)


def _shapes(problem: Convolution) -> Iterator[_Tiling]:
    """The ways to divide the result, whatever the steps and stages."""
    results, gathers, up = group_sizes(problem)[1], fragments.is_gathered(problem), axes_of(problem, (1, 1, 1))[2].up
    can_merge = problem.groups == 1 and not gathers
    mergings = {each + -each % up for each in (2, 4, 8) if can_merge and (each + -each % up) * results <= _OCTET}
    for merged in sorted(mergings or {1}):
        octets = -(-merged * results // _OCTET)
        wanted = itertools.product((1,) if gathers else (1, 2, 4), _TILES)
        tiles = {_axes(problem, (planes, *tile), merged) for planes, tile in wanted}
        for axes, own in itertools.product(sorted(tiles), sorted({min(octets, each) for each in (2, 4, 8)})):
            z, y, x = axes[:3]
            for tile_warps, result_warps in _WARPS if 4 * own * z.tile * y.tile * x.tile <= fragments.MAX_SUMS else ():
                if own * (result_warps - 1) < octets:
                    box = fragments.best_box(problem.batch, axes, 16 * tile_warps, False)
                    yield _Tiling(z.tile, y.tile, x.tile, merged, own, tile_warps, result_warps, 0, 0, *box)


@lru_cache(maxsize=256)
def _axes(problem: Convolution, tile: Tiling, merged: int) -> tuple[Axis, ...]:
    """The last is x before its results were merged."""
    z, y, x = axes_of(problem, tile)
    if merged == 1:
        return z, y, x, x
    given = x._replace(tile=merged)
    return (
        z,
        y,
        Axis(x.source, given.tiles, given.window, given.step, before=-given.first, tile=min(tile[2], given.tiles)),
        given,
    )


def _block(problem: Convolution, tiling: _Tiling, gpu: Gpu) -> _Block:
    axes, box = _axes(problem, tiling[:3], tiling.merged), Box(*tiling[-3:])
    z, y, x = axes[:3]
    (sources, results), itemsize = group_sizes(problem), problem.dtype.itemsize
    threads, octets = WARP * tiling.tile_warps * tiling.result_warps, tiling.octets * tiling.result_warps
    pitch, is_split = (2 * tiling.steps + 1) * CHUNK_BYTES, problem.dtype is DType.FLOAT32
    if fragments.is_gathered(problem):
        nbytes = box.pixels(y, x) * z.window * sources * itemsize
        source_bytes = nbytes + -nbytes % CHUNK_BYTES + tiling.steps * 2 * fragments.chunk_of(problem) * _OFFSET_BYTES
        taps, rounds, slices, fetches = 1, 1, 1, box.fetches(y, x, z.window, sources, threads)
        products, weights, fits = y.tile * x.tile * tiling.octets, tiling.octets, True
    else:
        slabs = -(-sources * itemsize // (2 * CHUNK_BYTES * tiling.steps))
        source_bytes, taps = box.pixels(y, x, True) * pitch, y.taps * x.taps
        rounds, slices, fetches = slabs * z.window, slabs * z.taps, box.fetches(y, x, 1, 2 * tiling.steps, threads)
        products, weights = y.products * x.tile // x.up * tiling.octets, y.taps * tiling.octets
        unrolled = products * z.tile * (x.taps if x.up > 1 else 1)
        fits = max(y.window, x.window) <= MAX_WINDOW and unrolled <= 2 * _MAX_UNROLLED_PRODUCTS
    slice_bytes = taps * tiling.steps * octets * _OCTET_BYTES
    shared_bytes = tiling.stages * (source_bytes + z.tile * slice_bytes)
    sums = z.tile * y.tile * x.tile * tiling.octets * 4 * (1 + is_split)
    resident = fragments.resident_blocks(threads, 40 + sums + 2 * weights * (1 + is_split), shared_bytes, gpu)
    parts = problem.groups * -(-tiling.merged * results // (_OCTET * octets))
    blocks = box.needed(problem.batch, axes) * parts
    fits &= max(blocks, parts * slices * slice_bytes) <= fragments.MAX_COUNT
    resident *= fits and sums <= fragments.MAX_SUMS and fetches <= fragments.MAX_FETCHES
    return _Block(
        axes,
        box,
        threads,
        blocks,
        rounds,
        fetches,
        pitch,
        source_bytes,
        slice_bytes,
        slices,
        shared_bytes,
        resident,
        products * (1 + 2 * is_split),
        sums // (1 + is_split),
    )


def _load(problem: Convolution, tiling: _Tiling, block: _Block) -> Load:
    z, y, x = block.axes[:3]
    warps, itemsize = block.threads // WARP, problem.dtype.itemsize
    slices = block.slices * z.tile / z.up
    if fragments.is_gathered(problem):
        steps, source = slices * tiling.steps * warps, float(block.source_bytes)
        shared = steps * (y.tile * x.tile * 16 / itemsize + 2 * tiling.octets)
        other = warps * (150 + 8 * block.fetches) + steps * (10 + y.tile * x.tile * 18)
    else:
        steps = slices * tiling.steps * x.taps * warps
        source = block.rounds * block.source_bytes * (1 - CHUNK_BYTES / block.pitch)
        shared = steps * (4 * y.loads * x.tile / x.up + 2 * y.taps * tiling.octets)
        other = warps * block.rounds * (40 + 8 * block.fetches) + shared / 3 * (9 if itemsize == 4 else 1)
    fetched = source + slices * block.slice_bytes
    # The thinnest slab takes a quarter of each cache line that it touches.
    l2_bytes_per_cycle = 38 if tiling.steps == 1 and block.rounds > z.window else 86
    other += fetched / 512 + warps * (100 + 3 * block.sums)
    return Load(1.6 * steps * block.products, 0.75 * shared + fetched / 170, fetched / l2_bytes_per_cycle, other / 5)


def _cycles(problem: Convolution, tiling: _Tiling, block: _Block, gpu: Gpu) -> float:
    load, turns = _load(problem, tiling, block), -(-block.blocks // gpu.processors)
    waiting = 1100 + 770 * block.rounds / tiling.stages**2 + 0.7 * sum(load) * WARP / block.threads
    return turns * load.cycles + max(turns / block.resident, 1) * waiting
