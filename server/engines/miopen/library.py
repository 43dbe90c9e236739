"""libMIOpen through ctypes: its functions, its status checker and the objects that it hands out."""

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from rocm.bindings.util.paths import get_library_path

from convserve.server.engines.base import EngineError, EngineUnavailableError, OutOfMemoryError
from convserve.server.engines.hip.context import INSTALL_ROCM
from convserve.server.engines.miopen.constants import Attribute, MathType, Status

MIN_VERSION = (3, 4)


class TensorArgument(ctypes.Structure):
    _fields_ = (("id", c_int), ("descriptor", POINTER(c_void_p)), ("buffer", c_void_p))


class ConvSolution(ctypes.Structure):
    _fields_ = (("time", ctypes.c_float), ("workspace_size", c_size_t), ("solution_id", c_uint64), ("algorithm", c_int))


_OBJECT, _SIZE, _INTS = POINTER(c_void_p), POINTER(c_size_t), POINTER(c_int)
# The handle, the descriptors of both inputs, the convolution, and the descriptor of the result.
_PROBLEM = (c_void_p,) * 5

# The argument types of each function. All return a status.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "miopenGetVersion": (_SIZE, _SIZE, _SIZE),
    "miopenCreateWithStream": (_OBJECT, c_void_p),
    "miopenDestroy": (c_void_p,),
    "miopenCreateTensorDescriptor": (_OBJECT,),
    "miopenDestroyTensorDescriptor": (c_void_p,),
    "miopenSetTensorDescriptor": (c_void_p, c_int, c_int, _INTS, _INTS),
    "miopenSetNdTensorDescriptorWithLayout": (c_void_p, c_int, c_int, _INTS, c_int),
    "miopenCreateConvolutionDescriptor": (_OBJECT,),
    "miopenDestroyConvolutionDescriptor": (c_void_p,),
    "miopenInitConvolutionNdDescriptor": (c_void_p, c_int, _INTS, _INTS, _INTS, c_int),
    "miopenSetConvolutionGroupCount": (c_void_p, c_int),
    "miopenSetConvolutionAttribute": (c_void_p, c_int, c_int),
    "miopenCreateConvProblem": (_OBJECT, c_void_p, c_int),
    "miopenDestroyProblem": (c_void_p,),
    "miopenSetProblemTensorDescriptor": (c_void_p, c_int, c_void_p),
    "miopenCreateFindOptions": (_OBJECT,),
    "miopenDestroyFindOptions": (c_void_p,),
    "miopenSetFindOptionPreallocatedTensor": (c_void_p, c_int, c_void_p),
    "miopenSetFindOptionPreallocatedWorkspace": (c_void_p, c_void_p, c_size_t),
    "miopenFindSolutions": (c_void_p, c_void_p, c_void_p, _OBJECT, _SIZE, c_size_t),
    "miopenGetSolutionSolverId": (c_void_p, POINTER(c_uint64)),
    "miopenGetSolverIdConvAlgorithm": (c_uint64, _INTS),
    "miopenGetSolutionWorkspaceSize": (c_void_p, _SIZE),
    "miopenGetSolutionSize": (c_void_p, _SIZE),
    "miopenSaveSolution": (c_void_p, c_char_p),
    "miopenLoadSolution": (_OBJECT, c_char_p, c_size_t),
    "miopenRunSolution": (c_void_p, c_void_p, c_size_t, POINTER(TensorArgument), c_void_p, c_size_t),
    "miopenDestroySolution": (c_void_p,),
    "miopenOpTensor": (c_void_p, c_int, *[c_void_p] * 9),
    "miopenSoftmaxForward_V2": (*[c_void_p] * 7, c_int, c_int),
    **{
        f"miopenConvolution{direction}{verb}": parameters
        for direction in ("Forward", "BackwardData", "BackwardWeights")
        for verb, parameters in (
            ("GetWorkSpaceSize", (*_PROBLEM, _SIZE)),
            ("GetSolution", (*_PROBLEM, c_size_t, _SIZE, POINTER(ConvSolution))),
            ("CompileSolution", (*_PROBLEM, c_uint64)),
            ("Immediate", (*[c_void_p] * 9, c_size_t, c_uint64)),
        )
    },
}


