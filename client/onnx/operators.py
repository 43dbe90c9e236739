"""One converter for each ONNX operator that a program can hold."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from convserve.client.onnx.batchnorm_folding import FoldableLayer
from convserve.client.onnx.constant_folding import SYMBOLIC_SIZE
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode
from convserve.client.programs.graph import GraphTensor
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator, shape_text

_MAX_NODES_NAMED = 8


class UnsupportedError(Exception):
    """The node's operator, or this use of it, has no counterpart in a graph."""


def convert(importer: Importer, node: OnnxNode) -> None:
    if importer.constants.fold(node):
        return
    if node.operator == "Shape":
        importer.constants[node.proto.output[0]] = _shape(importer, node)
    elif node.operator in _CONVERTERS:
        importer.set_result(node, _CONVERTERS[node.operator](importer, node))
    else:
        raise UnsupportedError


def describe_unsupported(rest: list[OnnxNode]) -> str:
    """The error for the first of these nodes. It also names one later node for each other unknown operator."""
    first, known = rest[0], {*_CONVERTERS, "Constant", "Shape"}
    others = {node.operator: node for node in reversed(rest) if node.operator not in (*known, first.operator)}
    more = ", ".join(map(str, list(others.values())[::-1][:_MAX_NODES_NAMED]))
    later = f" Later ones that may not be either: {more}." if more else ""
    return f"{first} is not among the operators of a program, which docs/programs.md lists.{later}"


def _x(importer: Importer, node: OnnxNode) -> GraphTensor:
    return importer.tensor(node.input(0))


def _convolution(operator: Operator, importer: Importer, node: OnnxNode) -> FoldableLayer:
    w = importer.constant_as_float64(node.input(1))
    bias = importer.constant_as_float64(node.input(2)) if node.input(2) else None
    keywords = {**_window_keywords(node, w.shape[2:]), "groups": node.attributes.get("group", 1)}
    if operator is Operator.CONV_TRANSPOSE:
        keywords["output_padding"] = node.attributes.get("output_padding", 0)
    return FoldableLayer(operator, importer.name_for(node), _x(importer, node), w, bias, keywords)


def _dense(importer: Importer, node: OnnxNode) -> FoldableLayer:
    w, attributes = importer.constant_as_float64(node.input(1)), node.attributes
    if attributes.get("transA") or w.ndim != 2:
        raise InvalidArgumentError("it must multiply N,C by a constant matrix")
    w = (w if attributes.get("transB") else w.T) * attributes.get("alpha", 1.0)
    bias = _per_channel(importer, node.input(2), len(w), 2) * attributes.get("beta", 1.0) if node.input(2) else None
    return FoldableLayer(Operator.DENSE, importer.name_for(node), _x(importer, node), w, bias)


def _batch_norm(importer: Importer, node: OnnxNode) -> FoldableLayer:
    # Before opset 14, training mode shows only as extra outputs: the running statistics.
    if node.attributes.get("training_mode") or any(node.proto.output[1:]):
        raise InvalidArgumentError("it is in training mode; call eval() on the model before exporting it")
    gain, shift, mean, variance = (importer.constant_as_float64(node.input(position)) for position in range(1, 5))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return importer.layer(node, node.input(0)).scaled(scale, shift - mean * scale)


def _add(importer: Importer, node: OnnxNode) -> GraphTensor | FoldableLayer:
    names = sorted(node.proto.input, key=importer.constants.__contains__)
    if len(names) == 2 and names[1] in importer.constants:
        if names[0] in importer.constants:
            raise UnsupportedError
        layer = importer.layer(node, names[0])
        shift = _per_channel(importer, names[1], layer.channels, len(layer.x.shape))
        return layer.scaled(np.ones_like(shift), shift)
    total, *others = map(importer.tensor, names)
    for other in others:
        if any({a, b} == {1, UNKNOWN} for a, b in zip(total.shape, other.shape, strict=False)):
            raise InvalidArgumentError(f"it broadcasts {shape_text(total.shape)} with {shape_text(other.shape)}")
        total = importer.graph.add(total, other, name=importer.name_for(node))
    return total


