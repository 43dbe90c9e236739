"""libcufft through ctypes: batches of transforms between signals and their spectra."""

import ctypes
from ctypes import POINTER, byref, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda import pathfinder

from convserve.core.dtypes import DType, Shape
from convserve.server.engines.base import EngineError, OutOfMemoryError

ALLOC_FAILED = 2
TYPES = {"R2C": 0x2A, "C2R": 0x2C, "C2C": 0x29, "D2Z": 0x6A, "Z2D": 0x6C, "Z2Z": 0x69}
FORWARD, INVERSE = -1, 1
# The forward and the inverse transform for each dtype of a signal.
_TYPE_NAMES = {
    DType.FLOAT32: ("R2C", "C2R"),
    DType.FLOAT64: ("D2Z", "Z2D"),
    DType.COMPLEX64: ("C2C", "C2C"),
    DType.COMPLEX128: ("Z2Z", "Z2Z"),
}

_Sizes = POINTER(c_longlong)
_Placement = (_Sizes, c_longlong, c_longlong)
# The argument types of each function. All return a status.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cufftGetVersion": (POINTER(c_int),),
    "cufftCreate": (POINTER(c_int),),
    "cufftDestroy": (c_int,),
    "cufftSetAutoAllocation": (c_int, c_int),
    "cufftSetStream": (c_int, c_void_p),
    "cufftSetWorkArea": (c_int, c_void_p),
    "cufftMakePlanMany64": (c_int, c_int, _Sizes, *_Placement, *_Placement, c_int, c_longlong, POINTER(c_size_t)),
    **{f"cufftExec{name}": (c_int, c_void_p, c_void_p) for name in ("R2C", "C2R", "D2Z", "Z2D")},
    **{f"cufftExec{name}": (c_int, c_void_p, c_void_p, c_int) for name in ("C2C", "Z2Z")},
}


def load() -> ctypes.CDLL | None:
    """Loads libcufft, or returns None if it is not installed."""
    try:
        dll = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path or "libcufft.so.12")
    except (OSError, RuntimeError):
        return None
    for name, parameters in PROTOTYPES.items():
        function = getattr(dll, name)
        function.argtypes, function.errcheck = parameters, _check
    return dll


def version(dll: ctypes.CDLL) -> str:
    number = c_int()
    dll.cufftGetVersion(byref(number))
    return f"{number.value // 1000}.{number.value // 100 % 10}.{number.value % 100}"


class Transform:
    """A batch of unscaled FFTs. The inverse of a real transform overwrites its spectra."""

    def __init__(self, dll: ctypes.CDLL, dtype: DType, size: Shape, count: int, inverse: bool) -> None:
        name = _TYPE_NAMES[dtype][inverse]
        self._direction = (INVERSE if inverse else FORWARD,) if dtype.is_complex else ()
        self._dll = dll
        self._execute = getattr(dll, f"cufftExec{name}")
        self._handle = c_int()
        workspace = c_size_t()
        dll.cufftCreate(byref(self._handle))
        try:
            dll.cufftSetAutoAllocation(self._handle, False)
            sizes = (c_longlong * len(size))(*size)
            dense = (None, 1, 0)
            dll.cufftMakePlanMany64(
                self._handle, len(size), sizes, *dense, *dense, TYPES[name], count, byref(workspace)
            )
        except EngineError:
            self.close()
            raise
        self.workspace_bytes = workspace.value

    def run(self, source: int, target: int, workspace: int, stream: int) -> None:
        self._dll.cufftSetStream(self._handle, stream)
        if self.workspace_bytes:
            self._dll.cufftSetWorkArea(self._handle, workspace)
        self._execute(self._handle, source, target, *self._direction)

    def close(self) -> None:
        self._dll.cufftDestroy(self._handle)


def _check(status: int, function: Any, arguments: Any) -> None:
    if status:
        kind = OutOfMemoryError if status == ALLOC_FAILED else EngineError
        raise kind(f"{function.__name__}: status {status}")
