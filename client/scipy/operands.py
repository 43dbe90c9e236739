"""Reads the arrays and axes that SciPy's functions take."""

import sys
from typing import Any

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.gpu.array import on_gpu
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_ints


def is_dask(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("dask.array"), "Array", ()))


def read(name: str, given: Any) -> Any:
    """A Dask array or one on a GPU as it is, and any other as a NumPy array."""
    array = given if is_dask(given) or on_gpu(name, given) else as_array(name, given)
    if (dtype := dtype_of(array)).kind not in "biufc" and dtype.name != "bfloat16":
        raise InvalidArgumentError(f"{name} is {dtype}; give an array of numbers")
    if np.isnan(array.shape).any():
        raise InvalidArgumentError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    return array


def dtype_of(array: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = (on_gpu("an array", array) or array).dtype
    return dtype.newbyteorder("=")


def parse_axes(name: str, given: Any, ndim: int) -> Shape:
    """None stands for all."""
    axes = tuple(range(ndim)) if given is None else parse_ints(name, given)
    if not all(-ndim <= axis < ndim for axis in axes):
        raise InvalidArgumentError(f"{name} is {given!r}, but the array has {ndim} axes")
    if len({axis % ndim for axis in axes}) < len(axes):
        raise InvalidArgumentError(f"{name} is {given!r}, which names an axis twice")
    return tuple(axis % ndim for axis in axes)
