"""The shape rules of layers, constants, pointwise operators and reductions. `index_rules.py` has the others.

A rule checks a node against its inputs, whose sizes may be UNKNOWN. It also gets the graph's dtype.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from convserve.core import geometry
from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Node, Operator, Resolved, shape_text
from convserve.core.options import PaddingMode
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Direction

Inputs = Sequence[Resolved]


def convolution(node: Node, default: DType, inputs: Inputs) -> Resolved:
    x, dtype = inputs[0].shape, _layer_dtype(node, default, inputs)
    if len(x) != len(node.w_shape) or len(x) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; both need the same 1 to 3 spatial axes")
    geometry.check_shape("w", node.w_shape)
    takes = node.w_shape[1] * node.groups if node.operator is Operator.CONV else node.w_shape[0]
    if x[1] not in (takes, UNKNOWN) and node.groups > 0:
        raise InvalidArgumentError(
            f"x has {x[1]} channels, but w of shape {node.w_shape} with groups={node.groups} takes {takes}"
        )
    sample = (abs(x[0]), max(takes, 1) if x[1] == UNKNOWN else x[1], *_with_placeholders(x, node, node.w_shape[2:]))
    specs = TensorSpec(dtype, sample), TensorSpec(dtype, node.w_shape)
    if node.operator is Operator.CONV:
        operation = geometry.forward(*specs, None, node.settings)
    else:
        operation = geometry.conv_transpose(*specs, None, node.output_padding, node.settings)
    shape = _keep_unknown(operation.result.shape, (x[0], takes, *x[2:]))
    return Resolved(shape, dtype, replace(cast(Convolution, operation.problem), bias=node.bias))


def dense(node: Node, default: DType, inputs: Inputs) -> Resolved:
    """Its work is a 1x1 convolution, whose batch and two spatial axes are the axes ahead of the last."""
    x, dtype = inputs[0].shape, _layer_dtype(node, default, inputs)
    if len(node.w_shape) != 2 or not x or x[-1] not in (UNKNOWN, node.w_shape[1] * node.groups):
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; they must be ...,C and K,C/groups")
    batch, *rows = (abs(size) for size in x[:-1] or (1,))
    size = (math.prod(rows[:-1]), math.prod(rows[-1:]))
    sample = (batch if all(size) else 0, node.w_shape[1] * node.groups, *(max(each, 1) for each in size))
    problem = geometry.describe(Direction.FORWARD, dtype, sample, (*node.w_shape, 1, 1), node.settings, node.bias)
    return Resolved((*x[:-1], node.w_shape[0]), dtype, problem)


def pooling(node: Node, default: DType, inputs: Inputs) -> Resolved:
    x, dtype = _with_spatial_axes(inputs[0]), common_dtype(inputs, FLOATS)
    if len(x) > 5:
        raise InvalidArgumentError(f"x is {shape_text(x)}; it may have 1 to 3 spatial axes")
    axes = geometry.pool_axes(_with_placeholders(x, node, node.window), node.window, node.settings, node.ceil_mode)
    work = Pooling(dtype, x[0], x[1], axes, node.operator is Operator.MAX_POOL, node.count_padding)
    return Resolved(_keep_unknown(work.output.shape, x), dtype, work)


def constant(node: Node, default: DType, inputs: Inputs) -> Resolved:
    dtype = node.dtype or default
    if node.w_shape:
        geometry.check_shape("w", node.w_shape)
        if node.shape or node.integers or node.numbers:
            raise InvalidArgumentError("it has weights, and so no elements of its own")
        return Resolved(node.w_shape, dtype)
    geometry.check_shape("it", node.shape)
    elements, others = (node.numbers, node.integers) if dtype.is_real_float else (node.integers, node.numbers)
    if others or len(elements) != math.prod(node.shape):
        field = "numbers" if dtype.is_real_float else "integers"
        raise InvalidArgumentError(f"{dtype} of shape {node.shape} needs {math.prod(node.shape)} {field}")
    with np.errstate(over="ignore"):
        value = np.array(elements, dtype.working.numpy).reshape(node.shape)
    if dtype.is_integer and (value.astype(dtype.numpy) != value).any():
        raise InvalidArgumentError(f"it has a value that {dtype} cannot hold")
    return Resolved(node.shape, dtype, value=value)


def shape_of(node: Node, default: DType, inputs: Inputs) -> Resolved:
    sizes = np.array(inputs[0].shape, np.int64)
    return Resolved(sizes.shape, DType.INT64, value=sizes, unknown=sizes == UNKNOWN)


def number_range(node: Node, default: DType, inputs: Inputs) -> Resolved:
    dtype = common_dtype(inputs, NUMBERS)
    names = ("its start", "its limit", "its step")
    (start,), (limit,), (step,) = (static_elements(name, each, 1) for name, each in zip(names, inputs, strict=True))
    if start is None or limit is None or step is None:
        return Resolved((UNKNOWN,), dtype)
    if not (step and math.isfinite((limit - start) / step)):
        raise InvalidArgumentError(f"it runs from {start} to {limit} by {step}")
    return Resolved((max(math.ceil((limit - start) / step), 0),), dtype)


# The dtypes that an operator takes, and what to call them.
Accepted = tuple[frozenset[DType], str]
FLOATS: Accepted = frozenset(each for each in DType if each.is_real_float), "floating-point numbers"
NUMBERS: Accepted = FLOATS[0] | {each for each in DType if each.is_integer}, "numbers"
BOOLS: Accepted = frozenset({DType.BOOL}), "bool"
ANY: Accepted = NUMBERS[0] | BOOLS[0], "anything"


def pointwise(accepted: Accepted, node: Node, default: DType, inputs: Inputs) -> Resolved:
    return Resolved(broadcast([each.shape for each in inputs]), common_dtype(inputs, accepted))


def comparison(accepted: Accepted, node: Node, default: DType, inputs: Inputs) -> Resolved:
    return pointwise(accepted, node, default, inputs)._replace(dtype=DType.BOOL)


def conversion(node: Node, default: DType, inputs: Inputs) -> Resolved:
    return Resolved(inputs[0].shape, node.dtype or default)


def selection(node: Node, default: DType, inputs: Inputs) -> Resolved:
    if inputs[0].dtype is not DType.BOOL:
        raise InvalidArgumentError(f"its condition is {inputs[0].dtype}; it must be bool")
    return Resolved(broadcast([each.shape for each in inputs]), common_dtype(inputs[1:], ANY))


def reduced_axes(node: Node, shape: Shape) -> Shape:
    """The axes that a reduction works along."""
    if node.operator in (Operator.GLOBAL_MAX_POOL, Operator.GLOBAL_AVERAGE_POOL):
        return tuple(range(2, len(shape)))
    return (
        (axis_of(node, shape),) if node.operator in (Operator.SOFTMAX, Operator.LOG_SOFTMAX) else axes_of(node, shape)
    )


def reduction(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = reduced_axes(node, x := inputs[0].shape)
    return Resolved(tuple(1 if axis in axes else size for axis, size in enumerate(x)), common_dtype(inputs, NUMBERS))


def global_pooling(node: Node, default: DType, inputs: Inputs) -> Resolved:
    _with_spatial_axes(inputs[0])
    return reduction(node, default, inputs)


def position(node: Node, default: DType, inputs: Inputs) -> Resolved:
    result = reduction(node, default, inputs)
    if len(node.axes) != 1 or inputs[0].shape[node.axes[0]] == 0:
        raise InvalidArgumentError(f"its axes are {node.axes}; give one that is not empty")
    return result._replace(dtype=DType.INT64)


def normalisation(node: Node, default: DType, inputs: Inputs) -> Resolved:
    reduced_axes(node, inputs[0].shape)
    return Resolved(inputs[0].shape, common_dtype(inputs, FLOATS))


def common_dtype(inputs: Inputs, accepted: Accepted) -> DType:
    dtypes = list(dict.fromkeys(each.dtype for each in inputs))
    if len(dtypes) > 1:
        raise InvalidArgumentError(f"its inputs are {' and '.join(dtypes)}; cast them to one dtype")
    if dtypes[0] not in accepted[0]:
        raise InvalidArgumentError(f"its input is {dtypes[0]}, but it takes {accepted[1]}; cast it first")
    return dtypes[0]


def static_elements(name: str, given: Resolved, count: int | None = None) -> list[Any]:
    """A static input's elements, with None for each that depends on an UNKNOWN size."""
    if given.value is None:
        raise InvalidArgumentError(f"{name} must be constant, or computed from shapes alone")
    if len(given.shape) > 1 or count not in (None, given.value.size):
        wanted = "a list" if count is None else f"a list of {count}"
        raise InvalidArgumentError(f"{name} has shape {given.shape}; it must be {wanted}")
    elements: list[Any] = given.value.ravel().tolist()
    if given.unknown is None:
        return elements
    return [None if is_unknown else each for each, is_unknown in zip(elements, given.unknown.ravel(), strict=True)]


