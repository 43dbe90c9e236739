"""Each operator's shape rule. A rule checks a node against its inputs' shapes, in which sizes may be UNKNOWN."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from convserve.core import geometry
from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Node, Operator, Resolved, shape_text
from convserve.core.options import PaddingMode
from convserve.core.pooling import PoolAxis, Pooling
from convserve.core.problem import Convolution, Direction


def same_shape(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    return Resolved(shapes[0])


def convolution(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(x) != len(node.w_shape) or len(x) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; both need the same 1 to 3 spatial axes")
    geometry.check_shape("w", node.w_shape)
    takes = node.w_shape[1] * node.groups if node.operator is Operator.CONV else node.w_shape[0]
    if x[1] != takes and node.groups > 0:
        raise InvalidArgumentError(
            f"x has {x[1]} channels, but w of shape {node.w_shape} with groups={node.groups} takes {takes}"
        )
    specs = TensorSpec(dtype, _with_placeholder_sizes(x, node, node.w_shape[2:])), TensorSpec(dtype, node.w_shape)
    if node.operator is Operator.CONV:
        operation = geometry.forward(*specs, None, node.settings)
    else:
        operation = geometry.conv_transpose(*specs, None, node.output_padding, node.settings)
    return Resolved(
        _keep_unknown(operation.result.shape, x), replace(cast(Convolution, operation.problem), bias=node.bias)
    )


def dense(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(node.w_shape) != 2 or unify(x, (UNKNOWN, node.w_shape[1] * node.groups)) is None:
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; they must be N,C and K,C/groups")
    sample, w = (abs(x[0]), node.w_shape[1] * node.groups, 1, 1), (*node.w_shape, 1, 1)
    problem = geometry.describe(Direction.FORWARD, dtype, sample, w, node.settings, node.bias)
    return Resolved((x[0], node.w_shape[0]), problem)


def pooling(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(x) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x)}, which has no spatial axis")
    if is_global := node.operator in (Operator.GLOBAL_MAX_POOL, Operator.GLOBAL_AVERAGE_POOL):
        axes = tuple(PoolAxis(size, 1, size) for size in x[2:])
    else:
        axes = geometry.pool_axes(
            _with_placeholder_sizes(x, node, node.window)[2:], node.window, node.settings, node.ceil_mode
        )
    takes_max = node.operator in (Operator.MAX_POOL, Operator.GLOBAL_MAX_POOL)
    work = Pooling(dtype, x[0], x[1], axes, takes_max, node.count_padding)
    return Resolved(work.output.shape if is_global else _keep_unknown(work.output.shape, x), work)


def add(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    if (shape := unify(*shapes)) is None:
        raise InvalidArgumentError(f"its inputs are {' and '.join(map(shape_text, shapes))}; they must have one shape")
    return Resolved(shape)


def concat(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    axis = _axis(node, shapes[0])
    common: Shape | None = (UNKNOWN,) * len(shapes[0])
    for shape in shapes:
        common = common and unify(common, tuple(UNKNOWN if at == axis else size for at, size in enumerate(shape)))
    if common is None:
        listed = ", ".join(dict.fromkeys(map(shape_text, shapes)))
        raise InvalidArgumentError(f"its inputs are {listed}; they may differ only along axis {axis}")
    sizes = [shape[axis] for shape in shapes]
    return Resolved((*common[:axis], UNKNOWN if UNKNOWN in sizes else sum(sizes), *common[axis + 1 :]))


def flatten(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    batch, *rest = shapes[0]
    size = UNKNOWN if UNKNOWN in rest else math.prod(rest)
    if node.features < 0 or (node.features and size not in (UNKNOWN, node.features)):
        raise InvalidArgumentError(f"x is {shape_text(shapes[0])}, but each sample must have {node.features} elements")
    return Resolved((batch, node.features or size))


def softmax(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    return Resolved(x, geometry.softmax(TensorSpec(dtype, x), _axis(node, x), log=False).problem)


def _axis(node: Node, shape: Shape) -> int:
    if not -len(shape) <= node.axis < len(shape):
        raise InvalidArgumentError(f"axis is {node.axis}, but its input has {len(shape)} axes")
    return node.axis % len(shape)


def unify(first: Shape, second: Shape) -> Shape | None:
    """The shape that fits both, or None. An UNKNOWN size fits any other."""
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and UNKNOWN not in (a, b) for a, b in pairs):
        return None
    return tuple(map(max, pairs))


def _with_placeholder_sizes(x: Shape, node: Node, taps: Shape) -> Shape:
    """Replaces each unknown size of x with one that is large enough for the node."""
    padding = 0 if isinstance(node.padding, PaddingMode) else max(node.padding, default=0)
    ample = abs(max(node.dilation, default=1) * max(taps, default=1)) + 2 * abs(padding) + 1
    return (abs(x[0]), x[1], *(ample if size == UNKNOWN else size for size in x[2:]))


def _keep_unknown(result: Shape, x: Shape) -> Shape:
    return tuple(UNKNOWN if given == UNKNOWN else size for size, given in zip(result, x, strict=True))
