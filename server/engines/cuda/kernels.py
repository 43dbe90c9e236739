"""Compiles CUDA C++ with NVRTC, and launches it. A hand-written kernel is compiled once per combination of types."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc

from convserve.core.dtypes import DType
from convserve.core.expressions import argument
from convserve.core.extras import install_command
from convserve.core.formulas import activate
from convserve.core.problem import ActivationFunction, Gate
from convserve.server.engines.base import EngineError, EngineUnavailableError
from convserve.server.engines.cuda.context import CudaContext, check
from convserve.server.engines.cuda.sources import STORED_TYPES, formula_text, packaged, prelude
from convserve.server.engines.kernel_cache import KernelCache

THREADS = 256

_BLOCKS_PER_PROCESSOR = 32
_COOPERATIVE_BLOCKS_PER_PROCESSOR = 2
_MIN_OVERLAPPING_ARCHITECTURE = 90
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
    # What the macro GATE(x) computes.
    gate: Gate | None = None
    splits_tf32: bool = False


def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise EngineUnavailableError(f"libnvrtc cannot be loaded. Install it: {install_command('cuda')}") from error
    return f"{major}.{minor}"


def source_of(variant: Variant) -> str:
    needs_double = not {variant.target, variant.source}.isdisjoint({DType.FLOAT64, DType.INT32})
    target, source = (
        _BITS_TYPES[dtype.itemsize] if variant.moves_bits else STORED_TYPES[dtype]
        for dtype in (variant.target, variant.source)
    )
    types = (
        f"typedef {target} TARGET; typedef {source} SOURCE;"
        f"typedef {'double' if needs_double else 'float'} WORKING;"
        f"typedef unsigned {'long long' if variant.wide_index else 'int'} INDEX;"
    )
    constants = [f"#define VECTOR_WIDTH {variant.vector_width}", f"#define MOVES_BITS {variant.moves_bits:d}"]
    if variant.splits_tf32:
        constants.append("#define SPLITS_TF32")
    if variant.gate:
        x = argument(0, DType.FLOAT64 if needs_double else DType.FLOAT32)
        constants.append(f"#define GATE(x) {formula_text(activate(ActivationFunction(gate=variant.gate), x))}")
    return "\n".join([prelude(), types, *constants, packaged("cuda/elements.cu", variant.file)])


def compile_source(source: str, architecture: int, options: Sequence[str] = ()) -> bytes:
    """Compiles to a cubin, which needs no GPU."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    flags = [each.encode() for each in (f"--gpu-architecture=sm_{architecture}", *options)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise EngineError(f"NVRTC cannot compile a kernel: {log.decode(errors='replace'):.2000}")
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
        self,
        variant: Variant,
        name: str,
        blocks: int,
        arguments: ctypes.Structure,
        cooperative: bool = False,
        overlaps: bool = False,
    ) -> Callable[[], None]:
        """Returns a function that launches the kernel with the current contents of `arguments`.

        The kernels use grid-stride loops, so the grid may be smaller than `blocks`.
        The blocks of a cooperative launch all run at once, and so may wait for each other.
        """
        kernel = self._function(variant, name)
        pointer, context = ctypes.pointer(arguments), self._context
        if cooperative:
            grid = min(blocks, _COOPERATIVE_BLOCKS_PER_PROCESSOR * self._context.processors)
            return lambda: check(
                driver.cuLaunchCooperativeKernel(
                    kernel, grid, 1, 1, THREADS, 1, 1, 0, context.stream, ctypes.addressof(pointer)
                )
            )
        grid = min(blocks, _BLOCKS_PER_PROCESSOR * self._context.processors)
        return self.function_launcher(kernel, grid, THREADS, arguments, overlaps)

    def function_launcher(
        self, function: Any, blocks: int, threads: int, arguments: Any, overlaps: bool, shared_bytes: int = 0
    ) -> Callable[[], None]:
        """A kernel that overlaps starts while the one before it ends, and must call `wait_for_earlier_kernels`."""
        config, pointer = driver.CUlaunchConfig(), ctypes.pointer(arguments)
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        if overlaps and self._context.architecture >= _MIN_OVERLAPPING_ARCHITECTURE:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

        def launch() -> None:
            config.hStream = self._context.stream
            check(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointer), 0))

        return launch

    def cubin(self, source: str, options: Sequence[str] = ()) -> bytes:
        """From the cache if it is there. Any thread may call this."""
        key = f"sm_{self._context.architecture} nvrtc {nvrtc_version()} {' '.join(options)} {source}"
        cubin = self._cache.get(key)
        if cubin is None:
            cubin = compile_source(source, self._context.architecture, options)
            self._cache.put(key, cubin)
        return cubin

    def close(self) -> None:
        while self._modules:
            check(driver.cuModuleUnload(self._modules.popitem()[1]))

    def _function(self, variant: Variant, name: str) -> Any:
        if variant not in self._modules:
            # Hand-written kernels always go to disk: there are few of them, and any plan may need one.
            with self._cache.persisting():
                self._modules[variant] = check(driver.cuModuleLoadData(self.cubin(source_of(variant))))
        return check(driver.cuModuleGetFunction(self._modules[variant], name.encode()))
