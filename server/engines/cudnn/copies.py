"""Compiles `copy.cu` with NVRTC, once per combination of types, and launches it."""

import ctypes
import math
from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc

from convserve.core.dtypes import DType
from convserve.server.engines.base import Copier, Copy, EngineError, EngineUnavailableError
from convserve.server.engines.cudnn.device import CudaDevice, check

_MAX_AXES = 8
_THREADS = 256
_BLOCKS_PER_PROCESSOR = 32
_SQUARE = 32
_C_TYPES = {
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.INT8: "signed char",
    DType.INT32: "int",
}


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("target", "source", "addend")),
        *((name, ctypes.c_int64) for name in ("count", "rank", "negate", "relu")),
        *((name, ctypes.c_int64 * _MAX_AXES) for name in ("size", "target_stride", "source_stride", "addend_stride")),
    )


class _Axis(NamedTuple):
    size: int
    target: int
    source: int
    addend: int


def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise EngineUnavailableError('libnvrtc cannot be loaded. Install it: pip install ".[cuda]"') from error
    return f"{major}.{minor}"


def compile_copy(target: DType, source: DType, huge: bool, architecture: int) -> bytes:
    """Needs no GPU."""
    needs_double = not {target, source}.isdisjoint({DType.FLOAT64, DType.INT32})
    prelude = (
        f"typedef {_C_TYPES[target]} TARGET; typedef {_C_TYPES[source]} SOURCE;"
        f"typedef {'double' if needs_double else 'float'} WORKING;"
        f"typedef unsigned {'long long' if huge else 'int'} INDEX;"
    )
    text = resources.files(__package__).joinpath("copy.cu").read_text()
    code = f"struct Half; struct BFloat; {prelude}\n#define MAX_AXES {_MAX_AXES}\n{text}"
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"copy.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])[0]:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise EngineError(f"NVRTC cannot compile the copy kernel: {log.decode(errors='replace')}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CopyKernels:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._modules: dict[tuple[DType, DType, bool], Any] = {}

    def copier(self, copy: Copy) -> Copier:
        axes = _merged_axes(copy)
        count = elements = math.prod(axis.size for axis in axes)
        name, blocks = b"elementwise", -(-count // _THREADS)
        read_along = min(range(len(axes)), key=lambda index: abs(axes[index].source))
        if read_along and min(axes[0].size, axes[read_along].size) >= _SQUARE // 4:
            axes.insert(1, axes.pop(read_along))
            squares = math.prod(-(-axis.size // _SQUARE) for axis in axes[:2])
            count = squares * math.prod(axis.size for axis in axes[2:])
            name, blocks = b"transposing", count
        module = self._module(copy.target.dtype, copy.source.dtype, elements >= 2**32)
        kernel = check(driver.cuModuleGetFunction(module, name))
        blocks = min(blocks, _BLOCKS_PER_PROCESSOR * self._device.processors)
        arguments = _Arguments(None, None, None, count, len(axes), copy.negate, copy.relu, *zip(*axes, strict=True))
        pointer = ctypes.pointer(arguments)
        adds, stream = copy.addend is not None, self._device.stream

        def launch(target: int, source: int, addend: int) -> None:
            arguments.target, arguments.source, arguments.addend = target, source, addend if adds else None
            check(driver.cuLaunchKernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0))

        return launch

    def close(self) -> None:
        while self._modules:
            check(driver.cuModuleUnload(self._modules.popitem()[1]))

    def _module(self, target: DType, source: DType, huge: bool) -> Any:
        key = (target, source, huge)
        if key not in self._modules:
            self._modules[key] = check(driver.cuModuleLoadData(compile_copy(*key, self._device.architecture)))
        return self._modules[key]


def _merged_axes(copy: Copy) -> list[_Axis]:
    """From the target's innermost axis outwards, with neighbours joined where every view allows it."""
    views = (copy.target, copy.source, copy.addend or copy.target)
    strides = ([stride // view.dtype.itemsize for stride in view.strides] for view in views)
    axes = (_Axis(*axis) for axis in zip(copy.target.shape, *strides, strict=True) if axis[0] > 1)
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.target)):
        if merged and axis[1:] == tuple(stride * merged[-1].size for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged or [_Axis(1, 0, 0, 0)]
