"""Validates a graph, and works out its shapes: at registration as far as they are known, and for a call in full."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple, cast

from convserve.core import geometry
from convserve.core.dtypes import DType, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Graph, Input, Node, Operator, shape_text
from convserve.core.options import PaddingMode
from convserve.core.pooling import PoolAxis, Pooling
from convserve.core.problem import Convolution, Direction, Softmax

MOST_ENDS = 64
_MOST_NODES, _MOST_EDGES, _MOST_JOINED, _LONGEST_NAME = 2048, 8192, 256, 256

_WINDOW_FIELDS = ("stride", "padding", "dilation")
_CONV_FIELDS = ("w_shape", "bias", *_WINDOW_FIELDS, "groups", "flip")
_FIELDS: dict[Operator, tuple[str, ...]] = {
    Operator.CONV: _CONV_FIELDS,
    Operator.CONV_TRANSPOSE: (*_CONV_FIELDS, "output_padding"),
    Operator.DENSE: ("w_shape", "bias", "groups"),
    Operator.FLATTEN: ("features",),
    Operator.CONCAT: ("axis",),
    Operator.MAX_POOL: ("window", *_WINDOW_FIELDS, "ceil_mode"),
    Operator.AVERAGE_POOL: ("window", *_WINDOW_FIELDS, "ceil_mode", "count_padding"),
    Operator.LEAKY_RELU: ("slope",),
    Operator.CLIP: ("low", "high"),
    Operator.SOFTMAX: ("axis",),
}


class Resolved(NamedTuple):
    """A node's result. Its work, channels-first, means something only if all sizes were known."""

    shape: Shape
    work: Convolution | Pooling | Softmax | None = None


def check_graph(graph: Graph) -> dict[str, Resolved]:
    """By the name of each input and node."""
    check_dtype(graph.dtype)
    for what, given, most in (("inputs", graph.inputs, MOST_ENDS), ("outputs", graph.outputs, MOST_ENDS)):
        if not 1 <= len(given) <= most:
            raise InvalidArgumentError(f"the graph has {len(given)} {what}; it may have 1 to {most}")
    if len(graph.nodes) > _MOST_NODES:
        raise InvalidArgumentError(f"the graph has {len(graph.nodes)} nodes; it may have {_MOST_NODES}")
    if (edges := sum(len(node.inputs) for node in graph.nodes)) > _MOST_EDGES:
        raise InvalidArgumentError(f"the graph's nodes take {edges} inputs in all; they may take {_MOST_EDGES}")
    known: dict[str, Resolved] = {}
    for each in graph.inputs:
        known[each.name] = check_input(each, known)
    for node in graph.nodes:
        known[node.name] = check_node(node, graph.dtype, known)
    for position, output in enumerate(graph.outputs):
        check_name(output.name, {each.name: None for each in graph.outputs[:position]})
        if output.source not in known:
            raise InvalidArgumentError(f"output {output.name!r} is {output.source!r:.300}, which is no input or node")
    return known


def check_dtype(given: object) -> DType:
    with suppress(InvalidArgumentError):
        if (dtype := parse_dtype("dtype", given)).is_real_float:
            return dtype
    raise InvalidArgumentError(f"a program's dtype is float16, bfloat16, float32 or float64, not {given}")


def check_name(name: str, taken: Mapping[str, object]) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME):
        raise InvalidArgumentError(f"a name in the graph is {name!r:.300}; use 1 to {_LONGEST_NAME} bytes of text")
    if name in taken:
        raise InvalidArgumentError(f"the name {name!r} is used twice in the graph")


def check_input(given: Input, known: Mapping[str, Resolved]) -> Resolved:
    check_name(given.name, known)
    if not (1 <= given.channels <= geometry.MAX_STEP and 0 <= given.spatial_axes <= 3):
        raise InvalidArgumentError(
            f"input {given.name!r} has {given.channels} channels and {given.spatial_axes} spatial axes; "
            "use 1 or more channels, and 0 to 3 axes"
        )
    if given.fixed_size and (
        len(given.fixed_size) != given.spatial_axes
        or not all(size == UNKNOWN or 1 <= size <= geometry.MAX_STEP for size in given.fixed_size)
    ):
        raise InvalidArgumentError(
            f"input {given.name!r} has the fixed size {given.fixed_size!r:.300}; "
            f"give a positive size, or -1, for each of its {given.spatial_axes} spatial axes"
        )
    if given.fixed_by:
        check_name(given.fixed_by, {})
    return Resolved(given.shape)


