"""Each ONNX operator that a program can hold, as nodes of a graph."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convserve.client.onnx.constants import STAND_IN
from convserve.client.onnx.layers import Layer
from convserve.client.onnx.model import OnnxNode, needed_nodes, open_model
from convserve.client.onnx.reader import Reader
from convserve.client.onnx.sizes import fix_sizes
from convserve.client.onnx.windows import window_keywords
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator, shape_text

_MOST_NAMED = 8
# A damaged model may have attributes and tensors of any type and length.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError)


def read_graph(source: Any, dtype: Any) -> Graph:
    """In the model's own dtype, if that is None."""
    model = open_model(source)
    try:
        nodes = needed_nodes(model)
        reader = Reader(model, nodes, dtype)
    except InvalidArgumentError:
        raise
    except _MALFORMED as error:
        raise InvalidArgumentError(f"the model is malformed: {error!r}") from error
    for position, node in enumerate(nodes):
        try:
            if reader.constants.fold(node):
                continue
            if node.operator == "Shape":
                reader.constants[node.proto.output[0]] = _shape(reader, node)
            elif node.operator in _OPERATORS:
                reader.note(node, _OPERATORS[node.operator](reader, node))
            else:
                raise _UnsupportedError
        except _UnsupportedError:
            raise InvalidArgumentError(_refusal(nodes[position:])) from None
        except _MALFORMED as error:
            text = str(error) if isinstance(error, InvalidArgumentError) else f"it is malformed: {error!r}"
            raise InvalidArgumentError(text if "node '" in text else f"{node}: {text}") from error
    for output in model.graph.output:
        reader.graph.output(output.name, reader.tensor(output.name))
    try:
        fix_sizes(model, nodes, reader)
    except InvalidArgumentError:
        raise
    except _MALFORMED as error:
        raise InvalidArgumentError(f"the model is malformed: {error!r}") from error
    return reader.graph


class _UnsupportedError(Exception):
    pass


def _refusal(rest: list[OnnxNode]) -> str:
    """The first node is refused. Of the others, it names one for each operator that may be."""
    first, known = rest[0], {*_OPERATORS, "Constant", "Shape"}
    others = {node.operator: node for node in reversed(rest) if node.operator not in (*known, first.operator)}
    more = ", ".join(map(str, list(others.values())[::-1][:_MOST_NAMED]))
    later = f" Later ones that may not be either: {more}." * bool(more)
    return f"{first} is not among the operators of a program, which docs/programs.md lists.{later}"


def _x(reader: Reader, node: OnnxNode) -> GraphTensor:
    return reader.tensor(node.input(0))


def _convolution(operator: Operator, reader: Reader, node: OnnxNode) -> Layer:
    w, bias = reader.numbers(node.input(1)), reader.numbers(node.input(2)) if node.input(2) else None
    keywords = {**window_keywords(node, w.shape[2:]), "groups": node.attributes.get("group", 1)}
    if operator is Operator.CONV_TRANSPOSE:
        keywords["output_padding"] = node.attributes.get("output_padding", 0)
    return Layer(operator, reader.name_for(node), _x(reader, node), w, bias, keywords)


def _dense(reader: Reader, node: OnnxNode) -> Layer:
    w, attributes = reader.numbers(node.input(1)), node.attributes
    if attributes.get("transA") or w.ndim != 2:
        raise InvalidArgumentError("it must multiply N,C by a constant matrix")
    w = (w if attributes.get("transB") else w.T) * attributes.get("alpha", 1.0)
    bias = _per_channel(reader, node.input(2), len(w), 2) * attributes.get("beta", 1.0) if node.input(2) else None
    return Layer(Operator.DENSE, reader.name_for(node), _x(reader, node), w, bias)


