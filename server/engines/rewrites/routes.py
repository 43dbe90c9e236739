"""Decides which routes, or chains of rewrites, are worth trying for a problem."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Problem, Role, Softmax, StorageOrder
from convserve.server.engines.base import NO_PURPOSE, Note, Purpose, Traits
from convserve.server.engines.fourier import planes, signal_size
from convserve.server.engines.rewrites.complex_as_real import ComplexAsReal
from convserve.server.engines.rewrites.repack import Repack
from convserve.server.engines.rewrites.script import Rewrite, Script
from convserve.server.engines.rewrites.simple import AddAxis, Epilogue, Residual, Unvector
from convserve.server.engines.rewrites.skip_padding import SkipPadding
from convserve.server.engines.rewrites.space_to_depth import SpaceToDepth, supports_space_to_depth
from convserve.server.engines.rewrites.split import Split, SplitSoftmax
from convserve.server.engines.rewrites.split_tf32 import SplitTf32, may_gain_from_tf32
from convserve.server.engines.tiles import MAX_TILES, count_tiles, fit_tile, whole

# A chain of rewrites, outermost first. The engine solves the problem that the last one leaves.
Route = tuple[Rewrite[Any], ...]

# Tiles larger than this are no faster.
_MAX_TILE_BYTES = 2**30
# float32 holds every integer up to 2**24, and an int8 product is at most 2**14.
_EXACT_IN_FLOAT32 = 2**10
# Tensor-core kernels work on tiles of this many channels, so a layer with fewer wastes the rest.
_FULL_TILE_CHANNELS = 64
_MAX_MERGED_OUTPUTS = 16
_MAX_MERGED_PIXELS = 64
_LARGE_FILTER_TAPS = 256
_MAX_FFT_TILES = 1024


class RewrittenProblem(NamedTuple):
    problem: Any
    workspace_bytes: int = 0
    notes: frozenset[Note] = frozenset()
    # How often the inner problem is solved.
    solves: int = 1
    # The route's own copies and fills, and the bytes that they read and write.
    steps: int = 0
    moved_bytes: int = 0


def tiers(problem: Problem, traits: Traits, workspace_limit: int) -> Iterator[list[Route]]:
    """Yields tiers of routes, the most promising first. A later tier is needed only if all before it fail."""
    if isinstance(problem, Softmax):
        yield _softmax_routes(problem, traits, workspace_limit)
        return
    if (skip := SkipPadding()).is_worthwhile(problem):
        for routes in _convolution_tiers(skip.inner(problem), traits, workspace_limit):
            yield [(skip, *route) for route in routes]
    yield from _convolution_tiers(problem, traits, workspace_limit)


def follow(problem: Problem, route: Route) -> RewrittenProblem:
    """Applies a route. Returns the problem that it leaves, with the route's own workspace, notes and copies."""
    reached = RewrittenProblem(problem)
    for rewrite in route:
        script = Script(reached.problem)
        rewrite.write(reached.problem, script)
        reached = RewrittenProblem(
            script.inner,
            reached.workspace_bytes + script.scratch_bytes + script.filter_bytes,
            reached.notes | script.notes,
            reached.solves * script.solves,
            reached.steps + reached.solves * (len(script.steps) - script.solves),
            reached.moved_bytes + reached.solves * script.moved_bytes,
        )
    return reached


def purposes_of(problem: Problem, route: Route) -> Purpose:
    purposes = NO_PURPOSE
    if not isinstance(problem, Convolution):
        return purposes
    must_separate = _must_separate_epilogue(problem) or any(isinstance(each, Split) for each in route)
    # With one real channel, both layouts are the same bytes.
    has_one_layout = problem.channels == problem.filters == 1 and problem.dtype.is_real_float
    for rewrite in route:
        match rewrite:
            case Epilogue() | Residual() if not must_separate:
                purposes |= Purpose.SEPARATE_EPILOGUE
            case SpaceToDepth(outputs) if outputs[-1] > 1:
                purposes |= Purpose.MATRIX_SHAPE
            case ComplexAsReal():
                purposes |= Purpose.EXTRA_CHANNELS
            case SplitTf32():
                purposes |= Purpose.MATRIX_SHAPE
            case Repack(storage, dtype=None) if has_one_layout and storage != problem.data_storage:
                purposes |= Purpose.MATRIX_SHAPE
            case Repack(channel_multiple=multiple) if multiple > 1:
                purposes |= Purpose.MATRIX_SHAPE if has_one_layout else Purpose.EXTRA_CHANNELS
    return purposes


