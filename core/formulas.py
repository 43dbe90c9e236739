"""The pointwise operators that take more than one function, as expressions."""

import math
from collections.abc import Callable

from convserve.core.dtypes import DType
from convserve.core.expressions import Expr, Operand, call, cast, clip, where
from convserve.core.problem import ActivationFunction, Gate


def leaky_relu(x: Expr, slope: Operand) -> Expr:
    return where(x < 0, x * slope, x)


def hard_sigmoid(x: Expr, slope: float, offset: float) -> Expr:
    return clip(x * slope + offset, 0, 1)


def elu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, call("expm1", x) * alpha, x)


def softplus(x: Expr) -> Expr:
    return call("maximum", x, 0) + call("log1p", call("exp", -call("abs", x)))


def sign(x: Expr) -> Expr:
    return where(x < 0, -1, where(x > 0, 1, x))


def modulo(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of b."""
    rest = call("fmod", a, b)
    return where(call("or", call("and", rest < 0, b > 0), call("and", rest > 0, b < 0)), rest + b, rest)


def power(x: Expr, exponent: Expr) -> Expr:
    if exponent.function == "literal" and exponent.detail in (1, 2, 3):
        return {1: x, 2: x * x, 3: x * x * x}[exponent.detail]
    if x.dtype is DType.INT64:
        # A GPU's pow may be a bit short of the integer.
        wide = call("power", cast(x, DType.FLOAT64), cast(exponent, DType.FLOAT64))
        return cast(where(exponent < 0, wide, call("round", wide)), DType.INT64)
    return call("power", x, exponent)


# What x is multiplied by.
_GATES: dict[Gate, Callable[[Expr], Expr]] = {
    Gate.SILU: lambda x: call("sigmoid", x),
    Gate.GELU: lambda x: call("erf", x * math.sqrt(0.5)) * 0.5 + 0.5,
    Gate.GELU_TANH: lambda x: call("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)),
    Gate.HARD_SWISH: lambda x: hard_sigmoid(x, 1 / 6, 0.5),
}


def activate(function: ActivationFunction, x: Expr) -> Expr:
    if function.gate:
        return x * _GATES[function.gate](x)
    if function.sigmoid:
        return call("sigmoid", x)
    return clip(x if function.slope == 1 else leaky_relu(x, function.slope), function.low, function.high)