def _per_channel(importer: Importer, name: str, channels: int, rank: int) -> Array:
    given = importer.constant_as_float64(name)
    try:
        return np.broadcast_to(given, (1, channels, *[1] * (rank - 2))).reshape(channels)
    except ValueError:
        raise InvalidArgumentError(f"{name!r} has shape {given.shape}; it may vary only along the channels") from None


def _concat(importer: Importer, node: OnnxNode) -> GraphTensor:
    tensors, axis = list(map(importer.tensor, node.proto.input)), node.attributes["axis"]
    if axis % len(tensors[0].shape) == 0:
        importer.batches[node.proto.output[0]] = 2 * SYMBOLIC_SIZE - len(importer.batches), None
    return importer.graph.concat(tensors, axis, name=importer.name_for(node))


def _pool(importer: Importer, node: OnnxNode) -> GraphTensor:
    window, attributes = node.attributes["kernel_shape"], node.attributes
    keywords = {
        **_window_keywords(node, window),
        "ceil_mode": attributes.get("ceil_mode"),
        "name": importer.name_for(node),
    }
    if keywords["ceil_mode"] and keywords["padding"] == "valid":
        raise InvalidArgumentError("runtimes disagree on ceil_mode with auto_pad VALID; use pads")
    if node.operator == "MaxPool":
        return importer.graph.max_pool(_x(importer, node), window, **keywords)
    counts_padding = attributes.get("count_include_pad", False)
    return importer.graph.average_pool(_x(importer, node), window, count_padding=counts_padding, **keywords)


def _unary(operator: Operator, importer: Importer, node: OnnxNode, *arguments: Any) -> GraphTensor:
    add_node: Callable[..., GraphTensor] = getattr(importer.graph, operator)
    return add_node(_x(importer, node), *arguments, name=importer.name_for(node))


def _reduce(operator: Operator, importer: Importer, node: OnnxNode) -> GraphTensor:
    _require_spatial_axes(importer, node)
    pooled = _unary(operator, importer, node)
    if node.attributes.get("keepdims", 1):
        return pooled
    return importer.graph.flatten(pooled, name=importer.name_for(node))


def _squeeze(importer: Importer, node: OnnxNode) -> GraphTensor:
    _require_spatial_axes(importer, node)
    if set(_x(importer, node).shape[2:]) != {1}:
        raise InvalidArgumentError("it may follow only a global pooling")
    return _unary(Operator.FLATTEN, importer, node)


def _require_spatial_axes(importer: Importer, node: OnnxNode) -> None:
    rank = len(_x(importer, node).shape)
    axes = importer.constant(node.input(1)).tolist() if node.input(1) else node.attributes.get("axes", [])
    if not axes or sorted(axis % rank for axis in axes) != list(range(2, rank)):
        raise InvalidArgumentError(f"its axes are {axes or 'not given'}; they must be all the spatial ones")


def _flatten(importer: Importer, node: OnnxNode) -> GraphTensor:
    if node.attributes.get("axis", 1) not in (1, 1 - len(_x(importer, node).shape)):
        raise InvalidArgumentError(f"axis is {node.attributes['axis']}; it must be 1")
    return _unary(Operator.FLATTEN, importer, node)


def _reshape(importer: Importer, node: OnnxNode) -> GraphTensor:
    source, rest = node.input(0), _x(importer, node).shape[1:]
    target = importer.constants[node.input(1)].tolist() if node.input(1) in importer.constants else []
    if len(target) == 2:
        is_batch = target[0] in importer.batches[source] or (target[0] == 0 and not node.attributes.get("allowzero"))
        if is_batch or target == [-1, importer.declared_sample_size(source) if UNKNOWN in rest else math.prod(rest)]:
            features = target[1] if target[1] > 0 else None
            return importer.graph.flatten(_x(importer, node), features=features, name=importer.name_for(node))
    raise InvalidArgumentError("a reshape may only flatten each sample")


def _shape(importer: Importer, node: OnnxNode) -> Array:
    sizes = [SYMBOLIC_SIZE if size == UNKNOWN else size for size in _x(importer, node).shape[1:]]
    shape = np.array([importer.batches[node.input(0)][0], *sizes], np.int64)
    return shape[node.attributes.get("start") : node.attributes.get("end")]


