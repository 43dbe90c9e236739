"""Converters for pointwise operators."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from convserve.client.onnx import spellings
from convserve.client.onnx.batchnorm_folding import FoldableLayer
from convserve.client.onnx.importer import Importer, Result
from convserve.client.onnx.layers import IN_TRAINING, identity_layer
from convserve.client.onnx.model import OnnxNode, dtype_of
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Operator

# A factor beyond these could take a layer's weights out of float16's range.
_MIN_FOLDED_SCALE, _MAX_FOLDED_SCALE = 2**-8, 2**8

# ONNX's names for the operators that a graph has just as they are.
SAME = {
    **{name: Operator(name.lower()) for name in ("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin")},
    **{name: Operator(name.lower()) for name in ("Cos", "Tanh", "Erf", "Relu", "Sigmoid", "Softplus", "Mish", "PRelu")},
    **{name: Operator(name.lower()) for name in ("Equal", "Less", "Where")},
    **{name: Operator(f"logical_{name.lower()}") for name in ("And", "Or", "Not")},
    "Neg": Operator.NEGATE,
    "HardSwish": Operator.HARD_SWISH,
    "LessOrEqual": Operator.LESS_EQUAL,
}
_ARITHMETIC = {
    **dict.fromkeys(("Add", "Sum", "Mean"), Operator.ADD),
    "Sub": Operator.SUBTRACT,
    "Mul": Operator.MULTIPLY,
    "Div": Operator.DIVIDE,
    "Min": Operator.MINIMUM,
    "Max": Operator.MAXIMUM,
}


def _is_infinite(g: Graph, x: GraphTensor, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    # Nothing equals a NaN.
    ends = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return g.logical_or(*(g.equal(x, end) for end in ends))


# The others, from the graph, their inputs and their attributes.
COMPOSED: dict[str, Callable[..., Any]] = {
    "LeakyRelu": lambda g, x, alpha=0.01: g.leaky_relu(x, alpha),
    "HardSigmoid": lambda g, x, alpha=0.2, beta=0.5: g.hard_sigmoid(x, alpha, beta),
    "Elu": lambda g, x, alpha=1.0: g.elu(x, alpha),
    "Selu": lambda g, x, alpha=1.6732631921768188, gamma=1.0507010221481323: g.multiply(g.elu(x, alpha), gamma),
    "Celu": lambda g, x, alpha=1.0: g.where(
        g.less(x, 0), g.multiply(g.subtract(g.exp(g.divide(x, alpha)), 1), alpha), x
    ),
    "Gelu": lambda g, x, approximate=b"none": g.gelu(x, approximate.decode()),
    "Swish": lambda g, x, alpha=1.0: g.silu(x) if alpha == 1 else g.multiply(x, g.sigmoid(g.multiply(x, alpha))),
    "Softsign": lambda g, x: g.divide(x, g.add(g.abs(x), 1)),
    "ThresholdedRelu": lambda g, x, alpha=1.0: g.where(g.less(alpha, x), x, 0),
    "Reciprocal": lambda g, x: g.divide(1, x),
    "Tan": lambda g, x: g.divide(g.sin(x), g.cos(x)),
    "Mod": lambda g, a, b, fmod=0: g.fmod(a, b) if fmod else g.modulo(a, b),
    "Greater": lambda g, a, b: g.less(b, a),
    "GreaterOrEqual": lambda g, a, b: g.less_equal(b, a),
    "Xor": lambda g, a, b: g.logical_not(g.equal(a, b)),
    "IsNaN": lambda g, x: g.logical_not(g.equal(x, x)),
    "IsInf": _is_infinite,
}


def same(importer: Importer, node: OnnxNode) -> GraphTensor:
    return importer.graph._add(SAME[node.operator], broadcast_operands(importer, node), None)


def composed(importer: Importer, node: OnnxNode) -> GraphTensor:
    result: GraphTensor = COMPOSED[node.operator](
        importer.graph, *broadcast_operands(importer, node), **node.attributes
    )
    return result


def arithmetic(importer: Importer, node: OnnxNode) -> Result:
    operator, graph = _ARITHMETIC[node.operator], importer.graph
    if gate := spellings.as_gate(importer, node):
        return gate
    if node.operator in ("Mul", "Div"):
        _require_counted_sizes(importer, node)
    if layer := _folded(importer, node):
        return layer
    total = reduce(lambda a, b: graph._add(operator, [a, b], None), broadcast_operands(importer, node))
    return graph.divide(total, len(node.inputs)) if node.operator == "Mean" else total


def _require_counted_sizes(importer: Importer, node: OnnxNode) -> None:
    """A factor may be the number of elements that an earlier reduction had at the declared size, as in a variance."""
    for factor in (importer.constants[name] for name in node.inputs if name in importer.constants):
        tolerance = 2e-3 if factor.itemsize == 2 else 1e-6
        for n, need in importer.counts.items() if factor.size == 1 and factor != 1 else ():
            counted = np.array([n, n - 1, n / (n - 1), math.sqrt(n)])
            if np.isclose(factor.astype(float).item(), [counted, 1 / counted], tolerance, 0).any():
                importer.require(node, "factor", need)


def _folded(importer: Importer, node: OnnxNode) -> FoldableLayer | None:
    """Arithmetic with one constant for each channel, as a part of the layer before it."""
    names = list(node.proto.input)
    if node.operator in ("Add", "Sum", "Mul"):
        names.sort(key=importer.constants.__contains__)
    if node.operator in ("Min", "Max", "Mean") or len(names) != 2 or names[1] not in importer.constants:
        return None
    layer, given = importer.layer(names[0]), importer.constant_as_float64(names[1])
    with np.errstate(all="ignore"):
        # A lone shift must also survive being rounded, which an epsilon may not.
        is_kept = given.size > 1 or np.allclose(
            given.astype(importer.graph._dtype.numpy).astype(float), given, 2**-8, 0
        )
        if not layer and node.operator in ("Add", "Sum") and is_kept:
            layer = identity_layer(importer, node, names[0])
        if not layer or (values := layer.per_channel(1 / given if node.operator == "Div" else given)) is None:
            return None
    if node.operator in ("Mul", "Div"):
        is_moderate = _MIN_FOLDED_SCALE <= np.abs(values).max() <= _MAX_FOLDED_SCALE
        return layer.scaled(values, np.zeros_like(values)) if is_moderate else None
    return layer.scaled(np.ones_like(values), -values if node.operator == "Sub" else values)


def power(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, (x, exponent) = importer.graph, broadcast_operands(importer, node)
    is_mixed = DType(x.dtype).is_integer and not DType(exponent.dtype).is_integer
    dtype = DType.FLOAT64 if is_mixed else x.dtype
    return graph.cast(graph.power(graph.cast(x, dtype), graph.cast(exponent, dtype)), x.dtype)


def clip(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x = importer.graph, importer.operand(node)
    if DType(x.dtype).is_real_float and all(name in importer.constants for name in node.inputs[1:]):
        bounds = (
            importer.constant_as_float64(node.input(at)).item() if node.input(at) else node.attributes.get(name)
            for at, name in ((1, "min"), (2, "max"))
        )
        return graph.clip(x, *bounds)
    x = graph.maximum(x, importer.operand(node, 1)) if node.input(1) else x
    return graph.minimum(x, importer.operand(node, 2)) if node.input(2) else x


def cast(importer: Importer, node: OnnxNode) -> Result:
    if node.operator == "Cast":
        dtype = dtype_of("its result", node.attributes["to"])
    else:
        like = importer.layer(node.input(1))
        dtype = DType((like.x if like else importer.operand(node, 1)).dtype)
    dtype = importer.cast_dtype(dtype) if importer.has_data(node) else dtype
    layer = importer.layer(node.input(0))
    return layer if layer and layer.x.dtype == dtype else importer.graph.cast(importer.operand(node), dtype)


def identity(importer: Importer, node: OnnxNode) -> Result:
    if node.operator == "Dropout" and node.input(2) and importer.constant(node.input(2)):
        raise InvalidArgumentError(IN_TRAINING)
    return importer.pass_through(node)


def broadcast_operands(importer: Importer, node: OnnxNode) -> list[GraphTensor]:
    """An operand of a constant size ties the others to the size that the file declares."""
    operands = importer.operands(node)
    for x in operands if len(operands) > 1 else ():
        for axis, need in enumerate(importer.sizes.needs(x), -len(x.shape)):
            if any(other.shape[axis] > 1 for other in operands if len(other.shape) >= -axis):
                importer.require(node, "operand", need)
    return operands


ARITHMETIC_OPERATORS = tuple(_ARITHMETIC)
