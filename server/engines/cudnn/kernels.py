"""Compiles the helper kernels with NVRTC, once per combination of types, and launches them."""

import ctypes
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc

from convserve.core.dtypes import DType
from convserve.server.engines.base import EngineError, EngineUnavailableError
from convserve.server.engines.cudnn.device import CudaDevice, check

THREADS = 256

_BLOCKS_PER_PROCESSOR = 32
_C_TYPES = {
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.INT8: "signed char",
    DType.INT32: "int",
}


class Variant(NamedTuple):
    file: str
    target: DType
    source: DType
    # Counts elements in 64 bits, which is slower.
    huge: bool = False


def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise EngineUnavailableError('libnvrtc cannot be loaded. Install it: pip install ".[cuda]"') from error
    return f"{major}.{minor}"


def compile_variant(variant: Variant, architecture: int) -> bytes:
    """Needs no GPU."""
    needs_double = not {variant.target, variant.source}.isdisjoint({DType.FLOAT64, DType.INT32})
    types = (
        f"struct Half; struct BFloat; typedef {_C_TYPES[variant.target]} TARGET;"
        f"typedef {_C_TYPES[variant.source]} SOURCE; typedef {'double' if needs_double else 'float'} WORKING;"
        f"typedef unsigned {'long long' if variant.huge else 'int'} INDEX;"
    )
    files = (resources.files(__package__).joinpath(name).read_text() for name in ("elements.cu", variant.file))
    _, program = nvrtc.nvrtcCreateProgram("\n".join([types, *files]).encode(), variant.file.encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])[0]:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise EngineError(f"NVRTC cannot compile {variant.file}: {log.decode(errors='replace')}")
        cubin: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._modules: dict[Variant, Any] = {}

    def launcher(self, variant: Variant, name: str, blocks: int, arguments: ctypes.Structure) -> Callable[[], None]:
        """Each launch passes `arguments` as it then is. A kernel loops, so it may be given fewer blocks."""
        if variant not in self._modules:
            cubin = compile_variant(variant, self._device.architecture)
            self._modules[variant] = check(driver.cuModuleLoadData(cubin))
        kernel = check(driver.cuModuleGetFunction(self._modules[variant], name.encode()))
        grid = min(blocks, _BLOCKS_PER_PROCESSOR * self._device.processors)
        pointer, stream = ctypes.pointer(arguments), self._device.stream
        return lambda: check(
            driver.cuLaunchKernel(kernel, grid, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0)
        )

    def close(self) -> None:
        while self._modules:
            check(driver.cuModuleUnload(self._modules.popitem()[1]))
