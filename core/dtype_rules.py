"""Which dtypes a convolution takes, computes in and gives. Each refusal names a cure."""

from convserve.core.dtypes import CAMERA_DTYPES, DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import ConvSettings, Layout
from convserve.core.problem import Direction

_WIDER_RESULTS = {
    DType.FLOAT16: DType.FLOAT32,
    DType.BFLOAT16: DType.FLOAT32,
    DType.FLOAT32: DType.FLOAT64,
    DType.INT8: DType.FLOAT32,
}


def common_dtype(**operands: DType) -> DType:
    """The dtype that two operands are convolved in. Camera data is widened to the other's, if that holds it exactly."""
    (first_name, first), (second_name, second) = operands.items()
    for (name, data), other in zip(operands.items(), (second, first), strict=True):
        if name != "w" and data in CAMERA_DTYPES and other.is_real_float and other.itemsize > data.itemsize:
            return other
    if first is second and (first.is_real_float or first.is_complex or first is DType.INT8):
        return first
    wanted = _cure_for(first, second)
    is_widened = first in CAMERA_DTYPES and wanted.is_real_float
    names = [
        name for name, dtype in operands.items() if dtype is not wanted and not (is_widened and name == first_name)
    ]
    cure = " and ".join(f"{name}.astype('{wanted}')" for name in names)
    found = (
        f"the operands' dtype is {first}"
        if first is second
        else f"{first_name} is {first} but {second_name} is {second}"
    )
    raise InvalidArgumentError(f"{found}; convert with {cure}")


def computed_result_dtype(direction: Direction, dtype: DType, settings: ConvSettings) -> DType:
    """The result's dtype, before any cut to a camera's."""
    if not (dtype.is_real_float or dtype.is_complex or (dtype is DType.INT8 and direction is Direction.FORWARD)):
        raise InvalidArgumentError(
            f"the operands' dtype is {dtype}; use a floating-point or complex one, such as float32, or int8 for forward"
        )
    if dtype is not DType.INT8 and Layout.NCHW_VECT_C in (settings.layout, settings.filter_layout):
        raise InvalidArgumentError(f"layout nchw_vect_c is for int8, but the operands are {dtype}")
    if dtype.is_complex and settings.activation:
        raise InvalidArgumentError(f"activation {settings.activation} has no meaning for {dtype}")
    if settings.out_dtype in CAMERA_DTYPES:
        if (direction, dtype) != (Direction.FORWARD, DType.FLOAT64):
            raise InvalidArgumentError(
                f"out_dtype is {settings.out_dtype}, which only forward with a float64 filter gives; "
                "convert the filter, or leave out_dtype out"
            )
        return dtype
    natural = DType.INT32 if dtype is DType.INT8 else dtype
    allowed = sorted({natural, _WIDER_RESULTS.get(dtype, natural)})
    if settings.out_dtype not in (None, *allowed):
        raise InvalidArgumentError(f"out_dtype is {settings.out_dtype}; {dtype} operands give {' or '.join(allowed)}")
    return settings.out_dtype or natural


def _cure_for(data: DType, other: DType) -> DType:
    """The data's own dtype where possible, since the other operand is mostly a small filter."""
    if data.is_complex or (data.is_real_float and not other.is_complex):
        return data
    if other.is_complex or other is DType.FLOAT64:
        return other
    return DType.FLOAT32
