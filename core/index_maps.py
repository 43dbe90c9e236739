"""Index maps: operators that only move elements, or interpolate between them. Each goes with its result's shape."""

from dataclasses import dataclass

from convserve.core.dtypes import Array, Shape

PADDING_MODES = ("constant", "reflect", "replicate", "circular", "symmetric")
NEAREST_MODES = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
RESIZE_MODES = (*NEAREST_MODES, "linear", "cubic")
COORDINATES = (
    *("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    "align_corners",
)


@dataclass(frozen=True)
class Reshape:
    pass


@dataclass(frozen=True)
class Expand:
    pass


@dataclass(frozen=True)
class Transpose:
    axes: Shape


@dataclass(frozen=True)
class Slice:
    # The positions that are kept, for every axis.
    kept: tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Gather:
    axis: int
    # None is negative.
    positions: Array


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Pad:
    # (before, after) for every axis.
    amounts: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Resize:
    # For every axis. None stands for the ratio of its sizes.
    scales: tuple[float | None, ...]


IndexMap = Reshape | Expand | Transpose | Slice | Gather | Concat | Pad | Resize
