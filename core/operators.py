"""The table of graph operators: for each, its kind, its fields and its shape rule."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from convserve.core import shape_rules
from convserve.core.dtypes import DType, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Node, Operator, Resolved
from convserve.core.problem import RELU, ActivationFunction


class Kind(Enum):
    """How an operator is computed. The server's compiler has one rule for each kind, and names no operator."""

    CONVOLUTION = auto()
    POOLING = auto()
    SOFTMAX = auto()
    ACTIVATION = auto()
    ADD = auto()
    CONCAT = auto()
    RESHAPE = auto()


class Definition(NamedTuple):
    kind: Kind
    shape_rule: Callable[[Node, DType, Sequence[Shape]], Resolved]
    # The fields of `Node` that it takes. All others must keep their defaults.
    fields: tuple[str, ...] = ()
    min_inputs: int = 1
    max_inputs: int = 1
    # What an activation computes.
    function: Callable[[Node], ActivationFunction] | None = None


def _activation(function: Callable[[Node], ActivationFunction], *fields: str) -> Definition:
    return Definition(Kind.ACTIVATION, shape_rules.same_shape, fields, function=function)


_CONV = ("w_shape", "bias", "stride", "padding", "dilation", "groups", "flip")
_POOL = ("window", "stride", "padding", "dilation", "ceil_mode")

DEFINITIONS = {
    Operator.CONV: Definition(Kind.CONVOLUTION, shape_rules.convolution, _CONV),
    Operator.CONV_TRANSPOSE: Definition(Kind.CONVOLUTION, shape_rules.convolution, (*_CONV, "output_padding")),
    Operator.DENSE: Definition(Kind.CONVOLUTION, shape_rules.dense, ("w_shape", "bias", "groups")),
    Operator.ADD: Definition(Kind.ADD, shape_rules.add, min_inputs=2, max_inputs=2),
    Operator.CONCAT: Definition(Kind.CONCAT, shape_rules.concat, ("axis",), max_inputs=256),
    Operator.MAX_POOL: Definition(Kind.POOLING, shape_rules.pooling, _POOL),
    Operator.AVERAGE_POOL: Definition(Kind.POOLING, shape_rules.pooling, (*_POOL, "count_padding")),
    Operator.GLOBAL_MAX_POOL: Definition(Kind.POOLING, shape_rules.pooling),
    Operator.GLOBAL_AVERAGE_POOL: Definition(Kind.POOLING, shape_rules.pooling),
    Operator.FLATTEN: Definition(Kind.RESHAPE, shape_rules.flatten, ("features",)),
    Operator.RELU: _activation(lambda node: RELU),
    Operator.LEAKY_RELU: _activation(lambda node: ActivationFunction(node.slope), "slope"),
    Operator.CLIP: _activation(lambda node: ActivationFunction(low=node.low, high=node.high), "low", "high"),
    Operator.SIGMOID: _activation(lambda node: ActivationFunction(sigmoid=True)),
    Operator.SOFTMAX: Definition(Kind.SOFTMAX, shape_rules.softmax, ("axis",)),
}


def definition_of(node: Node) -> Definition:
    if node.operator not in DEFINITIONS:
        raise InvalidArgumentError(f"{node} has an operator that this version of convserve does not know")
    return DEFINITIONS[node.operator]
