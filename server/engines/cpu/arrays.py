"""NumPy arrays over the raw addresses that devices and plans are given."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convserve.core import formulas
from convserve.core.conversion import truncated
from convserve.core.dtypes import CAMERA_DTYPES, Array, DType, Shape, TensorSpec, parse_dtype
from convserve.core.expressions import argument, evaluate
from convserve.core.problem import RELU, ActivationFunction
from convserve.server.common.alignment import aligned
from convserve.server.engines.strided_copy import Copier, Copy
from convserve.server.engines.views import View

Buffers = Mapping[str, tuple[Shape, np.dtype[Any]]]

# NumPy goes through rows of this many elements as fast as through a flat array.
LONG_ROW = 1024
_TF32_BITS = 0xFFFFE000

# One ctypes type for every array: ctypes never frees the type that it makes for each length.
_Memory: Any = ctypes.c_char * 2**60


def dense_array(address: int, spec: TensorSpec) -> Array:
    return np.ndarray(spec.shape, spec.dtype.numpy, _Memory.from_address(address))


def strided_array(address: int, view: View) -> Array:
    # The buffer must start at or before the lowest element, which reversed axes put ahead of the first.
    behind = -sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True) if stride < 0)
    return np.ndarray(view.shape, view.dtype.numpy, _Memory.from_address(address - behind), behind, view.strides)


def total_bytes(buffers: Buffers) -> int:
    return sum(aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in buffers.values())


def allocate_arrays(workspace: int, buffers: Buffers) -> dict[str, Array]:
    """Lays the buffers out one after another in the workspace."""
    arrays = {}
    for name, (shape, dtype) in buffers.items():
        arrays[name] = np.ndarray(shape, dtype, _Memory.from_address(workspace))
        workspace += aligned(arrays[name].nbytes)
    return arrays


def is_matrix(array: Array) -> bool:
    """Whether BLAS can take each `array[group]` without a copy, with all axes after the first as its columns."""
    try:
        _, row_step, column_step = array.reshape(*array.shape[:2], -1, copy=False).strides
    except ValueError:
        return False
    return column_step == array.itemsize or (row_step == array.itemsize and len(array) == 1)


def assign(target: Array, source: Array) -> None:
    """Copies and converts between arrays of one shape."""
    has_dense_rows = target.dtype == source.dtype and target.strides[-1] == source.strides[-1] == source.itemsize
    if has_dense_rows and source.shape[-1] < LONG_ROW:
        # NumPy is slow to start each short row, so it is given rows as single elements.
        row = np.dtype((np.void, source.shape[-1] * source.itemsize))
        target, source = target.view(row), source.view(row)
    np.copyto(target, source, casting="unsafe")


def activate(array: Array, activation: ActivationFunction) -> None:
    """Applies the activation in place, a small piece at a time."""
    working = np.dtype(np.float32) if array.itemsize == 2 else array.dtype
    if activation == RELU:
        np.maximum(array, 0, out=array, dtype=working, casting="unsafe")
        return
    formula = formulas.activate(activation, argument(0, parse_dtype("dtype", working)))
    pieces: Any = np.nditer(array, ["external_loop", "buffered"], ["readwrite"], working, casting="unsafe")
    with pieces:
        for piece in pieces:
            piece[...] = evaluate(formula, [piece])


def copier(copy: Copy) -> Copier:
    """Every step casts through NumPy's small buffers, so only a split makes a temporary of the copy's size."""
    rounds = copy.target.dtype.is_integer and not copy.source.dtype.is_integer
    working = copy.target.dtype.accumulator.numpy

    def run(target_address: int, source_address: int, addend_address: int) -> None:
        target = strided_array(target_address, copy.target)
        source = strided_array(source_address, copy.source)
        with np.errstate(all="ignore"):
            if copy.tf32_offsets:
                _split_tf32(
                    source, target, *(strided_array(target_address + at, copy.target) for at in copy.tf32_offsets)
                )
            elif copy.addend is not None:
                combine = np.subtract if copy.negate else np.add
                addend = strided_array(addend_address, copy.addend)
                combine(addend, source, out=target, dtype=working, casting="unsafe")
            elif copy.negate:
                # np.negative reads the wrong elements at some strides (NumPy 2.4).
                np.multiply(source, -1, out=target, dtype=working, casting="unsafe")
            elif rounds and copy.target.dtype in CAMERA_DTYPES:
                _truncate(source, target)
            elif rounds:
                np.rint(source, out=target, casting="unsafe")
            elif target_address != source_address:
                np.copyto(target, source, casting="unsafe")
            if copy.activation:
                activate(target, copy.activation)

    return run


def _truncate(source: Array, target: Array) -> None:
    pieces: Any = np.nditer([source, target], ["external_loop", "buffered"], [["readonly"], ["writeonly"]])
    with pieces:
        for values, integers in pieces:
            integers[...] = truncated(values)


def _split_tf32(source: Array, leading: Array, finite: Array, trailing: Array) -> None:
    np.bitwise_and(source.view("u4"), _TF32_BITS, out=leading.view("u4"))
    np.subtract(source, leading, out=trailing)
    trailing.view("u4")[...] &= _TF32_BITS
    finite[...] = leading
    is_special = ~np.isfinite(source)
    finite[is_special] = trailing[is_special] = 0
    leading[np.isnan(source)] = np.nan


def working_dtype(dtype: DType) -> np.dtype[Any]:
    return dtype.accumulator.numpy
