"""Compiles the helper kernels with NVRTC, once per combination of types, and launches them."""

import ctypes
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc

from convserve.core.dtypes import DType
from convserve.core.extras import install_command
from convserve.server.engines.base import EngineError, EngineUnavailableError
from convserve.server.engines.cuda.context import CudaContext, check
from convserve.server.engines.kernel_cache import KernelCache

THREADS = 256

_BLOCKS_PER_PROCESSOR = 32
_COOPERATIVE_BLOCKS_PER_PROCESSOR = 2
_C_TYPES = {
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.INT8: "signed char",
    DType.INT32: "int",
}
_BITS_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}


class Variant(NamedTuple):
    """A .cu file, and the types and macros that it is compiled with."""

    # A path within server/engines.
    file: str
    target: DType
    source: DType
    # Counts elements in 64 bits, which is slower.
    wide_index: bool = False
    # Elements per access.
    vector_width: int = 1
    # Elements are moved and never computed with, so that even a NaN keeps its bits.
    moves_bits: bool = False


def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise EngineUnavailableError(f"libnvrtc cannot be loaded. Install it: {install_command('cuda')}") from error
    return f"{major}.{minor}"


def source_of(variant: Variant) -> str:
    needs_double = not {variant.target, variant.source}.isdisjoint({DType.FLOAT64, DType.INT32})
    target, source = (
        _BITS_TYPES[dtype.itemsize] if variant.moves_bits else _C_TYPES[dtype]
        for dtype in (variant.target, variant.source)
    )
    types = (
        f"struct Half; struct BFloat; typedef {target} TARGET; typedef {source} SOURCE;"
        f"typedef {'double' if needs_double else 'float'} WORKING;"
        f"typedef unsigned {'long long' if variant.wide_index else 'int'} INDEX;"
    )
    constants = (f"#define VECTOR_WIDTH {variant.vector_width}", f"#define MOVES_BITS {variant.moves_bits:d}")
    folder = resources.files("convserve.server.engines")
    files = (folder.joinpath(name).read_text() for name in ("cuda/elements.cu", variant.file))
    return "\n".join([types, *constants, *files])


def compile_variant(variant: Variant, architecture: int) -> bytes:
    """Compiles a variant to a cubin, which needs no GPU."""
    _, program = nvrtc.nvrtcCreateProgram(source_of(variant).encode(), variant.file.encode(), 0, [], [])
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
    def __init__(self, context: CudaContext, cache: KernelCache) -> None:
        self._context = context
        self._cache = cache
        self._modules: dict[Variant, Any] = {}

    def launcher(
        self, variant: Variant, name: str, blocks: int, arguments: ctypes.Structure, cooperative: bool = False
    ) -> Callable[[], None]:
        """Returns a function that launches the kernel with the current contents of `arguments`.

        The kernels use grid-stride loops, so the grid may be smaller than `blocks`.
        The blocks of a cooperative launch all run at once, and so may wait for each other.
        """
        if variant not in self._modules:
            self._modules[variant] = check(driver.cuModuleLoadData(self._cubin(variant)))
        kernel = check(driver.cuModuleGetFunction(self._modules[variant], name.encode()))
        pointer, stream = ctypes.pointer(arguments), self._context.stream
        if cooperative:
            grid = min(blocks, _COOPERATIVE_BLOCKS_PER_PROCESSOR * self._context.processors)
            return lambda: check(
                driver.cuLaunchCooperativeKernel(
                    kernel, grid, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer)
                )
            )
        grid = min(blocks, _BLOCKS_PER_PROCESSOR * self._context.processors)
        return lambda: check(
            driver.cuLaunchKernel(kernel, grid, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0)
        )

    def close(self) -> None:
        while self._modules:
            check(driver.cuModuleUnload(self._modules.popitem()[1]))

    def _cubin(self, variant: Variant) -> bytes:
        key = f"sm_{self._context.architecture} nvrtc {nvrtc_version()} {source_of(variant)}"
        # Helper kernels always go to disk: there are few of them, and any plan may need one.
        with self._cache.persisting():
            cubin = self._cache.get(key)
            if cubin is None:
                cubin = compile_variant(variant, self._context.architecture)
                self._cache.put(key, cubin)
        return cubin