def _batch_norm(reader: Reader, node: OnnxNode) -> Layer:
    # Before opset 14, the running statistics among its outputs say so.
    if node.attributes.get("training_mode") or any(node.proto.output[1:]):
        raise InvalidArgumentError("it is in training mode; call eval() on the model before exporting it")
    gain, shift, mean, variance = (reader.numbers(node.input(position)) for position in range(1, 5))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return reader.layer(node, node.input(0)).scaled(scale, shift - mean * scale)


def _add(reader: Reader, node: OnnxNode) -> GraphTensor | Layer:
    names = sorted(node.proto.input, key=reader.constants.__contains__)
    if len(names) == 2 and names[1] in reader.constants:
        if names[0] in reader.constants:
            raise _UnsupportedError
        layer = reader.layer(node, names[0])
        shift = _per_channel(reader, names[1], layer.channels, len(layer.x.shape))
        return layer.scaled(np.ones_like(shift), shift)
    total, *others = map(reader.tensor, names)
    for other in others:
        if any({a, b} == {1, UNKNOWN} for a, b in zip(total.shape, other.shape, strict=False)):
            raise InvalidArgumentError(f"it broadcasts {shape_text(total.shape)} with {shape_text(other.shape)}")
        total = reader.graph.add(total, other, name=reader.name_for(node))
    return total


def _per_channel(reader: Reader, name: str, channels: int, rank: int) -> Array:
    given = reader.numbers(name)
    try:
        return np.broadcast_to(given, (1, channels, *[1] * (rank - 2))).reshape(channels)
    except ValueError:
        raise InvalidArgumentError(f"{name!r} has shape {given.shape}; it may vary only along the channels") from None


def _concat(reader: Reader, node: OnnxNode) -> GraphTensor:
    tensors, axis = list(map(reader.tensor, node.proto.input)), node.attributes["axis"]
    if axis % len(tensors[0].shape) == 0:
        reader.batches[node.proto.output[0]] = 2 * STAND_IN - len(reader.batches), None
    return reader.graph.concat(tensors, axis, name=reader.name_for(node))


def _pool(reader: Reader, node: OnnxNode) -> GraphTensor:
    window, attributes = node.attributes["kernel_shape"], node.attributes
    keywords = {
        **window_keywords(node, window),
        "ceil_mode": attributes.get("ceil_mode"),
        "name": reader.name_for(node),
    }
    if keywords["ceil_mode"] and keywords["padding"] == "valid":
        raise InvalidArgumentError("runtimes disagree on ceil_mode with auto_pad VALID; use pads")
    if node.operator == "MaxPool":
        return reader.graph.max_pool(_x(reader, node), window, **keywords)
    counts_padding = attributes.get("count_include_pad", False)
    return reader.graph.average_pool(_x(reader, node), window, count_padding=counts_padding, **keywords)


def _plain(operator: Operator, reader: Reader, node: OnnxNode, *arguments: Any) -> GraphTensor:
    result: GraphTensor = getattr(reader.graph, operator)(_x(reader, node), *arguments, name=reader.name_for(node))
    return result


def _reduce(operator: Operator, reader: Reader, node: OnnxNode) -> GraphTensor:
    _require_spatial_axes(reader, node)
    pooled = _plain(operator, reader, node)
    return pooled if node.attributes.get("keepdims", 1) else reader.graph.flatten(pooled, name=reader.name_for(node))


def _squeeze(reader: Reader, node: OnnxNode) -> GraphTensor:
    _require_spatial_axes(reader, node)
    if set(_x(reader, node).shape[2:]) != {1}:
        raise InvalidArgumentError("it may follow only a global pooling")
    return _plain(Operator.FLATTEN, reader, node)


def _require_spatial_axes(reader: Reader, node: OnnxNode) -> None:
    rank = len(_x(reader, node).shape)
    axes = reader.constant(node.input(1)).tolist() if node.input(1) else node.attributes.get("axes", [])
    if not axes or sorted(axis % rank for axis in axes) != list(range(2, rank)):
        raise InvalidArgumentError(f"its axes are {axes or 'not given'}; they must be all the spatial ones")


