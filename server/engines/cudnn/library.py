"""libcudnn through ctypes: its functions, its status checker and its backend descriptors."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, Self

from cuda import pathfinder

from convserve.core.dtypes import DType
from convserve.core.extras import install_command
from convserve.server.engines.base import EngineError, EngineUnavailableError, OutOfMemoryError
from convserve.server.engines.cudnn.constants import Attr, DataType, Kind, Status, Type

# Earlier releases computed some half-precision 3-D convolutions wrongly.
MIN_VERSION = 91900

DATA_TYPES = {
    DType.FLOAT16: DataType.HALF,
    DType.BFLOAT16: DataType.BFLOAT16,
    DType.FLOAT32: DataType.FLOAT,
    DType.FLOAT64: DataType.DOUBLE,
    DType.INT8: DataType.INT8,
    DType.INT32: DataType.INT32,
}

# The argument types of each function. All return a status.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cudnnCreate": (POINTER(c_void_p),),
    "cudnnDestroy": (c_void_p,),
    "cudnnSetStream": (c_void_p, c_void_p),
    "cudnnBackendCreateDescriptor": (c_int, POINTER(c_void_p)),
    "cudnnBackendDestroyDescriptor": (c_void_p,),
    "cudnnBackendSetAttribute": (c_void_p, c_int, c_int, c_int64, c_void_p),
    "cudnnBackendGetAttribute": (c_void_p, c_int, c_int, c_int64, POINTER(c_int64), c_void_p),
    "cudnnBackendFinalize": (c_void_p,),
    "cudnnBackendExecute": (c_void_p, c_void_p, c_void_p),
    "cudnnCreateTensorDescriptor": (POINTER(c_void_p),),
    "cudnnDestroyTensorDescriptor": (c_void_p,),
    "cudnnSetTensor4dDescriptor": (c_void_p, c_int, c_int, c_int, c_int, c_int, c_int),
    "cudnnSoftmaxForward": (c_void_p, c_int, c_int, *[c_void_p] * 6),
}

# Any other attribute type is a C enum.
_C_TYPES: dict[Type, Any] = {
    Type.HANDLE: c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.VOID_PTR: c_void_p,
    Type.BACKEND_DESCRIPTOR: c_void_p,
}

Attribute = tuple[Attr, Type, Any]


class Library:
    """libcudnn, which loads even with no GPU. Each function of `PROTOTYPES` is an attribute that raises on failure."""

    def __init__(self) -> None:
        try:
            self._dll = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path or "libcudnn.so.9")
        except (OSError, RuntimeError) as error:
            raise EngineUnavailableError(
                f"libcudnn cannot be loaded ({str(error).splitlines()[0]}). Install it: {install_command('cuda')}"
            ) from error
        self._dll.cudnnGetVersion.restype = c_size_t
        self._dll.cudnnGetErrorString.restype = c_char_p
        self._dll.cudnnGetLastErrorString.argtypes = (c_char_p, c_size_t)
        number = self._dll.cudnnGetVersion()
        self.version = _version_text(number)
        if number < MIN_VERSION:
            raise EngineUnavailableError(
                f"cuDNN is {self.version}, but 9.19 or later is needed: pip install -U nvidia-cudnn-cu13"
            )

    def create_handle(self) -> int:
        handle = c_void_p()
        self.cudnnCreate(byref(handle))
        return handle.value or 0

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        function: Any = getattr(self._dll, name)
        function.argtypes, function.errcheck = PROTOTYPES[name], self._check
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    def _check(self, status: int, function: Any, arguments: Any) -> None:
        if status == Status.SUCCESS:
            return
        detail = ctypes.create_string_buffer(512)
        self._dll.cudnnGetLastErrorString(detail, len(detail))
        kind = OutOfMemoryError if status == Status.INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED else EngineError
        name = self._dll.cudnnGetErrorString(status).decode()
        raise kind(f"{function.__name__}: {name} {detail.value.decode(errors='replace')}".strip())


def cublas_version() -> str | None:
    """The version of the cuBLASLt that some of cuDNN's engines call, or None if it is not installed."""
    try:
        dll = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path or "libcublasLt.so.13")
    except (OSError, RuntimeError):
        return None
    dll.cublasLtGetVersion.restype = c_size_t
    return _version_text(dll.cublasLtGetVersion())


def _version_text(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


class Descriptors:
    """Creates and reads backend descriptors, and destroys them all when it is closed."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._created: list[int] = []
        # Making blanks would otherwise be most of the time that listing a graph's configurations takes.
        self._unfilled: dict[Kind, list[int]] = {}

    def blank(self, kind: Kind) -> int:
        descriptor = c_void_p()
        self._library.cudnnBackendCreateDescriptor(kind, byref(descriptor))
        self._created.append(descriptor.value or 0)
        return self._created[-1]

    def finalized(self, kind: Kind, *attributes: Attribute) -> int:
        descriptor = self.blank(kind)
        for name, value_type, value in attributes:
            values = value if isinstance(value, Sequence) else (value,)
            array = value if value_type is Type.CHAR else (_C_TYPES.get(value_type, c_int) * len(values))(*values)
            self._library.cudnnBackendSetAttribute(descriptor, name, value_type, len(values), array)
        self._library.cudnnBackendFinalize(descriptor)
        return descriptor

    def values(self, descriptor: int, name: Attr, value_type: Type, max_count: int = 32) -> list[int]:
        array = (_C_TYPES.get(value_type, c_int) * max_count)()
        return list(array[: self._get(descriptor, name, value_type, max_count, array)])

    def value(self, descriptor: int, name: Attr, value_type: Type = Type.INT64) -> int:
        return self.values(descriptor, name, value_type, max_count=1)[0]

    def text(self, descriptor: int, name: Attr) -> bytes:
        buffer = bytearray(self._get(descriptor, name, Type.CHAR, 0, None))
        if not buffer:
            raise EngineError(f"cuDNN gives no {name.name}")
        length = self._get(descriptor, name, Type.CHAR, len(buffer), byref(ctypes.c_char.from_buffer(buffer)))
        return bytes(buffer[:length])

    def count(self, descriptor: int, name: Attr) -> int:
        return self._get(descriptor, name, Type.BACKEND_DESCRIPTOR, 0, None)

    def children(self, descriptor: int, name: Attr, kind: Kind, max_count: int) -> list[int]:
        """Reads an attribute whose values are descriptors. cuDNN fills in blank ones that the caller creates."""
        blanks = self._unfilled.pop(kind, [])
        blanks += [self.blank(kind) for _ in range(max_count - len(blanks))]
        count = self._get(descriptor, name, Type.BACKEND_DESCRIPTOR, max_count, (c_void_p * len(blanks))(*blanks))
        count = min(count, max_count)
        self._unfilled[kind] = blanks[count:]
        return blanks[:count]

    def close(self) -> None:
        self._unfilled.clear()
        while self._created:
            self._library.cudnnBackendDestroyDescriptor(self._created.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get(self, descriptor: int, name: Attr, value_type: Type, max_count: int, array: Any) -> int:
        count = c_int64()
        self._library.cudnnBackendGetAttribute(descriptor, name, value_type, max_count, byref(count), array)
        return count.value
