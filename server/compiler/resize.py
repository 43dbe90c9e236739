"""Lowers a resizing, one axis at a time: each result takes a few taps, whose positions and weights are in tables."""

from dataclasses import replace
from functools import partial

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.expressions import Expr, call
from convserve.core.graph import Node
from convserve.core.index_maps import NEAREST_MODES, Resize
from convserve.server.compiler.builder import Builder
from convserve.server.compiler.values import Value, index_from, point_of
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Index, Table, variable
from convserve.server.engines.loops.leaves import Access, Reduction

_MAX_UNROLLED_TAPS = 4
# The float32 nearest to a scale such as 1.2 must not move a position that lies on a pixel to the one before.
_SCALE_ROUNDING = 2.0**-23


def lower_resize(builder: Builder, node: Node, work: Resize, x: Value, shape: Shape) -> Value:
    is_nearest = node.mode in NEAREST_MODES
    x = builder.stored(x) if x.is_computed and not is_nearest else builder.before_repeating(x, int(np.prod(shape)))
    # The axes that shrink go first, so that nothing in between is larger than x and the result.
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] / x.shape[axis]):
        size, scale = x.shape[axis], work.scales[axis]
        if size == shape[axis] and scale in (None, 1):
            continue
        centres = _centres(node.coordinates, size, shape[axis], scale)
        if is_nearest:
            positions = _nearest(node.mode, centres, is_exact=scale is None).clip(0, size - 1)
            x = builder.fused(partial(Value.gathered, axis=axis, positions=positions), x)
        else:
            positions, weights = _taps(node, centres, size, scale or shape[axis] / size)
            is_unrolled = weights.shape[1] <= _MAX_UNROLLED_TAPS
            x = x if is_unrolled and not x.reductions else builder.stored(x)
            x = builder.fused(partial(_interpolated, axis=axis, positions=positions, weights=weights), x)
    return x


def _centres(coordinates: str, size: int, count: int, scale: float | None) -> Array:
    """Where each result lies among the pixels of x."""
    steps = np.arange(count, dtype=np.float64)
    if coordinates == "align_corners":
        return steps * (size - 1) / max(count - 1, 1)
    if coordinates == "pytorch_half_pixel" and count == 1:
        return steps
    steps += 0 if coordinates == "asymmetric" else 0.5
    scaled = steps * size / count if scale is None else steps / scale
    if coordinates == "half_pixel_symmetric" and scale:
        scaled += (size - count / scale) / 2
    return scaled if coordinates in ("asymmetric", "tf_half_pixel_for_nn") else scaled - 0.5


def _nearest(mode: str, centres: Array, is_exact: bool) -> Array:
    if not is_exact:
        halves = np.rint(2 * centres) / 2
        centres = np.where(np.abs(centres - halves) <= _SCALE_ROUNDING * np.abs(centres + 0.5), halves, centres)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    rounded: Array = (np.floor if mode in ("floor", "round_prefer_ceil") else np.ceil)(centres + shift)
    return rounded.astype(np.int64)


def _taps(node: Node, centres: Array, size: int, scale: float) -> tuple[Array, Array]:
    """Each result's positions in x and their weights."""
    stretch = min(scale, 1) if node.antialias else 1
    reach = int(np.ceil((2 if node.mode == "cubic" else 1) / stretch))
    positions = np.floor(centres).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(positions - centres[:, None]) * stretch
    if node.mode == "cubic":
        (a,) = node.numbers
        near, far = ((a + 2) * distance - a - 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    else:
        weights = np.maximum(1 - distance, 0)
    if node.exclude_outside:
        weights *= (positions >= 0) & (positions < size)
    return positions.clip(0, size - 1), weights / weights.sum(1, keepdims=True)


def _interpolated(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    count, taps = weights.shape
    shape, dtype = (*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype.working
    point, table = point_of(shape), Table.of(weights.astype(dtype.numpy))

    def factors(tap: Index, position: Index) -> tuple[Expr, Expr]:
        weight = leaves.load(Access(table, dtype, point[axis] * taps + tap))
        return x.at([*point[:axis], position, *point[axis + 1 :]]), weight

    if taps > _MAX_UNROLLED_TAPS:
        tap = Index.of(bound := variable("tap", taps))
        product = call("multiply", *factors(tap, index_from(positions.ravel(), point[axis] * taps + tap)))
        total = leaves.reduce(Reduction("add", (bound,), int(np.prod(shape))), product)
    else:
        first, *others = (factors(Index(constant=at), index_from(positions[:, at], point[axis])) for at in range(taps))
        total = call("multiply", *first)
        for each in others:
            total = call("multiply_add", *each, total)
    return replace(x, shape=shape, expr=total)
