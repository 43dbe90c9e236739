"""Validates a graph, and works out its shapes: at registration as far as they are known, and for a call in full."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields

from convserve.core import geometry
from convserve.core.axis_rules import MAX_STEP
from convserve.core.dtypes import DType, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Graph, Input, Node, Resolved, shape_text
from convserve.core.operators import definition_of
from convserve.core.shape_rules import unify
from convserve.core.static_values import with_static_value

MAX_INPUTS_OR_OUTPUTS = 64
MAX_WARM_SHAPES = 32
_MAX_NODES, _MAX_EDGES, _MAX_NAME_BYTES = 8192, 32768, 256
_DEFAULTS = {field.name: field.default for field in fields(Node)[3:]}


def check_graph(graph: Graph) -> dict[str, Resolved]:
    """Returns the shape of each input and node, by name."""
    check_dtype(graph.dtype)
    for what, given in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        if not 1 <= len(given) <= MAX_INPUTS_OR_OUTPUTS:
            raise InvalidArgumentError(f"the graph has {len(given)} {what}; it may have 1 to {MAX_INPUTS_OR_OUTPUTS}")
    if len(graph.nodes) > _MAX_NODES:
        raise InvalidArgumentError(f"the graph has {len(graph.nodes)} nodes; it may have {_MAX_NODES}")
    if (edges := sum(len(node.inputs) for node in graph.nodes)) > _MAX_EDGES:
        raise InvalidArgumentError(f"the graph's nodes take {edges} inputs in all; they may take {_MAX_EDGES}")
    known: dict[str, Resolved] = {}
    for each in graph.inputs:
        known[each.name] = check_input(each, graph.dtype, known)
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
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES):
        raise InvalidArgumentError(f"a name in the graph is {name!r:.300}; use 1 to {_MAX_NAME_BYTES} bytes of text")
    if name in taken:
        raise InvalidArgumentError(f"the name {name!r} is used twice in the graph")


def check_input(given: Input, dtype: DType, known: Mapping[str, Resolved]) -> Resolved:
    check_name(given.name, known)
    if given.fixed_by:
        check_name(given.fixed_by, {})
    if given.dtype:
        _check_input_with_dtype(given, given.dtype)
    else:
        _check_input_with_channels(given)
    return Resolved(given.shape, given.dtype or dtype)


def _check_input_with_dtype(given: Input, dtype: DType) -> None:
    if given.channels or given.spatial_axes or given.fixed_size:
        raise InvalidArgumentError(f"input {given.name!r} has a dtype, so give its shape and not its channels")
    if dtype.is_complex:
        raise InvalidArgumentError(f"input {given.name!r} is {dtype}; a program has no complex tensors")
    if len(given.sizes) > geometry.MAX_AXES or not _are_sizes(given.sizes):
        raise InvalidArgumentError(
            f"input {given.name!r} has the shape {given.sizes!r:.300}; "
            f"give a positive size, or -1, for each of at most {geometry.MAX_AXES} axes"
        )


def _are_sizes(sizes: Shape) -> bool:
    return all(size == UNKNOWN or 1 <= size <= MAX_STEP for size in sizes)


def _check_input_with_channels(given: Input) -> None:
    if given.sizes:
        raise InvalidArgumentError(f"input {given.name!r} has a shape, so it needs a dtype")
    if not (1 <= given.channels <= MAX_STEP and 0 <= given.spatial_axes <= 3):
        raise InvalidArgumentError(
            f"input {given.name!r} has {given.channels} channels and {given.spatial_axes} spatial axes; "
            "use 1 or more channels, and 0 to 3 axes"
        )
    if given.fixed_size and (len(given.fixed_size) != given.spatial_axes or not _are_sizes(given.fixed_size)):
        raise InvalidArgumentError(
            f"input {given.name!r} has the fixed size {given.fixed_size!r:.300}; "
            f"give a positive size, or -1, for each of its {given.spatial_axes} spatial axes"
        )


def check_node(node: Node, dtype: DType, known: Mapping[str, Resolved]) -> Resolved:
    check_name(node.name, known)
    definition = definition_of(node)
    low, high = definition.min_inputs, definition.max_inputs
    if not low <= len(node.inputs) <= high:
        wanted = high if low == high else f"{low} to {high}"
        raise InvalidArgumentError(f"{node} has {len(node.inputs)} inputs, and takes {wanted}")
    for name in node.inputs:
        if name not in known:
            raise InvalidArgumentError(f"{node} takes {name!r:.300}, which is no input or earlier node")
    for field, default in _DEFAULTS.items():
        if getattr(node, field) != default and field not in definition.fields:
            raise InvalidArgumentError(f"{node} sets {field}, which that operator does not take")
    if node.dtype and node.dtype.is_complex:
        raise InvalidArgumentError(f"{node} is {node.dtype}; a program has no complex tensors")
    if (count := definition.parameters) and (len(node.numbers) != count or not all(map(math.isfinite, node.numbers))):
        raise InvalidArgumentError(f"{node} has the parameters {node.numbers!r:.300}; it takes {count} finite ones")
    if not all(math.isfinite(value or 0) for value in (node.slope, node.low, node.high)):
        raise InvalidArgumentError(f"{node} has a slope or a bound that is not a finite number")
    return _resolve(node, dtype, known)


def resolve_call(graph: Graph, inputs: tuple[TensorSpec, ...]) -> Mapping[str, Resolved]:
    """Returns every shape for a call with these inputs. The graph must have been checked."""
    _check_input_count(graph, len(inputs))
    known = {}
    for wanted, spec in zip(graph.inputs, inputs, strict=True):
        geometry.check_shape(wanted.name, spec.shape)
        if spec.dtype is not (dtype := wanted.dtype or graph.dtype):
            raise InvalidArgumentError(f"input {wanted.name!r} is {spec.dtype}, but the program takes {dtype}")
        if unify(wanted.shape, spec.shape) is None or 0 in spec.shape[1:]:
            raise InvalidArgumentError(
                f"input {wanted.name!r} has shape {spec.shape}, but the program takes {shape_text(wanted.shape)}: "
                + _explain_mismatch(wanted, spec.shape)
            )
        known[wanted.name] = Resolved(spec.shape, dtype)
    for node in graph.nodes:
        known[node.name] = _resolve(node, graph.dtype, known)
    return known


def input_specs(graph: Graph, shapes: Sequence[Shape]) -> tuple[TensorSpec, ...]:
    """The inputs of a call with these shapes."""
    _check_input_count(graph, len(shapes))
    return tuple(TensorSpec(each.dtype or graph.dtype, shape) for each, shape in zip(graph.inputs, shapes, strict=True))


def check_warm_shapes(graph: Graph, calls: Sequence[Sequence[Shape]]) -> None:
    if len(calls) > MAX_WARM_SHAPES:
        raise InvalidArgumentError(f"warm has {len(calls)} shapes; it may have {MAX_WARM_SHAPES}")
    for shapes in calls:
        try:
            resolve_call(graph, input_specs(graph, shapes))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"a shape in warm does not fit the program: {error}") from None


def _check_input_count(graph: Graph, count: int) -> None:
    if count != len(graph.inputs):
        names = ", ".join(each.name for each in graph.inputs)
        raise InvalidArgumentError(f"the program takes {names}, but was given {count} inputs")


def _explain_mismatch(wanted: Input, shape: Shape) -> str:
    has_its_channels = bool(wanted.dtype) or shape[1:2] == (wanted.channels,)
    if (wanted.fixed_size or wanted.fixed_by) and len(shape) == len(wanted.shape) and has_its_channels:
        return (
            f"{wanted.fixed_by or 'the network'} was exported for that size, and may be wrong at any other. "
            "Resize the input, or export the model again at the size that you need"
        )
    if wanted.dtype:
        return "those sizes, where ? stands for any, and only the first axis may be empty"
    return f"a batch, {wanted.channels} channels, and {wanted.spatial_axes} spatial axes that are not empty"


def _resolve(node: Node, dtype: DType, known: Mapping[str, Resolved]) -> Resolved:
    try:
        resolved = definition_of(node).rule(node, dtype, [known[name] for name in node.inputs])
        geometry.check_shape("its result", tuple(map(abs, resolved.shape)))
        return with_static_value(node, resolved, [known[name] for name in node.inputs])
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{node}: {error}") from None
