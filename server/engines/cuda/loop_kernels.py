"""Compiles generated kernels on threads, and launches them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any
from weakref import WeakKeyDictionary

from cuda.bindings import driver

from convserve.server.common import host
from convserve.server.engines.cuda.context import CudaContext, check
from convserve.server.engines.cuda.kernels import Kernels
from convserve.server.engines.cuda.loop_schedule import schedule_of
from convserve.server.engines.cuda.loop_source import NAME, source_of
from convserve.server.engines.loops.kernel import Kernel

_MAX_THREADS = 8
# Contracted products would round differently from NumPy's, and then a floor or a comparison may differ by a whole step.
OPTIONS = ("--fmad=false",)

# Writing a kernel's source can take 40 ms, and each plan of it needs the source again.
_sources: WeakKeyDictionary[Kernel, str] = WeakKeyDictionary()


def _source(kernel: Kernel) -> str:
    return _sources.get(kernel) or _sources.setdefault(kernel, source_of(schedule_of(kernel)))


class LoopCompiler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._threads = ThreadPoolExecutor(min(host.cpu_count(), _MAX_THREADS), "convserve-nvrtc")
        self._locks: dict[str, threading.Lock] = {}

    def start(self, kernel: Kernel) -> Future[None]:
        # Expressions are built on one thread only, since equal ones must be one object.
        return self.start_source(_source(kernel))

    def start_source(self, source: str) -> Future[None]:
        return self._threads.submit(self._compile, source)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, source: str) -> None:
        # Two routes may lead to one source, and then the second waits for the first.
        with self._locks.setdefault(source, threading.Lock()):
            try:
                self._kernels.cubin(source, OPTIONS)
            finally:
                self._locks.pop(source, None)


class Module:
    """A generated source, loaded. Its kernels overlap the ones before them."""

    def __init__(self, context: CudaContext, kernels: Kernels, source: str) -> None:
        self._context, self._kernels = context, kernels
        self._handle = check(driver.cuModuleLoadData(kernels.cubin(source, OPTIONS)))

    def launcher(
        self, arguments: Any, name: str, blocks: int, threads: int, shared_bytes: int = 0
    ) -> Callable[[], None]:
        function = check(driver.cuModuleGetFunction(self._handle, name.encode()))
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        return self._kernels.function_launcher(function, blocks, threads, arguments, True, shared_bytes)

    def close(self) -> None:
        try:
            self._context.synchronize()
        finally:
            check(driver.cuModuleUnload(self._handle))


class CudaLauncher:
    def __init__(self, context: CudaContext, kernels: Kernels, kernel: Kernel) -> None:
        schedule = schedule_of(kernel)
        tables = schedule.kernel.tables
        self._count = len(kernel.buffers)
        self._addresses = (ctypes.c_void_p * (self._count + len(tables)))()
        with ExitStack() as cleanup:
            for at, table in enumerate(tables, self._count):
                self._addresses[at] = address = context.allocate(table.elements.nbytes)
                cleanup.callback(context.free, address)
                context.upload(address, table.elements.ctypes.data, table.elements.nbytes)
                context.synchronize()
            module = cleanup.enter_context(closing(Module(context, kernels, _source(kernel))))
            self._launch = module.launcher(self._addresses, NAME, schedule.blocks, schedule.block)
            self._cleanup = cleanup.pop_all()

    def run(self, addresses: Sequence[int]) -> None:
        self._addresses[: self._count] = [*addresses]
        self._launch()

    def close(self) -> None:
        self._cleanup.close()
