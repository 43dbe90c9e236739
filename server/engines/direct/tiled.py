"""The tilings of `tiled.cu`, for images, volumes and signals with few channels in a group."""

import math
from typing import NamedTuple

from convserve.core.problem import Convolution, Direction, StorageOrder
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
    group_sizes,
    source_of,
)

_BLOCK, _TEAM_SIZES, _TEAM_COLUMNS = 128, (128, 64), 16
# The planes, rows and columns of results that one thread computes.
_TILINGS = ((1, 1, 4), (1, 2, 4), (1, 4, 4), (1, 8, 4), (1, 1, 8), (1, 2, 8), (1, 4, 8), (1, 1, 16), (2, 4, 4))
_MAX_CHANNELS = 4
# An FFT wins long before a sum has this many terms.
_MAX_TERMS = 4096
# What a block may have on every architecture.
_SHARED_BYTES = 48 * 2**10
_CHUNK_BYTES = 16
_SEGMENT_TAPS = 32
# With fewer along an axis, memory sets the time.
_MIN_SEPARABLE_TAPS = 7
_MAX_SUMS, _MAX_LOADS = 64, 24


class _Team(NamedTuple):
    """The threads that share a plane of the source."""

    axes: list[Axis]
    rows: int
    columns: int
    shared_bytes: int
    # The chunks that each thread fetches for a plane, and that it reads for a row.
    loads: int
    window_chunks: int


def tilings(problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
    sources, results = group_sizes(problem)
    is_planar = problem.data_storage is StorageOrder.CHANNELS_FIRST
    channels = max(sources, results) * (1 if is_planar else problem.groups)
    if problem.direction is Direction.WGRAD or channels > _MAX_CHANNELS or problem.reduction_length > _MAX_TERMS:
        return {}
    found: dict[Tiling, float] = {}
    for tiling in _TILINGS:
        team = _team(problem, tiling)
        z, y, x = team.axes
        segment = x._replace(taps=min(x.taps, _segment(x)))
        fits = (
            team.shared_bytes <= _SHARED_BYTES
            and team.loads <= _MAX_LOADS
            and results * z.tile * y.tile * x.tile <= _MAX_SUMS
            and segment.window <= 2 * MAX_WINDOW
            and can_unroll((), segment, results * z.tile * y.tile)
        )
        if fits:
            rows = z.products * (y.window * 8 * team.window_chunks + y.products * results * (x.products + x.taps + 4))
            instructions = 100 + sources * (z.window * (40 + 30 * team.loads) + rows) + results * y.tile * x.tile**2 / 4
            found[z.tile, y.tile, x.tile] = cost_of(_teams(problem, team) * team.rows * team.columns, instructions, gpu)
    return found


def _finds_factors(problem: Convolution) -> bool:
    """Whether the kernel tests its filter, and runs a separable one in passes. A network's filters never are."""
    is_one_channel = group_sizes(problem) == (1, 1) and problem.groups <= _MAX_CHANNELS
    return is_one_channel and problem.rank > 1 and min(problem.w_size[-2:]) >= _MIN_SEPARABLE_TAPS


def notes(problem: Convolution, tiling: Tiling) -> frozenset[Note]:
    return frozenset([Note.SEPARABLE] if _finds_factors(problem) else [])


def instance(problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
    team = _team(problem, tiling)
    z, y, x = team.axes
    teams = max(min(_BLOCK // (team.rows * team.columns), _SHARED_BYTES // team.shared_bytes), 1)
    block = teams * team.rows * team.columns
    constants = {
        "BLOCK": block,
        "TEAM_ROWS": team.rows,
        "TEAM_COLUMNS": team.columns,
        "IS_UNROLLED": can_unroll([y], x, group_sizes(problem)[1] * z.tile),
        "FINDS_FACTORS": _finds_factors(problem),
        "SEGMENT": _segment(x),
        "SEGMENT_STEPS": _segment(x) * x.dilation // (x.up * x.step),
    }
    launch = Launch("convolve", -(-_teams(problem, team) // teams), block)
    return Instance(source_of(["direct/tiled.cu"], problem, team.axes, constants), (launch,))


def _team(problem: Convolution, tiling: Tiling) -> _Team:
    """The largest that fits the shared memory, or else the smallest."""
    for threads in _TEAM_SIZES:
        if (team := _team_of(problem, tiling, threads)).shared_bytes <= _SHARED_BYTES:
            break
    return team


def _team_of(problem: Convolution, tiling: Tiling, threads: int) -> _Team:
    chunk = _CHUNK_BYTES // problem.dtype.accumulator.itemsize
    z, y, x = axes_of(problem, tiling)
    # A step must be whole chunks.
    x = x._replace(tile=x.tile + -x.tile % (x.up * chunk // math.gcd(chunk, x.down)))
    columns = min(x.tiles, max(_TEAM_COLUMNS, threads // y.tiles))
    rows = -(-y.tiles // -(-y.tiles // (threads // columns)))
    step_chunks, window_chunks = x.step // chunk, -(-(x.first % chunk + x.window) // chunk)
    plane_rows, row_chunks = (rows - 1) * y.step + y.window, (columns - 1) * step_chunks + window_chunks
    filter_chunks = math.prod(group_sizes(problem)) * z.taps * y.taps * -(-x.taps // chunk)
    factor_chunks = 2 + z.taps * y.taps // chunk * _finds_factors(problem)
    nbytes = _CHUNK_BYTES * (plane_rows * (row_chunks + -row_chunks % step_chunks) + filter_chunks + factor_chunks)
    return _Team([z, y, x], rows, columns, nbytes, -(-plane_rows * row_chunks // (rows * columns)), window_chunks)


def _teams(problem: Convolution, team: _Team) -> int:
    z, y, x = team.axes
    return problem.batch * problem.groups * z.tiles * -(-y.tiles // team.rows) * -(-x.tiles // team.columns)


def _segment(x: Axis) -> int:
    """The taps of a row that one round of the kernel's loop takes. They move the window by whole steps."""
    return x.step * x.up * max(_SEGMENT_TAPS // (x.step * x.up), 1)
