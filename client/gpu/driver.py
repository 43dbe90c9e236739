"""The few functions of the CUDA driver that the SDK needs, through ctypes, so that a client needs no CUDA package."""

import ctypes
import sys
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from convserve.core.errors import ConvError

HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, LOCATION_TYPE_DEVICE, ACCESS_READ_WRITE = 1, 1, 3

# The argument types of each function. All return a status.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (c_void_p,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemImportFromShareableHandle": (POINTER(c_uint64), c_void_p, c_int),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemSetAccess": (c_uint64, c_size_t, c_void_p, c_size_t),
    "cuMemRelease": (c_uint64,),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemAddressFree": (c_uint64, c_size_t),
}


class DriverError(ConvError):
    pass


class Gpu:
    """One GPU's primary context, which PyTorch, CuPy and JAX use too. It leaves each thread's own context current."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._cuda = cuda = _library()
        device, uuid, self._context = c_int(), ctypes.create_string_buffer(16), c_void_p()
        cuda.cuInit(0)
        cuda.cuDeviceGet(byref(device), ordinal)
        cuda.cuDeviceGetUuid_v2(uuid, device)
        cuda.cuDevicePrimaryCtxRetain(byref(self._context), device)
        # Unlike the ordinal, it is the same in every process.
        self.uuid = uuid.raw

    def __enter__(self) -> Any:
        self._cuda.cuCtxPushCurrent_v2(self._context)
        return self._cuda

    def __exit__(self, *exception: object) -> None:
        self._cuda.cuCtxPopCurrent_v2(None)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Enqueues a copy. Either address may be the host's, or another GPU's."""
        if nbytes:
            with self as cuda:
                cuda.cuMemcpyAsync(target, source, nbytes, stream)

    def synchronize(self, stream: int) -> None:
        with self as cuda:
            cuda.cuStreamSynchronize(stream)

    def map(self, descriptor: int, nbytes: int) -> int:
        """Maps memory that another process has exported. It lasts until `unmap`, even if that process ends."""
        handle, address = c_uint64(), c_uint64()
        with self as cuda, ExitStack() as always, ExitStack() as on_failure:
            cuda.cuMemImportFromShareableHandle(byref(handle), descriptor, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            always.callback(cuda.cuMemRelease, handle)
            cuda.cuMemAddressReserve(byref(address), nbytes, 0, 0, 0)
            on_failure.callback(cuda.cuMemAddressFree, address, nbytes)
            cuda.cuMemMap(address, nbytes, 0, handle, 0)
            on_failure.callback(cuda.cuMemUnmap, address, nbytes)
            access = (c_int * 3)(LOCATION_TYPE_DEVICE, self.ordinal, ACCESS_READ_WRITE)
            cuda.cuMemSetAccess(address, nbytes, access, 1)
            on_failure.pop_all()
        return address.value

    def unmap(self, address: int, nbytes: int) -> None:
        with self as cuda:
            # A kernel that still used the memory would fault.
            cuda.cuCtxSynchronize()
            cuda.cuMemUnmap(address, nbytes)
            cuda.cuMemAddressFree(address, nbytes)


@cache
def gpu_at(ordinal: int) -> Gpu:
    return Gpu(ordinal)


@cache
def _library() -> ctypes.CDLL:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    for name, parameters in PROTOTYPES.items():
        function = getattr(cuda, name)
        function.argtypes, function.errcheck = parameters, _check
    return cuda


def _check(status: int, function: Any, arguments: Any) -> None:
    if status:
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise DriverError(f"{function.__name__} failed in this process with {(name.value or b'').decode() or status}")
