"""Converters for convolutions, matrix products, poolings and batch normalisation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convserve.client.onnx.batchnorm_folding import FoldableLayer
from convserve.client.onnx.importer import Importer, Result
from convserve.client.onnx.model import OnnxNode
from convserve.client.programs.graph import GraphTensor
from convserve.core.dtypes import Array, DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator

IN_TRAINING = "it is in training mode; call eval() on the model before exporting it"


def convolution(importer: Importer, node: OnnxNode) -> FoldableLayer:
    x, w = importer.operand(node), importer.constant_as_float64(node.input(1))
    bias = importer.constant_as_float64(node.input(2)) if node.input(2) else None
    keywords = {**_window_keywords(node, w.shape[2:]), "groups": node.attributes.get("group", 1)}
    if node.operator == "Conv":
        return FoldableLayer(Operator.CONV, node.printable_name, x, w, bias, keywords)
    keywords["output_padding"] = node.attributes.get("output_padding", 0)
    if "output_shape" in node.attributes or node.text("auto_pad", "").startswith("SAME"):
        keywords |= _transposed_padding(importer, node, x, w.shape[2:], keywords)
    return FoldableLayer(Operator.CONV_TRANSPOSE, node.printable_name, x, w, bias, keywords)


def gemm(importer: Importer, node: OnnxNode) -> Result:
    graph, attributes = importer.graph, node.attributes
    sides: list[Any] = [_side(importer, node, position) for position in (0, 1)]
    for at, flag in enumerate(("transA", "transB")):
        if attributes.get(flag) and (rank := len(sides[at].shape)) > 1:
            transpose = graph.transpose if isinstance(sides[at], GraphTensor) else np.transpose
            sides[at] = transpose(sides[at], (*range(rank - 2), rank - 1, rank - 2))
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    product = _product(importer, node, *(each if isinstance(each, GraphTensor) else each * alpha for each in sides))
    if alpha != 1 and all(isinstance(each, GraphTensor) for each in sides):
        product = graph.multiply(product, alpha)
    if not (node.input(2) and beta):
        return product
    if node.input(2) not in importer.constants:
        return graph.add(_added(importer, product), graph.multiply(importer.operand(node, 2), beta))
    shift = importer.constant_as_float64(node.input(2)) * beta
    if isinstance(product, FoldableLayer) and (bias := product.per_channel(shift)) is not None:
        return replace(product, bias=bias)
    return graph.add(_added(importer, product), shift)


def matmul(importer: Importer, node: OnnxNode) -> Result:
    return _product(importer, node, _side(importer, node, 0), _side(importer, node, 1))


def pooling(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x, window = importer.graph, importer.operand(node), node.attributes["kernel_shape"]
    keywords = {**_window_keywords(node, window), "ceil_mode": node.attributes.get("ceil_mode")}
    if keywords["ceil_mode"] and keywords["padding"] == "valid":
        raise InvalidArgumentError("runtimes disagree on ceil_mode with auto_pad VALID; use pads")
    if node.operator == "AveragePool":
        return graph.average_pool(x, window, count_padding=node.attributes.get("count_include_pad", False), **keywords)
    floats = graph.cast(x, DType.FLOAT32) if DType(x.dtype).is_integer else x
    return graph.cast(graph.max_pool(floats, window, **keywords), x.dtype)


def batch_norm(importer: Importer, node: OnnxNode) -> Result:
    # Before opset 14, training mode shows only as extra outputs: the running statistics.
    if node.attributes.get("training_mode") or any(node.proto.output[1:]):
        raise InvalidArgumentError(IN_TRAINING)
    gain, shift, mean, variance = (importer.constant_as_float64(node.input(position)) for position in range(1, 5))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        shift = shift - mean * scale
    for find in (importer.layer, lambda name: identity_layer(importer, node, name)):
        if (layer := find(node.input(0))) and scale.shape == (layer.channels,):
            column = scale.reshape(-1, *[1] * (len(layer.x.shape) - 2))
            if layer.per_channel(column) is not None:
                return layer.scaled(scale, shift)
    return importer.graph._scaled_per_channel(importer.operand(node), scale, shift)


def identity_layer(importer: Importer, node: OnnxNode, name: str) -> FoldableLayer | None:
    """A layer that changes nothing, to fold a scale and a shift into. Every release of the server can run that."""
    x = importer.tensor(name)
    if not (2 <= len(x.shape) <= 5 and x.shape[1] > 0 and x.dtype == importer.graph._dtype and name in importer.data):
        return None
    return FoldableLayer.identity(node.printable_name, x)


def _side(importer: Importer, node: OnnxNode, position: int) -> GraphTensor | Array:
    name = node.input(position)
    return importer.constant_as_float64(name) if name in importer.constants else importer.operand(node, position)


def _added(importer: Importer, result: Result) -> GraphTensor:
    return result.add_to(importer.graph) if isinstance(result, FoldableLayer) else result


def _product(importer: Importer, node: OnnxNode, a: Any, b: Any) -> Result:
    """As `numpy.matmul`. A constant matrix makes it a dense layer, and anything else a sum of products."""
    graph, name = importer.graph, node.printable_name
    if isinstance(b, np.ndarray) and b.ndim == 2 and DType(a.dtype).is_real_float:
        return FoldableLayer(Operator.DENSE, name, a, b.T)
    if isinstance(a, np.ndarray) and a.ndim == 2 and DType(b.dtype).is_real_float and (rank := len(b.shape)) > 1:
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        return FoldableLayer(Operator.DENSE, name, graph.transpose(b, swapped), a, axes=swapped)
    a, b = graph._like(a, b)
    if len(b.shape) == 1:
        summed: GraphTensor = graph.sum(graph.multiply(a, b), -1)
    else:
        b = graph.unsqueeze(b, -3) if len(a.shape) > 1 else b
        summed = graph.sum(graph.multiply(graph.unsqueeze(a, -1), b), -2)
    return summed


def _window_keywords(node: OnnxNode, taps: Sequence[int]) -> dict[str, Any]:
    ones, attributes = [1] * len(taps), node.attributes
    stride, dilation = attributes.get("strides", ones), attributes.get("dilations", ones)
    if list(attributes.get("kernel_shape", taps)) != list(taps):
        raise InvalidArgumentError(f"kernel_shape is {attributes['kernel_shape']}, but its filter has {list(taps)}")
    rules = {"NOTSET": attributes.get("pads", 0), "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    if set(stride) == {1}:
        # As numbers, which every release of the server takes.
        reaches = (step * (count - 1) for count, step in zip(taps, dilation, strict=True))
        rules["SAME_LOWER"] = [(reach - reach // 2, reach // 2) for reach in reaches]
    return {"stride": stride, "dilation": dilation, "padding": rules[node.text("auto_pad", "NOTSET")]}


def _transposed_padding(
    importer: Importer, node: OnnxNode, x: GraphTensor, taps: Sequence[int], keywords: dict[str, Any]
) -> dict[str, Any]:
    """The padding that gives a transposed convolution its `output_shape`, or else its input's size times stride."""
    stride, extra = np.array(keywords["stride"]), np.broadcast_to(keywords["output_padding"], len(taps))
    totals = np.array(keywords["dilation"]) * (np.array(taps) - 1) + 1 - stride + extra
    if "output_shape" in node.attributes:
        sizes = importer.sizes.declared(x).shape[2:]
        if UNKNOWN in sizes:
            raise InvalidArgumentError("output_shape holds for one size of x, which the model does not declare")
        importer.require(node, "output_shape", importer.sizes.needs(x)[2:])
        totals += stride * sizes - node.attributes["output_shape"][-len(taps) :]
    # What is missing at the end is output padding.
    totals, extra = totals.clip(0), extra - totals.clip(max=0)
    before = totals // 2 if node.text("auto_pad", "") == "SAME_UPPER" else totals - totals // 2
    return {"padding": [*before.tolist(), *(totals - before).tolist()], "output_padding": extra.tolist()}