class Library:
    """libMIOpen. Each function of `PROTOTYPES` is an attribute that calls `on_failure` and raises if it fails."""

    def __init__(self, on_failure: Callable[[], None] = lambda: None) -> None:
        self._on_failure = on_failure
        self._dll = _load()
        self._dll.miopenGetErrorString.restype = c_char_p
        parts = [c_size_t() for _ in range(3)]
        self.miopenGetVersion(*map(byref, parts))
        self.version = ".".join(str(part.value) for part in parts)
        release = (parts[0].value, parts[1].value)
        if release < MIN_VERSION:
            raise EngineUnavailableError(f"MIOpen is {self.version}, but 3.4 or later is needed. {INSTALL_ROCM}")
        self._may_have_tf32 = release > MIN_VERSION

    def forbid_tf32(self, convolution: int) -> None:
        if self._may_have_tf32:
            status = self._dll.miopenSetConvolutionAttribute(
                c_void_p(convolution), Attribute.MATH_TYPE, MathType.PEDANTIC
            )
            # A release that lacks the attribute has no TF32, and prints an error each time that it is asked.
            self._may_have_tf32 = status != Status.BAD_PARM

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        bound: Any = self._dll[name]
        bound.argtypes, bound.errcheck = PROTOTYPES[name], self._check
        setattr(self, name, bound)
        return bound  # type: ignore[no-any-return]

    def _check(self, status: int, function: Any, arguments: Any) -> None:
        if status == Status.SUCCESS:
            return
        self._on_failure()
        message = f"{function.__name__}: {self._dll.miopenGetErrorString(status).decode()}"
        if status == Status.ALLOC_FAILED:
            raise OutOfMemoryError(message)
        raise EngineError(f"{message}; MIOpen gives its reason on the server's standard error")


class Objects(ExitStack):
    """Makes MIOpen's objects, and destroys them together."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library = library

    def make(self, create: Callable[..., None], destroy: Callable[[int], None], *arguments: Any) -> int:
        pointer = c_void_p()
        create(byref(pointer), *arguments)
        self.callback(destroy, pointer.value or 0)
        return pointer.value or 0


def _path_from_pip() -> list[str]:
    """The library's path in a ROCm from pip, which names it "miopen". hip-python prefers that ROCm, so we do too."""
    # rocm_sdk raises errors of several kinds, UnboundLocalError among them, when its libraries are not installed.
    with suppress(Exception):
        if os.path.isabs(path := os.fsdecode(get_library_path("miopen"))):
            return [path]
    return []


def _load() -> ctypes.CDLL:
    """Loads libMIOpen from the ROCm in which hip-python found the HIP runtime."""
    dll = None
    failures = []
    for path in (*_path_from_pip(), os.fsdecode(get_library_path("MIOpen")), "libMIOpen.so.1"):
        try:
            dll = ctypes.CDLL(path)
            break
        except OSError as error:
            failures.append(error)
    if dll is None:
        raise EngineUnavailableError(f"libMIOpen cannot be loaded ({failures[0]}). {INSTALL_ROCM}")
    # With two runtimes in one process, MIOpen would be given streams and memory that its own does not know.
    runtime = os.fsdecode(get_library_path("amdhip64"))
    with suppress(OSError):
        ours, theirs = (ctypes.cast(each.hipInit, c_void_p).value for each in (ctypes.CDLL(runtime), dll))
        if ours != theirs:
            raise EngineUnavailableError(
                f"{path} does not use the HIP runtime {runtime}. Set ROCM_PATH to one release of ROCm that has both"
            )
    return dll