def axis_of(node: Node, shape: Shape) -> int:
    if not -len(shape) <= node.axis < len(shape):
        raise InvalidArgumentError(f"axis is {node.axis}, but its input has {len(shape)} axes")
    return node.axis % len(shape)


def axes_of(node: Node, shape: Shape) -> Shape:
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in node.axes) or len({a % rank for a in node.axes}) < len(node.axes):
        raise InvalidArgumentError(f"its axes are {node.axes!r:.300}; give different ones, of the {rank} that it has")
    return tuple(axis % rank for axis in node.axes)


def unify(first: Shape, second: Shape) -> Shape | None:
    """The shape that fits both, or None. An UNKNOWN size fits any other."""
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and UNKNOWN not in (a, b) for a, b in pairs):
        return None
    return tuple(map(max, pairs))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    common = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(wide := set(sizes) - {1, UNKNOWN}) > 1:
            listed = " and ".join(map(shape_text, shapes))
            raise InvalidArgumentError(f"its inputs are {listed}; on each axis the sizes must be equal, or 1")
        common.append(wide.pop() if wide else min(sizes))
    return tuple(common)


def _layer_dtype(node: Node, default: DType, inputs: Inputs) -> DType:
    dtype = common_dtype(inputs, FLOATS)
    if dtype is not (node.dtype or default):
        raise InvalidArgumentError(f"x is {dtype}, but its weights are {node.dtype or default}")
    return dtype


def _with_spatial_axes(x: Resolved) -> Shape:
    if len(x.shape) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x.shape)}, which has no spatial axis")
    return x.shape


def _with_placeholders(x: Shape, node: Node, taps: Shape) -> Shape:
    """The spatial sizes of x, with one that is large enough for the node in place of each unknown one."""
    padding = 0 if isinstance(node.padding, PaddingMode) else max(node.padding, default=0)
    ample = abs(max(node.dilation, default=1) * max(taps, default=1)) + 2 * abs(padding) + 1
    return tuple(ample if size == UNKNOWN else size for size in x[2:])


def _keep_unknown(result: Shape, x: Shape) -> Shape:
    return tuple(UNKNOWN if given == UNKNOWN else size for size, given in zip(result, x, strict=True))
