"""The table of graph operators: for each, its kind, its fields, its shape rule, and if it is pointwise its formula."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from convserve.core import formulas, index_rules, shape_rules
from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.expressions import Expr, call, cast, where
from convserve.core.graph import Node, Operator, Resolved
from convserve.core.problem import RELU, ActivationFunction, Gate
from convserve.core.shape_rules import ANY, BOOLS, FLOATS, NUMBERS, Accepted

Rule = Callable[[Node, DType, Sequence[Resolved]], Resolved]


class Kind(Enum):
    """How an operator is computed. The server's compiler has one rule for each kind."""

    CONVOLUTION = auto()
    POOLING = auto()
    # It reads no tensor's elements on the device.
    SOURCE = auto()
    POINTWISE = auto()
    INDEX_MAP = auto()
    REDUCTION = auto()


class Definition(NamedTuple):
    kind: Kind
    rule: Rule
    # The fields of `Node` that it takes. All others must keep their defaults.
    fields: tuple[str, ...] = ()
    min_inputs: int = 1
    max_inputs: int = 1
    # How many finite `numbers` it takes. With 0, that is left to its rule.
    parameters: int = 0
    # What a pointwise operator computes, from its inputs and then its parameters.
    formula: Callable[..., Expr] | None = None
    # In place of a formula, for an operator that a convolution may have as its activation.
    activation: Callable[[Node], ActivationFunction] | None = None


def _pointwise(
    formula: str | Callable[..., Expr],
    inputs: int = 1,
    takes: Accepted = FLOATS,
    parameters: int = 0,
    rule: Callable[..., Resolved] = shape_rules.pointwise,
) -> Definition:
    """A formula that is a string names one of `expressions.FUNCTIONS`."""
    computed = partial(call, formula) if isinstance(formula, str) else formula
    fields = ("numbers",) if parameters else ()
    return Definition(Kind.POINTWISE, partial(rule, takes), fields, inputs, inputs, parameters, computed)


def _activation(function: Callable[[Node], ActivationFunction], *fields: str, takes: Accepted = FLOATS) -> Definition:
    return Definition(Kind.POINTWISE, partial(shape_rules.pointwise, takes), fields, activation=function)


def _gate(gate: Gate) -> Definition:
    return _activation(lambda node: ActivationFunction(gate=gate))


def _index_map(rule: Rule, *fields: str, inputs: int = 1) -> Definition:
    return Definition(Kind.INDEX_MAP, rule, fields, inputs, inputs)


_CONV = ("w_shape", "bias", "stride", "padding", "dilation", "groups", "flip", "dtype")
_POOL = ("window", "stride", "padding", "dilation", "ceil_mode")
_CONSTANT = ("dtype", "w_shape", "shape", "integers", "numbers")
_RESIZE = ("axes", "mode", "coordinates", "antialias", "exclude_outside", "numbers")
_REDUCTION = Definition(Kind.REDUCTION, shape_rules.reduction, ("axes",))