def _convolution_tiers(problem: Convolution, traits: Traits, workspace_limit: int) -> Iterator[list[Route]]:
    for_fft = _routes_to_fft_in_tiles(problem, traits, workspace_limit)
    if _within_limits(problem, traits):
        yield _routes(problem, traits, fallback=False) + for_fft
        yield _routes(problem, traits, fallback=True)
    # The rest of the workspace is for the tile's own algorithm, which may widen its dtype eightfold.
    for share in (4, 32):
        fits = partial(_operands_fit, min(workspace_limit // share, _MAX_TILE_BYTES))
        for fallback in (False, True):
            yield _split_routes(problem, traits, fits, fallback) + for_fft


def _routes_to_fft_in_tiles(problem: Convolution, traits: Traits, workspace_limit: int) -> list[Route]:
    """On a large filter, FFT in tiles beats any sum of products on the whole problem."""

    def fits(tile: Convolution) -> bool:
        counts = [planes(tile, role) for role in (Role.X, Role.W, Role.Y)]
        # Every spectrum; and the largest operand's signals, the library's scratch memory and the tile's own x and y.
        signals = sum(counts) + 4 * max(counts)
        return signals * math.prod(signal_size(tile)) * tile.out_dtype.accumulator.itemsize <= workspace_limit

    is_large = math.prod(problem.w_size) >= _LARGE_FILTER_TAPS * math.prod(problem.stride)
    if not (traits.has_fft_route and is_large) or problem.dtype.is_integer or fits(problem):
        return []
    return _split_routes(problem, traits, fits, fallback=False, max_tiles=_MAX_FFT_TILES)[:1]


def _operands_fit(nbytes: int, tile: Convolution) -> bool:
    return tile.spec(Role.X).nbytes + tile.spec(Role.Y).nbytes <= nbytes


def _within_limits(problem: Convolution, traits: Traits) -> bool:
    parts = 2 if problem.dtype.is_complex else 1
    largest = max(problem.spec(role).size for role in (Role.X, Role.Y)) * parts
    return largest <= traits.max_elements and problem.batch <= traits.max_batch


def _epilogue_routes(problem: Convolution) -> list[Route]:
    """The ways to split off the epilogue, from the one that leaves all of it to the kernel to the one with none."""
    if problem.residual:
        return [(), *((Residual(), *rest) for rest in _epilogue_routes(Residual().inner(problem)))]
    if not problem.has_epilogue:
        return [()]
    return [(Epilogue(),)] if _must_separate_epilogue(problem) else [(), (Epilogue(),)]


def _must_separate_epilogue(problem: Convolution) -> bool:
    """An integer bias must be added in integers, and any bias also to the rows that a negative padding crops."""
    return problem.dtype.is_integer or any(after < 0 for _, after in problem.padding)


def _routes(problem: Convolution, traits: Traits, fallback: bool) -> list[Route]:
    last = (AddAxis(),) if problem.rank < traits.min_rank else ()
    routes: list[Route] = []
    for start in _epilogue_routes(problem):
        if traits.has_fft_route and not fallback and problem.out_dtype is problem.dtype:
            plain = Repack(problem.data_storage, pad_x=any(after < 0 for _, after in problem.padding))
            routes.append((*start, *_if_needed(plain, follow(problem, start).problem), *last))
        first = (*start, *_lowering(problem))
        lowered = follow(problem, first).problem
        repacks = _fallback_repacks(lowered, traits) if fallback else _repacks(lowered, traits)
        for repack in repacks:
            routes.append((*first, *_if_needed(repack, lowered), *last))
        if not fallback:
            for_speed = _space_to_depth_routes(lowered, traits) + _split_tf32_routes(lowered, traits)
            routes += [(*first, *route, *last) for route in for_speed]
    return list(dict.fromkeys(routes))


def _lowering(problem: Convolution) -> Route:
    """The rewrites that make the operands real, with their channels on one axis."""
    if problem.data_storage.vector or problem.filter_storage.vector:
        return (Unvector(),)
    if problem.dtype.is_complex:
        interleave = Repack(StorageOrder.CHANNELS_LAST)
        return (ComplexAsReal(),) if interleave.inner(problem) == problem else (interleave, ComplexAsReal())
    return ()


def _repacks(problem: Convolution, traits: Traits) -> list[Repack]:
    given = Repack(problem.data_storage, pad_x=_pads_x(problem, traits))
    preferred = replace(given, storage=traits.preferred_storage or problem.data_storage)
    if problem.dtype is DType.INT8:
        exact = DType.FLOAT32 if problem.reduction_length <= _EXACT_IN_FLOAT32 else DType.FLOAT64
        return [*_channel_padding(problem, preferred, traits), preferred, replace(given, dtype=exact)]
    if problem.out_dtype is not problem.dtype:
        return [replace(repack, dtype=problem.out_dtype) for repack in (given, preferred)]
    return [given, preferred, *_channel_padding(problem, preferred, traits)]


def _if_needed(repack: Repack, problem: Convolution) -> Route:
    return () if repack.inner(problem) == problem else (repack,)


def _space_to_depth_routes(problem: Convolution, traits: Traits) -> list[Route]:
    vector_width = traits.channel_alignment // problem.dtype.itemsize
    if vector_width < 2 or not supports_space_to_depth(problem) or problem.out_dtype is not problem.dtype:
        return []
    repack = Repack(StorageOrder.CHANNELS_LAST, pad_x=_pads_x(problem, traits))
    given = repack.inner(problem)
    routes = []
    for rewrite in _space_to_depth_choices(given, vector_width):
        inner = rewrite.inner(given)
        if _within_limits(inner, traits):
            padding = _channel_padding(inner, Repack(StorageOrder.CHANNELS_LAST), traits)
            routes.append((*_if_needed(repack, problem), rewrite, *padding))
    return routes


def _space_to_depth_choices(problem: Convolution, vector_width: int) -> list[SpaceToDepth]:
    """Whole strides become channels; with few channels, several strides along the last axis do too."""
    *outer, last = (int(1 < stride <= taps) for stride, taps in zip(problem.stride, problem.w_size, strict=True))
    untouched = [0] * len(outer)
    stride = problem.stride[-1]
    choices = [(*outer, last), (*untouched, last)]
    narrowest = min(problem.channels * stride, problem.filters)
    if narrowest < _FULL_TILE_CHANNELS and stride <= problem.w_size[-1]:
        aligning = vector_width // math.gcd(vector_width, problem.channels * stride, problem.filters)
        filling = min(1 << (_FULL_TILE_CHANNELS // narrowest - 1).bit_length(), _MAX_MERGED_OUTPUTS)
        for outputs in sorted({aligning, filling} - {1}):
            if outputs <= problem.y_size[-1]:
                choices += [(*untouched, outputs), (*outer, outputs)]
    rewrites = (SpaceToDepth(outputs, vector_width) for outputs in dict.fromkeys(choices) if any(outputs))
    return [
        rewrite
        for rewrite in rewrites
        if rewrite.inner(problem).channels <= _MAX_MERGED_PIXELS * max(problem.channels, vector_width)
        # With enough channels already, space-to-depth cannot gain as much as a copy of x costs.
        and (problem.channels <= _FULL_TILE_CHANNELS or rewrite.leaves_x_in_place(problem))
    ]


def _split_tf32_routes(problem: Convolution, traits: Traits) -> list[Route]:
    if not (traits.splits_tf32 and may_gain_from_tf32(problem)):
        return []
    plain = SplitTf32(StorageOrder.CHANNELS_LAST, pad_x=_pads_x(problem, traits))
    split = (*_channel_padding(problem, plain, traits), plain)[0]
    return [(split,)] if _within_limits(split.inner(problem), traits) else []


def _pads_x(problem: Convolution, traits: Traits) -> bool:
    return any(after < 0 or not (after == before or traits.takes_uneven_padding) for before, after in problem.padding)


def _channel_padding(problem: Convolution, repack: Repack, traits: Traits) -> list[Repack]:
    padded = replace(repack, channel_multiple=max(traits.channel_alignment // problem.dtype.itemsize, 1))
    depthwise = problem.groups > 1 and problem.group_channels == 1
    return [] if depthwise or padded.inner(problem) == repack.inner(problem) else [padded]


def _fallback_repacks(problem: Convolution, traits: Traits) -> list[Repack]:
    """Repacks to the plainest problem, which any library solves, and to a wider dtype, which passes any check."""
    plain = Repack(StorageOrder.CHANNELS_FIRST, pad_x=any(map(any, problem.padding)))
    wider = DType.FLOAT32 if problem.out_dtype.itemsize == 2 else DType.FLOAT64
    repacks = [plain, replace(plain, dtype=wider)]
    tried = [repack.inner(problem) for repack in _repacks(problem, traits)]
    return [repack for repack in repacks if repack.inner(problem) not in tried]


def _split_routes(
    problem: Convolution,
    traits: Traits,
    fits: Callable[[Convolution], bool],
    fallback: bool,
    max_tiles: int = MAX_TILES,
) -> list[Route]:
    size = fit_tile(problem, lambda tile: _within_limits(tile, traits) and fits(tile))
    if size is None or count_tiles(problem, size) > max_tiles:
        return []
    if size == whole(problem) and _within_limits(problem, traits):
        return []
    first = (*_epilogue_routes(problem)[-1], Split(size))
    return [(*first, *rest) for rest in _routes(follow(problem, first).problem, traits, fallback)]


def _softmax_routes(problem: Softmax, traits: Traits, workspace_limit: int) -> list[Route]:
    if problem.output.size <= traits.max_elements:
        return [()]
    piece_bytes = min(workspace_limit // 2, _MAX_TILE_BYTES, traits.max_elements * problem.dtype.itemsize)
    rows = max(piece_bytes // problem.dtype.itemsize // problem.length, 1)
    inner = min(rows, problem.inner)
    return [(SplitSoftmax(min(rows // inner, problem.outer), inner),)]