def _clip(importer: Importer, node: OnnxNode) -> GraphTensor:
    bounds = (
        importer.constant_as_float64(node.input(position)).item() if node.input(position) else node.attributes.get(name)
        for position, name in ((1, "min"), (2, "max"))
    )
    return _unary(Operator.CLIP, importer, node, *bounds)


def _softmax(importer: Importer, node: OnnxNode) -> GraphTensor:
    shape, axis = _x(importer, node).shape, node.attributes.get("axis", -1 if importer.opset >= 13 else 1)
    if importer.opset < 13 and set(shape[axis % len(shape) + 1 :]) - {1}:
        raise InvalidArgumentError("before opset 13 it normalises several axes at once; export it with a later opset")
    return _unary(Operator.SOFTMAX, importer, node, axis)


def _no_op(importer: Importer, node: OnnxNode) -> GraphTensor | FoldableLayer:
    """Exporters leave these operators behind. Only the uses that change nothing are supported."""
    if node.operator == "Dropout" and node.input(2) and importer.constant(node.input(2)):
        raise InvalidArgumentError("it is in training mode; call eval() on the model before exporting it")
    if node.operator == "Pad":
        pads = importer.constant(node.input(1)) if node.input(1) else node.attributes["pads"]
        if np.any(pads):
            raise UnsupportedError
    if node.operator == "Cast" and (
        node.input(0) in importer.constants or node.attributes["to"] != importer.element_type
    ):
        raise UnsupportedError
    return importer.pass_through(node.input(0))


_CONVERTERS: dict[str, Callable[[Importer, OnnxNode], GraphTensor | FoldableLayer]] = {
    "Conv": partial(_convolution, Operator.CONV),
    "ConvTranspose": partial(_convolution, Operator.CONV_TRANSPOSE),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(("Add", "Sum"), _add),
    "Concat": _concat,
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "GlobalMaxPool": partial(_unary, Operator.GLOBAL_MAX_POOL),
    "GlobalAveragePool": partial(_unary, Operator.GLOBAL_AVERAGE_POOL),
    "ReduceMax": partial(_reduce, Operator.GLOBAL_MAX_POOL),
    "ReduceMean": partial(_reduce, Operator.GLOBAL_AVERAGE_POOL),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Relu": partial(_unary, Operator.RELU),
    "LeakyRelu": lambda importer, node: _unary(Operator.LEAKY_RELU, importer, node, node.attributes.get("alpha", 0.01)),
    "Clip": _clip,
    "Sigmoid": partial(_unary, Operator.SIGMOID),
    "Softmax": _softmax,
    **dict.fromkeys(("Identity", "Dropout", "Pad", "Cast"), _no_op),
}


def _window_keywords(node: OnnxNode, taps: Sequence[int]) -> dict[str, Any]:
    ones, attributes = [1] * len(taps), node.attributes
    stride, dilation = attributes.get("strides", ones), attributes.get("dilations", ones)
    if list(attributes.get("kernel_shape", taps)) != list(taps):
        raise InvalidArgumentError(f"kernel_shape is {attributes['kernel_shape']}, but its filter has {list(taps)}")
    if "output_shape" in attributes:
        raise InvalidArgumentError("output_shape would fix the spatial size; use pads and output_padding")
    return {"stride": stride, "dilation": dilation, "padding": _padding(node, taps, stride, dilation)}


def _padding(node: OnnxNode, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Any:
    rule = node.attributes.get("auto_pad", b"NOTSET").decode()
    if rule in ("NOTSET", ""):
        return node.attributes.get("pads", 0)
    if rule == "VALID":
        return "valid"
    is_transposed = node.operator == "ConvTranspose"
    if rule == "SAME_UPPER" and not is_transposed:
        return "same"
    extra = node.attributes.get("output_padding", [0] * len(taps))
    totals = [d * (k - 1) + 1 - s + more for k, s, d, more in zip(taps, stride, dilation, extra, strict=True)]
    # In these cases the padding would depend on the size of x, or be negative.
    if rule not in ("SAME_UPPER", "SAME_LOWER") or min(totals) < 0 or not (is_transposed or max(stride) == 1):
        raise InvalidArgumentError(f"auto_pad {rule} is not supported with strides {stride}; use pads")
    pairs = [(total // 2, total - total // 2) for total in totals]
    return pairs if rule == "SAME_UPPER" else [pair[::-1] for pair in pairs]
