"""Turns a template and a problem into CUDA C++, in which every size is a constant."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from convserve.core.dtypes import Shape
from convserve.core.expressions import argument
from convserve.core.formulas import activate
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.base import Note
from convserve.server.engines.cuda.sources import STORED_TYPES, WORKING_TYPES, formula_text, packaged, prelude
from convserve.server.engines.views import View, channels_first

# A window that hangs over a tensor's edge has offsets beyond its size.
_MAX_NARROW_SIZE = 2**29
# Positions along an axis are 32-bit.
_MAX_EXTENT, _MAX_STEP = 2**30, 2**10
# A processor with fewer threads than about this waits for latencies, so those that it lacks count as work too.
_IDLE_THREADS = 192
# The code of one thread has at most this many products, which take NVRTC half a second.
MAX_UNROLLED_PRODUCTS = 1600
# It also goes through the steps at which a result meets no tap, before it finds that they are empty.
_MAX_UNROLLED_STEPS = 3600
# A longer window would not fit the registers, and its loops take long to compile even where they are empty.
MAX_WINDOW = 64
ARRANGING_BLOCK = 256
_ADDING_BLOCK = 256
# A thread that adds up splits takes at least this many.
_MIN_ADDENDS, _MAX_ADDERS = 4, 32

# The sizes that a template leaves open, such as the rows and columns of results that one thread computes.
Tiling = tuple[int, ...]


class Gpu(NamedTuple):
    processors: int
    architecture: int
    # The most that one block may have.
    shared_bytes: int


class Launch(NamedTuple):
    function: str
    blocks: int
    threads: int
    dynamic_shared_bytes: int = 0


class Instance(NamedTuple):
    """A template, filled in for one problem and tiling."""

    source: str
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
    # The size of what its kernel `arrange_filter` writes, if it has one.
    arranged_weights: int = 0


class Template(Protocol):
    """The module of a template."""

    def tilings(self, problem: Convolution, gpu: Gpu) -> dict[Tiling, float]:
        """Those that fit, each with its cost in instructions. The weights in a cost are rough, and suit an H200."""

    def notes(self, problem: Convolution, tiling: Tiling) -> frozenset[Note]: ...

    def instance(self, problem: Convolution, tiling: Tiling, gpu: Gpu) -> Instance:
        """The tiling may be that of a larger problem, of which this is a piece."""


class Axis(NamedTuple):
    """At tap t, result r meets the source at (r * down + t * dilation - before) / up, if that is whole."""

    source: int = 1
    result: int = 1
    taps: int = 1
    down: int = 1
    up: int = 1
    dilation: int = 1
    before: int = 0
    # A multiple of `up`.
    tile: int = 1

    @property
    def tiles(self) -> int:
        return -(-self.result // self.tile)

    @property
    def step(self) -> int:
        return self.tile * self.down // self.up

    @property
    def first(self) -> int:
        return -(self.before // self.up)

    @property
    def window(self) -> int:
        last = (self.tile - 1) * self.down + (self.taps - 1) * self.dilation - self.before
        return last // self.up - self.first + 1

    @property
    def products(self) -> int:
        return self.tile * self.taps // self.up

    @property
    def loads(self) -> int:
        """The positions of the window that are used, or a few more."""
        return min(self.window, self.products)


def is_supported(problem: Convolution) -> bool:
    return (
        problem.dtype.is_real_float
        and problem.out_dtype is problem.dtype
        and problem.data_storage is problem.filter_storage
        and not (problem.flip or problem.data_storage.vector)
        and max(*problem.stride, *problem.dilation) <= _MAX_STEP
        and max(problem.batch, problem.spec(Role.W).size, *problem.padded_size, *problem.x_size) < _MAX_EXTENT
    )


def cost_of(threads: int, instructions: float, gpu: Gpu) -> float:
    """A load counts as the instructions that could have run in its place. With few threads, their length decides."""
    return instructions * (threads + _IDLE_THREADS * gpu.processors)


def roles_of(problem: Convolution) -> tuple[Role, Role]:
    """The source's and the result's."""
    return (Role.Y, Role.X) if problem.direction is Direction.DGRAD else (Role.X, Role.Y)


def axes_of(problem: Convolution, tile: Sequence[int]) -> list[Axis]:
    """Always three. dgrad is a forward convolution of dy, spread out by the stride, with the reversed filter."""
    axes = [Axis()] * (3 - problem.rank)
    for at, size in enumerate(tile[-problem.rank :]):
        x, y, taps, stride = problem.x_size[at], problem.y_size[at], problem.w_size[at], problem.stride[at]
        dilation, before = problem.dilation[at], problem.padding[at][0]
        size = min(size, problem.extents(roles_of(problem)[1])[2][at])
        if problem.direction is Direction.DGRAD:
            axes.append(Axis(y, x, taps, 1, stride, dilation, problem.span[at] - 1 - before, size + -size % stride))
        else:
            axes.append(Axis(x, y, taps, stride, 1, dilation, before, size))
    return axes


def can_unroll(outer: Sequence[Axis], x: Axis, repeats: int) -> bool:
    """Whether the loops over these axes' windows may be written out, around a row's taps, `repeats` times."""
    products = repeats * math.prod(axis.products for axis in (*outer, x))
    steps = repeats * math.prod(axis.window * axis.tile for axis in outer) * x.tile * x.taps
    return (
        products <= MAX_UNROLLED_PRODUCTS
        and steps <= _MAX_UNROLLED_STEPS
        and math.prod(axis.window for axis in outer) <= MAX_WINDOW
    )


def group_sizes(problem: Convolution) -> tuple[int, int]:
    """A group's channels in the source, and in the result."""
    sizes = problem.group_channels, problem.group_filters
    return sizes[::-1] if problem.direction is Direction.DGRAD else sizes


