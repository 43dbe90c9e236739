"""The libraries whose arrays may lie on a GPU. The SDK imports none: an array's own library is loaded already."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from convserve.client.gpu import dlpack
from convserve.core.dtypes import Shape, TensorSpec, parse_dtype

_DEFAULT_STREAM, _PER_THREAD_STREAM = 0, 2


class Memory(NamedTuple):
    """Where an array's elements are."""

    ordinal: int
    address: int
    dtype: np.dtype[Any]
    shape: Shape
    # In elements.
    strides: Shape
    # False if the library has yet to conjugate or negate what is stored.
    is_resolved: bool = True


class Library(ABC):
    """Its methods enqueue their work on its current stream, and allocate from its own pool."""

    # Whether its arrays can be written, and it keeps their memory until the work on its current stream has ended.
    has_streams = False

    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def memory_of(self, array: Any) -> Memory: ...

    @abstractmethod
    def empty(self, spec: TensorSpec, ordinal: int) -> Any: ...

    @abstractmethod
    def dense_copy(self, array: Any) -> Any: ...

    @abstractmethod
    def permute(self, array: Any, axes: Sequence[int]) -> Any: ...

    def astype(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array if array.dtype == dtype else array.astype(dtype)

    def is_finite(self, array: Any) -> bool:
        """Waits for the GPU."""
        return bool(self._module.isfinite(array).all())

    def ordinal_of(self, array: Any) -> int:
        return int(array.__dlpack_device__()[1])

    def stream(self, ordinal: int) -> int:
        return _DEFAULT_STREAM

    def current_stream(self, ordinal: int) -> AbstractContextManager[Any]:
        """Makes the stream that is current on this thread the current one on whichever thread enters it."""
        return nullcontext()


class StreamLibrary(Library):
    has_streams = True
    out_of_memory: type[Exception] = MemoryError

    @abstractmethod
    def empty_cache(self, ordinal: int) -> None:
        """Gives the memory that its pool holds idle back to the driver."""

    def note_written(self, array: Any) -> None:
        """Called when the array was an `out`."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None: ...

    @abstractmethod
    def wrap(self, owner: Any, spec: TensorSpec, ordinal: int) -> Any:
        """An array over the first bytes of an object's `__cuda_array_interface__`, which keeps that object."""

    # The rest are on the path of every embedded call, where each microsecond counts.

    @staticmethod
    @abstractmethod
    def signature(array: Any) -> Hashable:
        """Equal for arrays that differ only in their address."""

    @staticmethod
    @abstractmethod
    def address(array: Any) -> int: ...

    @abstractmethod
    def allocator(self, like: Any) -> Callable[[], Any]:
        """Makes new arrays with the signature of `like`, whose elements must fill their memory."""


class _PyTorch(StreamLibrary):
    def __init__(self, torch: Any) -> None:
        super().__init__(torch)
        self.out_of_memory = torch.cuda.OutOfMemoryError
        # The public way makes a Stream object, which takes 2 microseconds.
        self.stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]

    def memory_of(self, array: Any) -> Memory:
        is_resolved = not (array.is_conj() or array.is_neg())
        dtype = _numpy_dtype(array.dtype)
        # Under torch.jit.trace, the sizes are tensors.
        shape = tuple(map(int, array.shape))
        return Memory(array.get_device(), array.data_ptr(), dtype, shape, array.stride(), is_resolved)

    def empty(self, spec: TensorSpec, ordinal: int) -> Any:
        return self._module.empty(spec.shape, dtype=getattr(self._module, spec.dtype), device=f"cuda:{ordinal}")

    def dense_copy(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._module.contiguous_format)

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.detach().permute(*axes)

    def astype(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.detach().to(getattr(self._module, dtype.name))

    def ordinal_of(self, array: Any) -> int:
        return int(array.get_device())

    def current_stream(self, ordinal: int) -> Any:
        return self._module.cuda.stream(self._module.cuda.current_stream(ordinal))

    def empty_cache(self, ordinal: int) -> None:
        self._module.cuda.empty_cache()

    def note_written(self, array: Any) -> None:
        # Autograd then refuses a backward pass that had saved the old elements.
        self._module.autograd.graph.increment_version(array)

    def assign(self, target: Any, source: Any) -> None:
        target.detach().copy_(source)

    def wrap(self, owner: Any, spec: TensorSpec, ordinal: int) -> Any:
        data = self._module.as_tensor(owner, device=f"cuda:{ordinal}")[: spec.nbytes]
        return data.view(getattr(self._module, spec.dtype)).view(spec.shape)

    @staticmethod
    def signature(array: Any) -> Hashable:
        return array.dtype, array.shape, array.stride(), array.get_device(), array.is_conj(), array.is_neg()

    @staticmethod
    def address(array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def allocator(self, like: Any) -> Callable[[], Any]:
        torch, dtype, (ordinal, _, _, shape, strides, _) = self._module, like.dtype, self.memory_of(like)
        # This is what compiled models allocate with. It skips the dispatcher, and knows only the current device.
        current_device, on_current = torch._C._cuda_getDevice, torch._C._dynamo.guards._empty_strided_cuda

        def allocate() -> Any:
            if current_device() == ordinal:
                return on_current(shape, strides, dtype)
            return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")

        return allocate


class _CuPy(StreamLibrary):
    def memory_of(self, array: Any) -> Memory:
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return Memory(array.data.device_id, array.data.ptr, array.dtype, array.shape, strides)

    def empty(self, spec: TensorSpec, ordinal: int) -> Any:
        with self._module.cuda.Device(ordinal):
            return self._module.empty(spec.shape, spec.dtype.numpy)

    def dense_copy(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def stream(self, ordinal: int) -> int:
        return int(self._module.cuda.get_current_stream(ordinal).ptr)

    def current_stream(self, ordinal: int) -> Any:
        stream = self._module.cuda.get_current_stream(ordinal)
        # The per-thread stream is another on each thread, and the default stream is in order with them all.
        return self._module.cuda.Stream.null if stream.ptr == _PER_THREAD_STREAM else stream

    def empty_cache(self, ordinal: int) -> None:
        with self._module.cuda.Device(ordinal):
            self._module.get_default_memory_pool().free_all_blocks()

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source

    def wrap(self, owner: Any, spec: TensorSpec, ordinal: int) -> Any:
        with self._module.cuda.Device(ordinal):
            return self._module.asarray(owner)[: spec.nbytes].view(spec.dtype.numpy).reshape(spec.shape)

    @staticmethod
    def signature(array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.data.device_id

    @staticmethod
    def address(array: Any) -> int:
        return int(array.data.ptr)

    def allocator(self, like: Any) -> Callable[[], Any]:
        cupy, device, nbytes = self._module, like.device, like.nbytes
        shape, dtype, strides = like.shape, like.dtype, like.strides

        def allocate() -> Any:
            with device:
                return cupy.ndarray(shape, dtype, cupy.cuda.alloc(nbytes), strides)

        return allocate


class _ArrayApi(Library):
    """Any other, such as JAX, through DLPack and the array API standard."""

    def __init__(self, namespace: Any) -> None:
        super().__init__(namespace)
        # By ordinal, the library's own names for the devices that its arrays have been on.
        self._devices: dict[int, Any] = {}

    def memory_of(self, array: Any) -> Memory:
        # DLPack calls the default stream 1. The library makes that stream wait for the array.
        memory = Memory(*dlpack.read(array.__dlpack__(stream=1)))
        self._devices[memory.ordinal] = array.device
        return memory

    def empty(self, spec: TensorSpec, ordinal: int) -> Any:
        namespace = self._module
        return namespace.empty(spec.shape, dtype=getattr(namespace, spec.dtype), device=self._devices[ordinal])

    def dense_copy(self, array: Any) -> Any:
        flat = self._module.reshape(array, (math.prod(array.shape),))
        return self._module.reshape(self._module.asarray(flat, copy=True), array.shape)

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return self._module.permute_dims(array, tuple(axes))


def library_of(given: Any) -> Library | None:
    """None for all but an array on an NVIDIA GPU."""
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
        return _opened(_PyTorch, torch) if given.is_cuda and not torch.version.hip else None
    if not (hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] in dlpack.CUDA_DEVICES):
        return None
    if (cupy := sys.modules.get("cupy")) and isinstance(given, cupy.ndarray):
        return _opened(_CuPy, cupy)
    if not hasattr(given, "__array_namespace__"):
        raise TypeError("its library cannot make results; convert it with cupy.from_dlpack or torch.from_dlpack")
    return _opened(_ArrayApi, given.__array_namespace__())


def ordinal_of(given: Any) -> int | None:
    library = library_of(given)
    return library.ordinal_of(given) if library else None


@cache
def _opened(kind: Callable[[Any], Library], module: Any) -> Library:
    return kind(module)


@cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    return parse_dtype("its dtype", torch_dtype).numpy
