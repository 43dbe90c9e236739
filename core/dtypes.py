"""Element types, and the dtype and shape of a tensor."""

import math
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from convserve.core.errors import InvalidArgumentError

Array = npt.NDArray[Any]
Shape = tuple[int, ...]


class DType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    INT8 = "int8"
    INT32 = "int32"
    UINT8 = "uint8"
    INT16 = "int16"
    UINT16 = "uint16"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def numpy(self) -> np.dtype[Any]:
        return _bfloat16() if self is DType.BFLOAT16 else _NUMPY[self]

    @property
    def itemsize(self) -> int:
        return 2 if self is DType.BFLOAT16 else _NUMPY[self].itemsize

    @property
    def is_complex(self) -> bool:
        return self in (DType.COMPLEX64, DType.COMPLEX128)

    @property
    def is_integer(self) -> bool:
        return self in (DType.INT8, DType.INT32, DType.UINT8, DType.INT16, DType.UINT16, DType.INT64)

    @property
    def is_real_float(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)

    @property
    def real(self) -> "DType":
        """The type of each part of a complex element; any other type is its own."""
        return {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}.get(self, self)

    @property
    def accumulator(self) -> "DType":
        """The type in which sums of products of this type are kept."""
        if self.is_integer:
            return DType.INT32
        return DType.FLOAT32 if self.itemsize == 2 else self

    @property
    def working(self) -> "DType":
        """The type in which a program's pointwise operators and reductions compute with elements of this type."""
        return DType.INT64 if self.is_integer else self.accumulator


CAMERA_DTYPES = (DType.UINT8, DType.INT16, DType.UINT16)
_ONLY_FOR_PROGRAMS = (DType.INT64, DType.BOOL)
_NUMPY = {dtype: np.dtype(dtype.value) for dtype in DType if dtype is not DType.BFLOAT16}
_BY_SCALAR_TYPE = {numpy.type: dtype for dtype, numpy in _NUMPY.items()}


@cache
def _bfloat16() -> np.dtype[Any]:
    # ml_dtypes can take most of a second to import, which every process would pay as it starts.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def parse_dtype(name: str, given: Any) -> DType:
    """Reads a dtype given by name, or as NumPy or PyTorch holds it."""
    if isinstance(given, np.dtype) and given.type in _BY_SCALAR_TYPE:
        return _BY_SCALAR_TYPE[given.type]
    label = _label(given)
    try:
        return DType(label.lower().removeprefix("torch."))
    except ValueError:
        raise InvalidArgumentError(f"{name} is {label}; use one of {', '.join(DType)}") from None


def parse_operand_dtype(name: str, given: Any) -> DType:
    """As `parse_dtype`, for an operand of a single operation, which takes fewer than a program."""
    with suppress(InvalidArgumentError):
        if (dtype := parse_dtype(name, given)) not in _ONLY_FOR_PROGRAMS:
            return dtype
    raise InvalidArgumentError(
        f"{name} is {_label(given)}; use float32, as astype('float32') gives, or another floating-point or complex one"
    )


def _label(dtype: Any) -> str:
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)


@dataclass(frozen=True)
class TensorSpec:
    """A dense, row-major tensor, without its elements."""

    dtype: DType
    shape: Shape

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize
