"""Lowers the index maps of one input."""

import math
from functools import partial
from typing import Any

import numpy as np

from convserve.core import index_maps
from convserve.core.dtypes import Shape
from convserve.core.expressions import cast, literal
from convserve.core.graph import Node, Resolved
from convserve.server.compiler.builder import Builder
from convserve.server.compiler.resize import lower_resize
from convserve.server.compiler.values import Value

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}


def lower_index_map(builder: Builder, node: Node, resolved: Resolved, x: Value) -> Value:
    work, shape = resolved.work, resolved.shape
    if isinstance(work, index_maps.Resize):
        return lower_resize(builder, node, work, x, shape)
    return builder.fused(partial(_mapped, node, resolved), builder.before_repeating(x, math.prod(shape)))


def _mapped(node: Node, resolved: Resolved, x: Value) -> Value:
    match work := resolved.work:
        case index_maps.Transpose():
            return x.transposed(work.axes)
        case index_maps.Expand():
            return x.expanded(resolved.shape)
        case index_maps.Slice():
            return x.sliced(work.kept)
        case index_maps.Gather():
            return x.gathered(work.axis, work.positions.ravel()).reshaped(resolved.shape)
        case index_maps.Pad():
            return _padded(node, work, x, resolved.shape)
    return x.reshaped(resolved.shape)


def _padded(node: Node, work: index_maps.Pad, x: Value, shape: Shape) -> Value:
    if node.mode == "constant":
        value = literal(node.numbers[0], x.dtype)
        value = cast(value, x.dtype) if x.dtype.is_integer else value
        return x.placed(shape, [before for before, _ in work.amounts], value)
    for axis, (before, after) in enumerate(work.amounts):
        if before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            x = x.gathered(axis, np.pad(kept, (max(before, 0), max(after, 0)), _NUMPY_MODES[node.mode]))
    return x