def fitting_lanes(problem: Convolution, most: int) -> int:
    """How many of the result's channels a thread can take, so that they are whole groups or lie in one."""
    results = group_sizes(problem)[1]
    return max(
        lanes
        for lanes in range(1, most + 1)
        if problem.groups * results % lanes == 0 and (lanes % results == 0 or results % lanes == 0)
        if lanes.bit_count() == 1 or lanes == results
    )


def source_lanes(problem: Convolution, lanes: int, channels: int) -> int:
    """The source's channels that these lanes need, given how many they take of each group."""
    return -(-lanes // group_sizes(problem)[1]) * channels


def adding_splits(weights: int, splits: int) -> tuple[dict[str, int], Launch]:
    """The constants and the launch of `splits.cu`."""
    totals = _ADDING_BLOCK // min(1 << (-(-splits // _MIN_ADDENDS) - 1).bit_length(), _MAX_ADDERS)
    constants = {"SPLITS": splits, "ADDING_BLOCK": _ADDING_BLOCK, "TOTALS": totals}
    return constants, Launch("add_splits", -(-weights // totals), _ADDING_BLOCK)


def source_of(files: Sequence[str], problem: Convolution, axes: Sequence[Axis], constants: Mapping[str, int]) -> str:
    """A fourth axis is `Unmerged`, for mma.cu."""
    roles = roles_of(problem)
    largest = max(problem.spec(role).size * _overhang(axes) for role in roles)
    integer, working = "int" if largest < _MAX_NARROW_SIZE else "long long", problem.dtype.accumulator
    sources, results = group_sizes(problem)
    shared = {"BATCH": problem.batch, "GROUPS": problem.groups, "GROUP_SOURCES": sources, "GROUP_RESULTS": results}
    shared |= {"RESULT_CHANNELS": problem.groups * results, "HAS_BIAS": problem.bias, "HAS_RESIDUAL": problem.residual}
    shared |= {"ARRANGING_BLOCK": ARRANGING_BLOCK, **_filter_offsets(problem)}
    x = argument(0, working)
    return "\n".join(
        [
            prelude(),
            f"typedef {STORED_TYPES[problem.dtype]} STORED; typedef {WORKING_TYPES[working]} WORKING;",
            f"typedef {integer} INDEX; typedef unsigned {integer} UNSIGNED;",
            f"#define ACTIVATION {formula_text(activate(problem.activation, x) if problem.activation else x)}",
            *(f"constexpr int {name} = {value:d};" for name, value in {**shared, **constants}.items()),
            packaged("direct/template.cu"),
            *(f"typedef Axis<{_listed(axis)}> {name};" for name, axis in zip((*"ZYX", "Unmerged"), axes, strict=False)),
            *(
                f"typedef Strides<{_listed(_strides(problem, role))}> {name};"
                for name, role in zip(("Source", "Result", "Weights"), (*roles, Role.W), strict=True)
            ),
            packaged(*files),
        ]
    )


def _filter_offsets(problem: Convolution) -> dict[str, int]:
    """The constants of `filter_offset` in template.cu."""
    w = channels_first(View.dense(problem.spec(Role.W)), problem.filter_storage).split(0, problem.groups)
    w = View(w.dtype, (*w.shape[:3], math.prod(problem.w_size)), (*w.strides[:3], w.strides[-1]))
    if problem.direction is Direction.DGRAD:
        w = w.move(1, 2)[[slice(None)] * 3 + [slice(None, None, -1)]]
    steps = (stride * (size > 1) for size, stride in zip(w.shape, w.strides, strict=True))
    offsets = zip(("START", "GROUP", "RESULT", "SOURCE", "TAP"), (w.offset, *steps), strict=True)
    return {f"FILTER_{name}": nbytes // w.dtype.itemsize for name, nbytes in offsets}


def _overhang(axes: Sequence[Axis]) -> int:
    """How many times a tensor's size an offset can be, at a position in the padding."""
    return 1 + max((abs(axis.before) + axis.result * axis.down + axis.window) // (2 * axis.source) for axis in axes)


def _strides(problem: Convolution, role: Role) -> Shape:
    """In elements. An axis of one has none, so that layouts that lie alike have the same source."""
    view = channels_first(View.dense(problem.spec(role)), problem.storage(role))
    strides = [
        stride // view.dtype.itemsize * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    return (*strides[:2], *[0] * (3 - problem.rank), *strides[2:])


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))
