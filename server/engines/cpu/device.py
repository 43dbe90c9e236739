"""The host as a device. Its work is done as soon as it is enqueued."""

import ctypes
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import psutil

from convserve.core.dtypes import Array
from convserve.core.pooling import Pooling
from convserve.server.common import host
from convserve.server.common.alignment import ALIGNMENT
from convserve.server.engines.base import OutOfMemoryError, Plan
from convserve.server.engines.cpu import arrays
from convserve.server.engines.cpu.loops import NumpyLauncher
from convserve.server.engines.cpu.pooling import PoolingPlan
from convserve.server.engines.cpu.threads import blas_threads
from convserve.server.engines.device import Load, Stream
from convserve.server.engines.loops.kernel import CopyLauncher, Kernel, Launcher
from convserve.server.engines.strided_copy import Copier, Copy


class CpuDevice:
    device_count = 1
    shares_host_memory = True

    def __init__(self) -> None:
        self.name = host.cpu_model()
        self.processors = blas_threads() or host.cpu_count()
        self.memory_bytes = host.memory_bytes()
        self.versions: Mapping[str, str] = {}
        self._blocks: dict[int, Array] = {}

    def push_context(self) -> None:
        pass

    def pop_context(self) -> None:
        pass

    def allocate(self, nbytes: int) -> int:
        try:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from error
        address: int = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def pin(self, host: int, nbytes: int) -> None:
        pass

    def unpin(self, host: int) -> None:
        pass

    def upload(self, device: int, host: int, nbytes: int) -> None:
        self.copy_bytes(device, host, nbytes)

    def download(self, host: int, device: int, nbytes: int) -> None:
        self.copy_bytes(host, device, nbytes)

    def copy_bytes(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def copier(self, copy: Copy) -> Copier:
        return arrays.copier(copy)

    def pooler(self, pooling: Pooling) -> Plan:
        return PoolingPlan(pooling)

    def precompile(self, kernel: Kernel) -> None:
        return None

    def launcher(self, kernel: Kernel) -> Launcher:
        return CopyLauncher(copy, self.copier(copy)) if (copy := kernel.as_copy()) else NumpyLauncher(kernel)

    def capture_graph(self, work: Callable[[], None]) -> None:
        return None

    def paused_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def record_event(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def wait_for(self, event: float) -> None:
        pass

    def has_passed(self, event: float) -> bool:
        return True

    def start_after(self, event: float) -> None:
        pass

    def transfer_streams(self) -> tuple[Stream, Stream]:
        return self, self

    def synchronize(self) -> None:
        pass

    def load(self) -> Load:
        memory = psutil.virtual_memory()
        return Load(psutil.cpu_percent() / 100, memory.total - memory.available)

    def close(self) -> None:
        self._blocks.clear()