def _flatten(reader: Reader, node: OnnxNode) -> GraphTensor:
    if node.attributes.get("axis", 1) not in (1, 1 - len(_x(reader, node).shape)):
        raise InvalidArgumentError(f"axis is {node.attributes['axis']}; it must be 1")
    return _plain(Operator.FLATTEN, reader, node)


def _reshape(reader: Reader, node: OnnxNode) -> GraphTensor:
    source, rest = node.input(0), _x(reader, node).shape[1:]
    target = reader.constants[node.input(1)].tolist() if node.input(1) in reader.constants else []
    if len(target) == 2:
        is_batch = target[0] in reader.batches[source] or (target[0] == 0 and not node.attributes.get("allowzero"))
        if is_batch or target == [-1, reader.declared_sample_size(source) if UNKNOWN in rest else math.prod(rest)]:
            features = target[1] if target[1] > 0 else None
            return reader.graph.flatten(_x(reader, node), features=features, name=reader.name_for(node))
    raise InvalidArgumentError("a reshape may only flatten each sample")


def _shape(reader: Reader, node: OnnxNode) -> Array:
    sizes = [STAND_IN if size == UNKNOWN else size for size in _x(reader, node).shape[1:]]
    shape = np.array([reader.batches[node.input(0)][0], *sizes], np.int64)
    return shape[node.attributes.get("start") : node.attributes.get("end")]


def _clip(reader: Reader, node: OnnxNode) -> GraphTensor:
    bounds = (
        reader.numbers(node.input(position)).item() if node.input(position) else node.attributes.get(name)
        for position, name in ((1, "min"), (2, "max"))
    )
    return _plain(Operator.CLIP, reader, node, *bounds)


def _softmax(reader: Reader, node: OnnxNode) -> GraphTensor:
    shape, axis = _x(reader, node).shape, node.attributes.get("axis", -1 if reader.opset >= 13 else 1)
    if reader.opset < 13 and set(shape[axis % len(shape) + 1 :]) - {1}:
        raise InvalidArgumentError("before opset 13 it normalises several axes at once; export it with a later opset")
    return _plain(Operator.SOFTMAX, reader, node, axis)


def _unchanged(reader: Reader, node: OnnxNode) -> GraphTensor | Layer:
    """Of the operators that exporters leave behind, the uses that do nothing."""
    if node.operator == "Dropout" and node.input(2) and reader.constant(node.input(2)):
        raise InvalidArgumentError("it is in training mode; call eval() on the model before exporting it")
    if node.operator == "Pad" and np.any(reader.constant(node.input(1)) if node.input(1) else node.attributes["pads"]):
        raise _UnsupportedError
    if node.operator == "Cast" and (node.input(0) in reader.constants or node.attributes["to"] != reader.element_type):
        raise _UnsupportedError
    return reader.passed_on(node.input(0))


_OPERATORS: dict[str, Callable[[Reader, OnnxNode], GraphTensor | Layer]] = {
    "Conv": partial(_convolution, Operator.CONV),
    "ConvTranspose": partial(_convolution, Operator.CONV_TRANSPOSE),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(("Add", "Sum"), _add),
    "Concat": _concat,
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "GlobalMaxPool": partial(_plain, Operator.GLOBAL_MAX_POOL),
    "GlobalAveragePool": partial(_plain, Operator.GLOBAL_AVERAGE_POOL),
    "ReduceMax": partial(_reduce, Operator.GLOBAL_MAX_POOL),
    "ReduceMean": partial(_reduce, Operator.GLOBAL_AVERAGE_POOL),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Relu": partial(_plain, Operator.RELU),
    "LeakyRelu": lambda reader, node: _plain(Operator.LEAKY_RELU, reader, node, node.attributes.get("alpha", 0.01)),
    "Clip": _clip,
    "Sigmoid": partial(_plain, Operator.SIGMOID),
    "Softmax": _softmax,
    **dict.fromkeys(("Identity", "Dropout", "Pad", "Cast"), _unchanged),
}
