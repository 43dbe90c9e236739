"""Converts users' arrays to NumPy, and NumPy arrays to the bytes that cross the wire."""

import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from convserve.client.common.helper_threads import CORES, running
from convserve.client.gpu import dlpack
from convserve.client.gpu.array import GpuArray, on_gpu, unreadable
from convserve.core.chunks import CHUNK_BYTES, encode_chunk
from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.core.errors import InvalidArgumentError

# A large copy, or one into fresh pages, needs several threads to reach the memory's bandwidth.
_BYTES_PER_THREAD, _MAX_COPY_THREADS = 2 * 2**20, 8


def as_array(name: str, given: Any) -> Array:
    """`given` as a NumPy array, with no copy if it already is an array of any library in host memory."""
    if gpu_array := on_gpu(name, given):
        return gpu_array.to_host()
    if isinstance(given, np.ndarray) and hasattr(given, "mask") and np.any(given.mask):
        raise InvalidArgumentError(f"{name} has masked elements, which a convolution cannot skip; use {name}.filled(0)")
    try:
        has_dlpack = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
        array = _from_dlpack(name, given) if has_dlpack else np.asarray(given)
    except InvalidArgumentError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise unreadable(name, given, error) from error
    if array.dtype == object:
        advice = "await it first" if inspect.isawaitable(given) else "give an array of numbers or a RemoteTensor"
        raise InvalidArgumentError(f"{name} is {type(given).__name__}; {advice}")
    return array


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an array of shape N, C, spatial has its channels innermost. The strides count elements."""
    return len(shape) > 2 and strides[1] == 1 and strides[-1] >= shape[1] and math.prod(shape[1:]) > 1


def chunks_of(array: Array) -> Iterator[memoryview]:
    """The array's bytes, row-major and little-endian. Any other array is converted a chunk at a time."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.nbytes <= CHUNK_BYTES:
        if array.size:
            yield bytes_of(np.ascontiguousarray(array, array.dtype.newbyteorder("<")))
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from chunks_of(array[start : start + rows])
    else:
        for row in array:
            yield from chunks_of(row)


def bytes_of(dense: Array) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data


def dense_bytes(array: Array) -> memoryview:
    return bytes_of(as_dense(array))


def as_dense(array: Array) -> Array:
    """Row-major and little-endian. It is a copy only if the array has another order."""
    if not (array.flags.c_contiguous and array.dtype.isnative):
        array, source = np.empty(array.shape, array.dtype.newbyteorder("<")), array
        copy_into(array, source)
    return array


def copy_into(target: Array, source: Array) -> None:
    threads = source.nbytes // _BYTES_PER_THREAD
    if threads < 2:
        target[...] = source
        return
    threads = min(threads, _MAX_COPY_THREADS, CORES)
    axis = next((axis for axis, size in enumerate(source.shape) if size >= threads), 0)
    cuts = [source.shape[axis] * part // threads for part in range(threads + 1)]
    parts = [(slice(None),) * axis + (slice(*bounds),) for bounds in itertools.pairwise(cuts)]
    own, *others = (partial(np.copyto, target[part], source[part]) for part in parts)
    with running(others):
        own()


def check_out(out: Any, spec: TensorSpec) -> None:
    if not isinstance(out, np.ndarray | GpuArray):
        raise InvalidArgumentError(f"out is {type(out).__name__}; give a NumPy array, or an array on a GPU")
    if out.dtype.type is not spec.dtype.numpy.type or out.shape != spec.shape:
        raise InvalidArgumentError(
            f"out is {out.dtype.name} of shape {out.shape}, but the result is {spec.dtype} of shape {spec.shape}"
        )
    if isinstance(out, GpuArray):
        repeats = not out.is_dense and any(
            size > 1 and not step for size, step in zip(out.shape, out.strides, strict=True)
        )
        is_writeable = out.library.has_streams and not repeats
    else:
        is_writeable = out.flags.writeable
    if not is_writeable:
        raise InvalidArgumentError("out is read-only; give an array that can be written")


def result_buffer(out: Array | None, spec: TensorSpec) -> Array:
    """The array that receives a result's bytes: `out` itself if it is dense and little-endian, or else a new one."""
    if out is not None and out.flags.c_contiguous and out.dtype == spec.dtype.numpy:
        return np.asarray(out)
    return np.empty(spec.shape, spec.dtype.numpy)


def _from_dlpack(name: str, tensor: Any) -> Array:
    if tensor.__dlpack_device__()[0] not in dlpack.HOST_DEVICES:
        raise InvalidArgumentError(
            f"{name} is not in host memory, nor on an NVIDIA GPU; copy it first, as with {name}.cpu()"
        )
    # PyTorch refuses to export a tensor that needs a gradient, and DLPack cannot say that one is negated.
    for method in ("detach", "resolve_conj", "resolve_neg"):
        if hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    if not str(getattr(tensor, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(tensor)
    return np.from_dlpack(_BfloatAsBits(tensor)).view(DType.BFLOAT16.numpy)


class _BfloatAsBits:
    """Relabels an export as uint16, because NumPy imports no bfloat16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **unused: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        tensor = dlpack.tensor_in(capsule)
        if tensor.type_code != dlpack.BFLOAT:
            raise TypeError("its DLPack export is not bfloat16")
        tensor.type_code = dlpack.UNSIGNED
        return capsule


def chunk_frames(arrays: Iterable[Array]) -> Iterator[bytes]:
    """The frames that follow an upload's first, numbered from 2, with the arrays' bytes end to end."""
    number, pieces, nbytes = 2, list[memoryview](), 0
    for piece in (chunk for array in arrays for chunk in chunks_of(array)):
        if nbytes + piece.nbytes > CHUNK_BYTES:
            yield encode_chunk(number, *pieces)
            number, pieces, nbytes = number + 1, [], 0
        pieces.append(piece)
        nbytes += piece.nbytes
    if pieces:
        yield encode_chunk(number, *pieces)