DEFINITIONS = {
    Operator.CONV: Definition(Kind.CONVOLUTION, shape_rules.convolution, _CONV),
    Operator.CONV_TRANSPOSE: Definition(Kind.CONVOLUTION, shape_rules.convolution, (*_CONV, "output_padding")),
    Operator.DENSE: Definition(Kind.CONVOLUTION, shape_rules.dense, ("w_shape", "bias", "groups", "dtype")),
    Operator.MAX_POOL: Definition(Kind.POOLING, shape_rules.pooling, _POOL),
    Operator.AVERAGE_POOL: Definition(Kind.POOLING, shape_rules.pooling, (*_POOL, "count_padding")),
    Operator.CONSTANT: Definition(Kind.SOURCE, shape_rules.constant, _CONSTANT, 0, 0),
    Operator.SHAPE: Definition(Kind.SOURCE, shape_rules.shape_of),
    Operator.RANGE: Definition(Kind.SOURCE, shape_rules.number_range, (), 3, 3),
    Operator.CAST: Definition(Kind.POINTWISE, shape_rules.conversion, ("dtype",)),
    Operator.ADD: _pointwise("add", 2, NUMBERS),
    Operator.SUBTRACT: _pointwise("subtract", 2, NUMBERS),
    Operator.MULTIPLY: _pointwise("multiply", 2, NUMBERS),
    Operator.DIVIDE: _pointwise("divide", 2, NUMBERS),
    Operator.MODULO: _pointwise(formulas.modulo, 2, NUMBERS),
    Operator.FMOD: _pointwise("fmod", 2, NUMBERS),
    Operator.POWER: _pointwise(formulas.power, 2, NUMBERS),
    Operator.MINIMUM: _pointwise("minimum", 2, NUMBERS),
    Operator.MAXIMUM: _pointwise("maximum", 2, NUMBERS),
    Operator.EQUAL: _pointwise("equal", 2, ANY, rule=shape_rules.comparison),
    Operator.LESS: _pointwise("less", 2, NUMBERS, rule=shape_rules.comparison),
    Operator.LESS_EQUAL: _pointwise("less_equal", 2, NUMBERS, rule=shape_rules.comparison),
    Operator.LOGICAL_AND: _pointwise("and", 2, BOOLS),
    Operator.LOGICAL_OR: _pointwise("or", 2, BOOLS),
    Operator.LOGICAL_NOT: _pointwise("not", 1, BOOLS),
    Operator.WHERE: Definition(Kind.POINTWISE, shape_rules.selection, (), 3, 3, formula=where),
    Operator.NEGATE: _pointwise("negate", 1, NUMBERS),
    Operator.ABS: _pointwise("abs", 1, NUMBERS),
    Operator.SIGN: _pointwise(formulas.sign, 1, NUMBERS),
    Operator.FLOOR: _pointwise("floor"),
    Operator.CEIL: _pointwise("ceil"),
    Operator.ROUND: _pointwise("round"),
    Operator.SQRT: _pointwise("sqrt"),
    Operator.EXP: _pointwise("exp"),
    Operator.LOG: _pointwise("log"),
    Operator.SIN: _pointwise("sin"),
    Operator.COS: _pointwise("cos"),
    Operator.TANH: _pointwise("tanh"),
    Operator.ERF: _pointwise("erf"),
    Operator.RELU: _activation(lambda node: RELU, takes=NUMBERS),
    Operator.LEAKY_RELU: _activation(lambda node: ActivationFunction(node.slope), "slope"),
    Operator.CLIP: _activation(lambda node: ActivationFunction(low=node.low, high=node.high), "low", "high"),
    Operator.SIGMOID: _activation(lambda node: ActivationFunction(sigmoid=True)),
    Operator.SILU: _gate(Gate.SILU),
    Operator.GELU: _gate(Gate.GELU),
    Operator.GELU_TANH: _gate(Gate.GELU_TANH),
    Operator.HARD_SWISH: _gate(Gate.HARD_SWISH),
    Operator.PRELU: _pointwise(formulas.leaky_relu, 2, NUMBERS),
    Operator.HARD_SIGMOID: _pointwise(formulas.hard_sigmoid, parameters=2),
    Operator.ELU: _pointwise(formulas.elu, parameters=1),
    Operator.SOFTPLUS: _pointwise(formulas.softplus),
    Operator.MISH: _pointwise(lambda x: x * call("tanh", formulas.softplus(x))),
    Operator.FLATTEN: _index_map(index_rules.flatten, "features"),
    Operator.RESHAPE: _index_map(index_rules.reshape, inputs=2),
    Operator.SQUEEZE: _index_map(index_rules.squeeze, "axes"),
    Operator.UNSQUEEZE: _index_map(index_rules.unsqueeze, "axes"),
    Operator.TRANSPOSE: _index_map(index_rules.transpose, "axes"),
    Operator.EXPAND: _index_map(index_rules.expand, inputs=2),
    Operator.SLICE: _index_map(index_rules.slicing, "axes", inputs=4),
    Operator.GATHER: _index_map(index_rules.gather, "axis", inputs=2),
    Operator.PAD: _index_map(index_rules.pad, "axes", "mode", "numbers", inputs=2),
    Operator.RESIZE: _index_map(index_rules.resize, *_RESIZE, inputs=2),
    Operator.CONCAT: Definition(Kind.INDEX_MAP, index_rules.concat, ("axis",), max_inputs=256),
    Operator.GLOBAL_MAX_POOL: Definition(Kind.REDUCTION, shape_rules.global_pooling),
    Operator.GLOBAL_AVERAGE_POOL: Definition(Kind.REDUCTION, shape_rules.global_pooling),
    Operator.SUM: _REDUCTION,
    Operator.MEAN: _REDUCTION,
    Operator.PRODUCT: _REDUCTION,
    Operator.MAX: _REDUCTION,
    Operator.MIN: _REDUCTION,
    Operator.ARGMAX: _REDUCTION._replace(rule=shape_rules.position),
    Operator.ARGMIN: _REDUCTION._replace(rule=shape_rules.position),
    Operator.SOFTMAX: Definition(Kind.REDUCTION, shape_rules.normalisation, ("axis",)),
    Operator.LOG_SOFTMAX: Definition(Kind.REDUCTION, shape_rules.normalisation, ("axis",)),
    Operator.NORMALIZE: Definition(Kind.REDUCTION, shape_rules.normalisation, ("axes", "numbers"), parameters=1),
}


def definition_of(node: Node) -> Definition:
    if node.operator not in DEFINITIONS:
        raise InvalidArgumentError(f"{node} has an operator that this version of convserve does not know")
    return DEFINITIONS[node.operator]


def formula_of(node: Node, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """What a pointwise node computes. `dtype` is that of its result."""
    definition = definition_of(node)
    if definition.activation:
        return formulas.activate(definition.activation(node), operands[0])
    if definition.formula is None:
        return cast(operands[0], dtype)
    result = definition.formula(*operands, *node.numbers)
    # A float keeps its extra digits until it is stored, but an integer must wrap at each step.
    return cast(result, dtype) if dtype.is_integer else result
