"""Pieces of CUDA C++: the packaged files, the names of types, and pointwise expressions."""

import struct
from collections.abc import Sequence
from functools import cache
from importlib import resources

from convserve.core.dtypes import DType
from convserve.core.expressions import Expr

STORED_TYPES = {
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.INT8: "signed char",
    DType.UINT8: "unsigned char",
    DType.INT16: "short",
    DType.UINT16: "unsigned short",
    DType.INT32: "int",
    DType.INT64: "Int64",
    DType.BOOL: "Bool",
}
WORKING_TYPES = {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.INT64: "Int64", DType.BOOL: "bool"}


@cache
def packaged(*files: str) -> str:
    """Each is a path within server/engines."""
    folder = resources.files("convserve.server.engines")
    return "\n".join(folder.joinpath(name).read_text() for name in files)


def prelude() -> str:
    return packaged("cuda/hardware.cu", "cuda/functions.cu")


def pointwise_text(expr: Expr, operands: Sequence[str]) -> str:
    """One literal, cast or function. A number from a client enters only as the digits of its bits."""
    if expr.function == "cast":
        return f"widen(Narrow<{STORED_TYPES[expr.detail]}>::of({operands[0]}))"
    if expr.function != "literal":
        return f"op_{expr.function}({', '.join(operands)})"
    if expr.dtype is DType.FLOAT32:
        return f"__uint_as_float(0x{struct.pack('>f', expr.detail).hex()}u)"
    if expr.dtype is DType.FLOAT64:
        return f"__longlong_as_double(0x{struct.pack('>d', expr.detail).hex()}ull)"
    return f"({WORKING_TYPES[expr.dtype]})0x{struct.pack('>q', expr.detail).hex()}ull"


def formula_text(formula: Expr) -> str:
    """A small formula of one argument, x."""
    return "x" if formula.function == "argument" else pointwise_text(formula, list(map(formula_text, formula.operands)))
