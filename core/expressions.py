"""Expressions of single elements, and their meaning in NumPy. Every pointwise operator is a formula over these."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from convserve.core.dtypes import Array, DType

Operand: TypeAlias = "Expr | float"

_PREDICATES = frozenset(("equal", "less", "less_equal", "and", "or", "not"))
# Past this, erf is 1 to the last bit of a float64.
_ERF_LIMIT = 6.0
_ERF_POINTS_PER_UNIT = 64
# The largest power of two in an int64, which every floating-point type that computes holds exactly.
_INT64_LIMIT = 2.0**62


class Expr:
    """A function of its operands. Equal expressions are one object, so shared work is found by identity.

    `dtype` is the type that it is computed in: float32, float64, int64 or bool. `detail` is a literal's value, a cast's
    type, or whatever another kind of leaf needs.
    """

    __slots__ = ("__weakref__", "detail", "dtype", "function", "operands")
    _existing: ClassVar["WeakValueDictionary[Hashable, Expr]"] = WeakValueDictionary()

    function: str
    dtype: DType
    operands: tuple["Expr", ...]
    detail: Any

    def __new__(cls, function: str, dtype: DType, operands: tuple["Expr", ...] = (), detail: Hashable = None) -> "Expr":
        # 0.0 equals -0.0, and a NaN not even itself.
        key = function, dtype, operands, detail.hex() if isinstance(detail, float) else detail
        if (found := cls._existing.get(key)) is None:
            found = cls._existing[key] = super().__new__(cls)
            found.function, found.dtype, found.operands, found.detail = function, dtype, operands, detail
        return found

    def __add__(self, other: Operand) -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: Operand) -> "Expr":
        return call("subtract", self, other)

    def __mul__(self, other: Operand) -> "Expr":
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Expr":
        return call("divide", self, other)

    def __neg__(self) -> "Expr":
        return call("negate", self)

    def __lt__(self, other: Operand) -> "Expr":
        return call("less", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return call("less", other, self)


def literal(value: Any, dtype: DType) -> Expr:
    with np.errstate(over="ignore"):
        return Expr("literal", dtype.working, detail=np.array(value).astype(dtype.working.numpy).item())


def argument(position: int, dtype: DType) -> Expr:
    return Expr("argument", dtype.working, detail=position)


def call(function: str, *operands: Operand) -> Expr:
    """Numbers among the operands take the type of the others."""
    dtype = next(each.dtype for each in operands if isinstance(each, Expr))
    given = tuple(each if isinstance(each, Expr) else literal(each, dtype) for each in operands)
    return Expr(function, DType.BOOL if function in _PREDICATES else dtype, given)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    either = call("where", chosen, otherwise)
    return Expr("where", either.dtype, (condition, *either.operands))


def is_nan(x: Expr) -> Expr:
    return call("not", call("equal", x, x))


def clip(x: Expr, low: float | None, high: float | None) -> Expr:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


def cast(x: Expr, dtype: DType) -> Expr:
    """An integer wraps into a narrower one. A float is truncated and saturates, and a NaN becomes 0."""
    if x.dtype is dtype:
        return x
    if dtype.is_integer and x.dtype.is_real_float:
        bounds, finite = np.iinfo(dtype.numpy), where(is_nan(x), 0, clip(x, -_INT64_LIMIT, _INT64_LIMIT))
        return clip(Expr("cast", DType.INT64, (finite,), DType.INT64), int(bounds.min), int(bounds.max))
    # Pixels are scaled before they are rounded to 16 bits, in which a uint16 may not even be finite.
    through = dtype.working if dtype.is_real_float and not x.dtype.is_real_float else dtype
    return Expr("cast", dtype.working, (x,), through)


def in_order(roots: Iterable[Expr], is_leaf: Callable[[Expr], bool] = lambda expr: False) -> list[Expr]:
    """Every expression under the roots, once, and after its operands."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in () if is_leaf(expr) else expr.operands:
                visit(operand)
            found[expr] = None

    for root in roots:
        visit(root)
    return list(found)


def compute(expr: Expr, operands: Sequence[Any]) -> Any:
    """The value of one literal, cast or function, from arrays of its operands' values."""
    if expr.function == "literal":
        return expr.dtype.numpy.type(expr.detail)
    if expr.function == "cast":
        return np.asarray(operands[0]).astype(expr.detail.numpy, copy=False).astype(expr.dtype.numpy, copy=False)
    return FUNCTIONS[expr.function](*operands)


def evaluate(formula: Expr, arguments: Sequence[Array]) -> Array:
    values: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for expr in in_order([formula]):
            if expr.function == "argument":
                values[expr] = arguments[expr.detail]
            else:
                values[expr] = compute(expr, [values[operand] for operand in expr.operands])
    return np.asarray(values[formula])


def _divide(a: Array, b: Array) -> Any:
    """Integers are truncated, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Any:
    """NumPy has none. This is the Taylor series around the nearest point of a grid."""
    size = np.minimum(np.abs(x), _ERF_LIMIT)
    nearest = np.rint(np.fmin(size, _ERF_LIMIT) * _ERF_POINTS_PER_UNIT)
    distance, points = size - nearest / _ERF_POINTS_PER_UNIT, nearest.astype(np.intp)
    total = np.zeros_like(size)
    for coefficients in _erf_series(x.dtype)[::-1]:
        total = total * distance + coefficients.take(points)
    return np.copysign(total, x)


@cache
def _erf_series(dtype: np.dtype[Any]) -> Array:
    at = np.arange(_ERF_LIMIT * _ERF_POINTS_PER_UNIT + 1) / _ERF_POINTS_PER_UNIT
    terms = [np.array([math.erf(each) for each in at]), 2 / math.sqrt(math.pi) * np.exp(-at * at)]
    # From erf'' = -2 x erf'.
    for n in range(2 if dtype == np.float32 else 6):
        terms.append(-2 * (at * (n + 1) * terms[-1] + n * terms[-2]) / ((n + 1) * (n + 2)))
    return np.array(terms, dtype)


# Each has a twin in server/engines/cuda/functions.cu.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": _divide,
    "fmod": np.fmod,
    "power": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    # np.negative reads the wrong elements at some strides (NumPy 2.4).
    "negate": lambda x: x * -1,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(x * -1)),
}