def check_node(node: Node, dtype: DType, known: Mapping[str, Resolved]) -> Resolved:
    check_name(node.name, known)
    least, most = {Operator.ADD: (2, 2), Operator.CONCAT: (1, _MOST_JOINED)}.get(node.operator, (1, 1))
    if not least <= len(node.inputs) <= most:
        wanted = most if least == most else f"{least} to {most}"
        raise InvalidArgumentError(f"{node} has {len(node.inputs)} inputs, and takes {wanted}")
    for name in node.inputs:
        if name not in known:
            raise InvalidArgumentError(f"{node} takes {name!r:.300}, which is no input or earlier node")
    for field in fields(Node)[3:]:
        if field.name not in _FIELDS.get(node.operator, ()) and getattr(node, field.name) != field.default:
            raise InvalidArgumentError(f"{node} sets {field.name}, which that operator does not take")
    if not all(math.isfinite(value or 0) for value in (node.slope, node.low, node.high)):
        raise InvalidArgumentError(f"{node} has a slope or a bound that is not a finite number")
    return _resolve(node, dtype, known)


def resolve_call(graph: Graph, inputs: tuple[TensorSpec, ...]) -> Mapping[str, Resolved]:
    """For a graph that has been checked."""
    if len(inputs) != len(graph.inputs):
        names = ", ".join(each.name for each in graph.inputs)
        raise InvalidArgumentError(f"the program takes {names}, but was given {len(inputs)} inputs")
    known = {}
    for wanted, spec in zip(graph.inputs, inputs, strict=True):
        geometry.check_shape(wanted.name, spec.shape)
        if spec.dtype is not graph.dtype:
            raise InvalidArgumentError(f"input {wanted.name!r} is {spec.dtype}, but the program takes {graph.dtype}")
        if _unified(wanted.shape, spec.shape) is None or 0 in spec.shape[1:]:
            raise InvalidArgumentError(
                f"input {wanted.name!r} has shape {spec.shape}, but the program takes {shape_text(wanted.shape)}: "
                + _explain_mismatch(wanted, spec.shape)
            )
        known[wanted.name] = Resolved(spec.shape)
    for node in graph.nodes:
        known[node.name] = _resolve(node, graph.dtype, known)
    return known


def _explain_mismatch(wanted: Input, shape: Shape) -> str:
    if wanted.fixed_size and len(shape) == len(wanted.shape) and shape[1] == wanted.channels:
        return (
            f"{wanted.fixed_by or 'the network'} was exported for that size, and may be wrong at any other. "
            "Resize the input, or export the model again at the size that you need"
        )
    return f"a batch, {wanted.channels} channels, and {wanted.spatial_axes} spatial axes that are not empty"


def _resolve(node: Node, dtype: DType, known: Mapping[str, Resolved]) -> Resolved:
    try:
        shapes = [known[name].shape for name in node.inputs]
        resolved = _RULES[node.operator](node, dtype, shapes) if node.operator in _RULES else Resolved(shapes[0])
        geometry.check_shape("its result", tuple(map(abs, resolved.shape)))
        return resolved
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{node}: {error}") from None


