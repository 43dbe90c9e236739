"""A user's array on a GPU, whatever its library."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from convserve.client.gpu import driver
from convserve.client.gpu.dlpack import dense_strides
from convserve.client.gpu.libraries import Library, library_of
from convserve.core.dtypes import Array, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.records import SPAN_ALIGNMENT


class GpuArray:
    __slots__ = ("address", "dtype", "is_dense", "library", "nbytes", "ordinal", "shape", "source", "strides")

    def __init__(self, library: Library, source: Any) -> None:
        self.library, self.source = library, source
        self.ordinal, self.address, self.dtype, self.shape, self.strides, is_resolved = library.memory_of(source)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        # Whether a kernel can use its memory as it is. Algorithms are checked only at this alignment.
        self.is_dense = not self.nbytes or (
            is_resolved
            and self.address > 0
            and not self.address % SPAN_ALIGNMENT
            and _is_row_major(self.shape, self.strides)
        )

    @staticmethod
    def empty(library: Library, spec: TensorSpec, ordinal: int) -> "GpuArray":
        array = GpuArray(library, library.empty(spec, ordinal))
        if array.dtype != spec.dtype.numpy:
            raise InvalidArgumentError(
                f"a result is {spec.dtype}, for which the operands' library makes {array.dtype}; "
                "in JAX, set jax_enable_x64"
            )
        return array

    @property
    def stream(self) -> int:
        return self.library.stream(self.ordinal)

    def dense(self) -> "GpuArray":
        if self.is_dense:
            return self
        copy = GpuArray(self.library, self.library.dense_copy(self.source))
        if not copy.is_dense:
            raise InvalidArgumentError(f"a {type(self.source).__name__} has no plain memory, even when copied")
        return copy

    def permuted(self, axes: Sequence[int]) -> "GpuArray":
        return GpuArray(self.library, self.library.permute(self.source, axes))

    def overlaps(self, other: "GpuArray") -> bool:
        """For dense arrays."""
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def to_host(self) -> Array:
        dense, array = self.dense(), np.empty(self.shape, self.dtype)
        gpu, stream = driver.gpu_at(self.ordinal), self.stream
        gpu.copy(array.ctypes.data, dense.address, self.nbytes, stream)
        gpu.synchronize(stream)
        return array

    def from_host(self, array: Array) -> Any:
        """A copy of that array, with this one's library and GPU."""
        copy = GpuArray.empty(
            self.library, TensorSpec(parse_dtype("the result", array.dtype), array.shape), self.ordinal
        )
        gpu, dense = driver.gpu_at(self.ordinal), np.ascontiguousarray(array)
        gpu.copy(copy.address, dense.ctypes.data, copy.nbytes, self.stream)
        gpu.synchronize(self.stream)
        return copy.source


def on_gpu(name: str, given: Any) -> GpuArray | None:
    """None for all but an array on an NVIDIA GPU."""
    if given is None or type(given) is np.ndarray:
        return None
    if isinstance(given, GpuArray):
        return given
    try:
        return GpuArray(library, given) if (library := library_of(given)) else None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise unreadable(name, given, error) from error


def address_of(array: Array | GpuArray) -> int:
    return array.address if isinstance(array, GpuArray) else array.ctypes.data


@lru_cache(maxsize=4096)
def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(
        size == 1 or given == dense for size, given, dense in zip(shape, strides, dense_strides(shape), strict=True)
    )


def unreadable(name: str, given: Any, error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is a {type(given).__name__} that cannot be read as an array: {error}")
