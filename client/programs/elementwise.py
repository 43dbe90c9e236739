"""`Graph`'s pointwise operators. An operand may be a number or an array, and all broadcast as in NumPy."""

from numbers import Real
from typing import Any, Protocol, cast

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.programs.nodes import GraphTensor, NodeList
from convserve.core.dtypes import DType, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator
from convserve.core.options import parse_bool


class _Unary(Protocol):
    def __call__(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor: ...


class _Binary(Protocol):
    def __call__(self, a: Any, b: Any, *, name: str | None = None) -> GraphTensor: ...


def _unary(operator: Operator) -> _Unary:
    def method(self: NodeList, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(operator, [x], name)

    method.__name__ = method.__qualname__ = operator.value
    return cast(_Unary, method)


def _binary(operator: Operator) -> _Binary:
    def method(self: NodeList, a: Any, b: Any, *, name: str | None = None) -> GraphTensor:
        return self._add(operator, self._like(a, b), name)

    method.__name__ = method.__qualname__ = operator.value
    return cast(_Binary, method)


class ElementwiseMethods(NodeList):
    subtract = _binary(Operator.SUBTRACT)
    multiply = _binary(Operator.MULTIPLY)
    modulo = _binary(Operator.MODULO)
    fmod = _binary(Operator.FMOD)
    power = _binary(Operator.POWER)
    minimum = _binary(Operator.MINIMUM)
    maximum = _binary(Operator.MAXIMUM)
    equal = _binary(Operator.EQUAL)
    less = _binary(Operator.LESS)
    less_equal = _binary(Operator.LESS_EQUAL)
    logical_and = _binary(Operator.LOGICAL_AND)
    logical_or = _binary(Operator.LOGICAL_OR)
    logical_not = _unary(Operator.LOGICAL_NOT)
    negate = _unary(Operator.NEGATE)
    abs = _unary(Operator.ABS)
    sign = _unary(Operator.SIGN)
    floor = _unary(Operator.FLOOR)
    ceil = _unary(Operator.CEIL)
    round = _unary(Operator.ROUND)
    sqrt = _unary(Operator.SQRT)
    exp = _unary(Operator.EXP)
    log = _unary(Operator.LOG)
    sin = _unary(Operator.SIN)
    cos = _unary(Operator.COS)
    tanh = _unary(Operator.TANH)
    erf = _unary(Operator.ERF)
    silu = _unary(Operator.SILU)
    hard_swish = _unary(Operator.HARD_SWISH)
    softplus = _unary(Operator.SOFTPLUS)
    mish = _unary(Operator.MISH)

    def add(self, a: Any, b: Any, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.ADD, self._like(a, b), name)

    def divide(self, a: Any, b: Any, *, truncate: bool = False, name: str | None = None) -> GraphTensor:
        """Integers need `truncate`, so that pixels / 255 cannot be all zeros by mistake."""
        operands = self._like(a, b)
        if DType(operands[0].dtype).is_integer != parse_bool("truncate", truncate):
            advice = "truncate is for integers" if truncate else "cast them first, or give truncate=True"
            raise InvalidArgumentError(f"the operands of divide are {operands[0].dtype}; {advice}")
        return self._add(Operator.DIVIDE, operands, name)

    def where(self, condition: GraphTensor, a: Any, b: Any, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.WHERE, [condition, *self._like(a, b)], name)

    def cast(self, x: GraphTensor, dtype: Any = None, *, name: str | None = None) -> GraphTensor:
        """By default to the graph's dtype. A float is truncated to an integer and saturates, and a NaN becomes 0."""
        wanted = self._dtype if dtype is None else parse_dtype("dtype", dtype)
        if self._resolved[self._name_of(x)].dtype is wanted:
            return x
        return self._add(Operator.CAST, [x], name, dtype=wanted)

    def relu(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.RELU, [x], name)

    def leaky_relu(self, x: GraphTensor, slope: float = 0.01, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.LEAKY_RELU, [x], name, slope=parse_number("slope", slope))

    def prelu(self, x: GraphTensor, slopes: Any, *, name: str | None = None) -> GraphTensor:
        """One slope, or one for each channel."""
        return self._add(Operator.PRELU, self._like(x, self._per_channel(x, "slopes", slopes)), name)

    def clip(
        self, x: GraphTensor, low: float | None = None, high: float | None = None, *, name: str | None = None
    ) -> GraphTensor:
        low = None if low is None or parse_number("low", low) == -np.inf else float(low)
        high = None if high is None or parse_number("high", high) == np.inf else float(high)
        return self._add(Operator.CLIP, [x], name, low=low, high=high)

    def sigmoid(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.SIGMOID, [x], name)

    def hard_sigmoid(
        self, x: GraphTensor, slope: float = 1 / 6, offset: float = 0.5, *, name: str | None = None
    ) -> GraphTensor:
        numbers = parse_number("slope", slope), parse_number("offset", offset)
        return self._add(Operator.HARD_SIGMOID, [x], name, numbers=numbers)

    def elu(self, x: GraphTensor, alpha: float = 1.0, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.ELU, [x], name, numbers=(parse_number("alpha", alpha),))

    def gelu(self, x: GraphTensor, approximate: str = "none", *, name: str | None = None) -> GraphTensor:
        if approximate not in ("none", "tanh"):
            raise InvalidArgumentError(f"approximate is {approximate!r}; use none or tanh")
        return self._add(Operator.GELU if approximate == "none" else Operator.GELU_TANH, [x], name)

    def _per_channel(self, x: GraphTensor, name: str, given: Any) -> Any:
        """One value for each channel, shaped so that it broadcasts against x."""
        shape = (-1, *[1] * (len(self._shape_of(x)) - 2))
        if isinstance(given, GraphTensor):
            return self._add(Operator.RESHAPE, [given, self._static(shape)], None)
        array = as_array(name, given)
        if array.size > 1 and (array.size != max(array.shape) or x.shape[1:2] not in ((array.size,), (UNKNOWN,))):
            raise InvalidArgumentError(f"{name} has shape {array.shape}; give a value for each channel of x")
        return array.reshape(shape)


def parse_number(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real):
        raise InvalidArgumentError(f"{name} is {given!r}; use a number")
    return float(given)