def _convolution(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(x) != len(node.w_shape) or len(x) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; both need the same 1 to 3 spatial axes")
    geometry.check_shape("w", node.w_shape)
    takes = node.w_shape[1] * node.groups if node.operator is Operator.CONV else node.w_shape[0]
    if x[1] != takes and node.groups > 0:
        raise InvalidArgumentError(
            f"x has {x[1]} channels, but w of shape {node.w_shape} with groups={node.groups} takes {takes}"
        )
    specs = TensorSpec(dtype, _standing_in(x, node, node.w_shape[2:])), TensorSpec(dtype, node.w_shape)
    if node.operator is Operator.CONV:
        operation = geometry.forward(*specs, None, node.settings)
    else:
        operation = geometry.conv_transpose(*specs, None, node.output_padding, node.settings)
    return Resolved(_masked(operation.result.shape, x), replace(cast(Convolution, operation.problem), bias=node.bias))


def _dense(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(node.w_shape) != 2 or _unified(x, (UNKNOWN, node.w_shape[1] * node.groups)) is None:
        raise InvalidArgumentError(f"x is {shape_text(x)} and w {node.w_shape}; they must be N,C and K,C/groups")
    sample, w = (abs(x[0]), node.w_shape[1] * node.groups, 1, 1), (*node.w_shape, 1, 1)
    problem = geometry.describe(Direction.FORWARD, dtype, sample, w, node.settings, node.bias)
    return Resolved((x[0], node.w_shape[0]), problem)


def _pooling(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    if len(x) < 3:
        raise InvalidArgumentError(f"x is {shape_text(x)}, which has no spatial axis")
    if is_global := node.operator in (Operator.GLOBAL_MAX_POOL, Operator.GLOBAL_AVERAGE_POOL):
        axes = tuple(PoolAxis(size, 1, size) for size in x[2:])
    else:
        axes = geometry.pool_axes(_standing_in(x, node, node.window)[2:], node.window, node.settings, node.ceil_mode)
    takes_max = node.operator in (Operator.MAX_POOL, Operator.GLOBAL_MAX_POOL)
    pooling = Pooling(dtype, x[0], x[1], axes, takes_max, node.count_padding)
    return Resolved(pooling.output.shape if is_global else _masked(pooling.output.shape, x), pooling)


def _add(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    if (shape := _unified(*shapes)) is None:
        raise InvalidArgumentError(f"its inputs are {' and '.join(map(shape_text, shapes))}; they must have one shape")
    return Resolved(shape)


def _concat(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    axis = _axis(node, shapes[0])
    common: Shape | None = (UNKNOWN,) * len(shapes[0])
    for shape in shapes:
        common = common and _unified(common, tuple(UNKNOWN if at == axis else size for at, size in enumerate(shape)))
    if common is None:
        listed = ", ".join(dict.fromkeys(map(shape_text, shapes)))
        raise InvalidArgumentError(f"its inputs are {listed}; they may differ only along axis {axis}")
    sizes = [shape[axis] for shape in shapes]
    return Resolved((*common[:axis], UNKNOWN if UNKNOWN in sizes else sum(sizes), *common[axis + 1 :]))


def _flatten(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    batch, *rest = shapes[0]
    size = UNKNOWN if UNKNOWN in rest else math.prod(rest)
    if node.features < 0 or (node.features and size not in (UNKNOWN, node.features)):
        raise InvalidArgumentError(f"x is {shape_text(shapes[0])}, but each sample must have {node.features} elements")
    return Resolved((batch, node.features or size))


def _softmax(node: Node, dtype: DType, shapes: Sequence[Shape]) -> Resolved:
    (x,) = shapes
    return Resolved(x, geometry.softmax(TensorSpec(dtype, x), _axis(node, x), log=False).problem)


_RULES: dict[Operator, Callable[[Node, DType, Sequence[Shape]], Resolved]] = {
    **dict.fromkeys((Operator.CONV, Operator.CONV_TRANSPOSE), _convolution),
    **{operator: _pooling for operator in Operator if operator.endswith("_pool")},
    Operator.DENSE: _dense,
    Operator.ADD: _add,
    Operator.CONCAT: _concat,
    Operator.FLATTEN: _flatten,
    Operator.SOFTMAX: _softmax,
}


def _axis(node: Node, shape: Shape) -> int:
    if not -len(shape) <= node.axis < len(shape):
        raise InvalidArgumentError(f"axis is {node.axis}, but its input has {len(shape)} axes")
    return node.axis % len(shape)


def _unified(first: Shape, second: Shape) -> Shape | None:
    """What both may be, or None."""
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and UNKNOWN not in (a, b) for a, b in pairs):
        return None
    return tuple(map(max, pairs))


def _standing_in(x: Shape, node: Node, taps: Shape) -> Shape:
    """With a size that is large enough for the node in place of each unknown one."""
    padding = 0 if isinstance(node.padding, PaddingMode) else max(node.padding, default=0)
    ample = abs(max(node.dilation, default=1) * max(taps, default=1)) + 2 * abs(padding) + 1
    return (abs(x[0]), x[1], *(ample if size == UNKNOWN else size for size in x[2:]))


def _masked(result: Shape, x: Shape) -> Shape:
    return tuple(UNKNOWN if given == UNKNOWN else size for size, given in zip(result, x, strict=True))
