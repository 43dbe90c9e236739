"""Converters for reductions, softmax and normalisations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from convserve.client.onnx.declared_sizes import Need
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import DType
from convserve.core.graph import Operator

_PLAIN = {
    "ReduceSum": Operator.SUM,
    "ReduceMean": Operator.MEAN,
    "ReduceProd": Operator.PRODUCT,
    "ReduceMax": Operator.MAX,
    "ReduceMin": Operator.MIN,
}
_GLOBAL_POOLS = {"ReduceMean": Operator.GLOBAL_AVERAGE_POOL, "ReduceMax": Operator.GLOBAL_MAX_POOL}


def _log_sum_exp(g: Graph, x: GraphTensor, axes: Any) -> Any:
    peak = g.max(x, axes, keepdims=True)
    peak = g.where(g.less(g.abs(peak), math.inf), peak, 0)
    return g.add(g.log(g.sum(g.exp(g.subtract(x, peak)), axes, keepdims=True)), peak)


_COMPOSED: dict[str, Callable[[Graph, GraphTensor, Any], Any]] = {
    "ReduceL1": lambda g, x, axes: g.sum(g.abs(x), axes, keepdims=True),
    "ReduceL2": lambda g, x, axes: g.sqrt(g.sum(g.multiply(x, x), axes, keepdims=True)),
    "ReduceSumSquare": lambda g, x, axes: g.sum(g.multiply(x, x), axes, keepdims=True),
    "ReduceLogSum": lambda g, x, axes: g.log(g.sum(x, axes, keepdims=True)),
    "ReduceLogSumExp": _log_sum_exp,
}
REDUCE_OPERATORS = (*_PLAIN, *_COMPOSED)


def reduction(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x = importer.graph, importer.operand(node)
    rank, keeps = len(x.shape), node.attributes.get("keepdims", 1)
    axes = tuple(importer.axes(node, 1) or (() if node.attributes.get("noop_with_empty_axes") else range(rank)))
    _note_count(importer, x, axes)
    is_spatial = rank > 2 and sorted(axis % rank for axis in axes) == list(range(2, rank))
    if is_spatial and node.operator in _GLOBAL_POOLS:
        pooled = graph._add(_GLOBAL_POOLS[node.operator], [_as_numbers(graph, x)], None)
        return graph.cast(pooled if keeps else graph.flatten(pooled), x.dtype)
    if node.operator in _PLAIN:
        result = graph._add(_PLAIN[node.operator], [_as_numbers(graph, x)], None, axes=axes)
    else:
        result = _COMPOSED[node.operator](graph, _widened(graph, x), axes)
    return graph.cast(result if keeps else graph.squeeze(result, axes), x.dtype)


def global_pooling(importer: Importer, node: OnnxNode) -> GraphTensor:
    pool = importer.graph.global_max_pool if node.operator == "GlobalMaxPool" else importer.graph.global_average_pool
    x = importer.operand(node)
    _note_count(importer, x, range(2, len(x.shape)))
    return pool(x)


def position(importer: Importer, node: OnnxNode) -> Any:
    graph, x, axis = importer.graph, importer.operand(node), node.attributes.get("axis", 0)
    find, keeps = graph.argmax if node.operator == "ArgMax" else graph.argmin, bool(node.attributes.get("keepdims", 1))
    if not node.attributes.get("select_last_index"):
        return find(x, axis, keepdims=keeps)
    last = graph.subtract(graph.gather(graph.shape(x), axis, 0), 1)
    return graph.subtract(last, find(graph.slice(x, axis, step=-1), axis, keepdims=keeps))


def softmax(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x = importer.graph, importer.operand(node)
    method = graph.softmax if node.operator == "Softmax" else graph.log_softmax
    axis = node.attributes.get("axis", -1 if importer.opset >= 13 else 1)
    first = axis % len(x.shape)
    if importer.opset >= 13 or set(x.shape[first + 1 :]) <= {1}:
        return method(x, axis)
    # Before opset 13, it is over all the axes from that one on.
    return graph.reshape(method(graph._merge_axes(x, first, len(x.shape) - first), first), graph.shape(x))


def normalisation(importer: Importer, node: OnnxNode) -> Any:
    graph, x, attributes = importer.graph, importer.operand(node), node.attributes
    epsilon = attributes.get("epsilon", 1e-5)
    scale, bias = (_parameter(importer, node, position) for position in (1, 2))
    if node.operator == "InstanceNormalization":
        return graph.instance_norm(x, scale, bias, epsilon=epsilon)
    if node.operator == "GroupNormalization":
        groups = attributes["num_groups"]
        if importer.opset < 21:
            # The scale and the bias have one value for each group.
            scale, bias = (importer.constant(node.input(at)).repeat(x.shape[1] // groups) for at in (1, 2))
        return graph.group_norm(x, groups, scale, bias, epsilon=epsilon)
    axes = range(len(x.shape))[attributes.get("axis", -1) :]
    if node.operator == "LayerNormalization":
        return graph.layer_norm(x, axes, scale, bias, epsilon=epsilon)
    wide = _widened(graph, x)
    root = graph.sqrt(graph.add(graph.mean(graph.multiply(wide, wide), axes, keepdims=True), epsilon))
    return graph.multiply(graph.cast(graph.divide(wide, root), x.dtype), scale)


def lp_normalisation(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x = importer.graph, importer.operand(node)
    wide = _widened(graph, x)
    norm = _COMPOSED[f"ReduceL{node.attributes.get('p', 2)}"](graph, wide, node.attributes.get("axis", -1))
    return graph.cast(graph.where(graph.equal(norm, 0), 0, graph.divide(wide, norm)), x.dtype)


def local_response(importer: Importer, node: OnnxNode) -> GraphTensor:
    given = node.attributes
    numbers = given["size"], given.get("alpha", 1e-4), given.get("beta", 0.75), given.get("bias", 1.0)
    return importer.graph.local_response_norm(importer.operand(node), *numbers)


def _note_count(importer: Importer, x: GraphTensor, axes: Sequence[int]) -> None:
    shape, needs = importer.sizes.declared(x).shape, importer.sizes.needs(x)
    if (count := math.prod(max(shape[axis], 0) for axis in axes)) > 2:
        for axis in axes:
            importer.counts[count] = importer.counts.get(count, Need.NONE) | needs[axis]


def _parameter(importer: Importer, node: OnnxNode, position: int) -> Any:
    name = node.input(position)
    return (
        importer.constants[name] if name in importer.constants else importer.operand(node, position) if name else None
    )


def _as_numbers(graph: Graph, x: GraphTensor) -> GraphTensor:
    return graph.cast(x, DType.UINT8) if x.dtype == DType.BOOL else x


def _widened(graph: Graph, x: GraphTensor) -> GraphTensor:
    """Squares and exponentials would overflow 16 bits."""
    dtype = DType(x.dtype)
    return graph.cast(x, dtype.working if dtype.is_real_float else DType.FLOAT64)
