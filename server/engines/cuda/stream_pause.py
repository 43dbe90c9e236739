"""Holds the stream back, so that events time the device and not the host's launches."""

import ctypes

from cuda.bindings import driver

from convserve.core.dtypes import DType
from convserve.server.engines.cuda.context import check
from convserve.server.engines.cuda.kernels import Kernels, Variant

_MAX_WAIT_NANOSECONDS = 1_000_000


class _Arguments(ctypes.Structure):
    _fields_ = (("resumed", ctypes.c_void_p), ("pause_number", ctypes.c_uint64), ("nanoseconds", ctypes.c_uint64))


class StreamPause:
    def __init__(self, kernels: Kernels) -> None:
        self._address = int(check(driver.cuMemHostAlloc(8, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._resumed = ctypes.c_uint64.from_address(self._address)
        self._resumed.value = 0
        on_device = int(check(driver.cuMemHostGetDevicePointer(self._address, 0)))
        self._arguments = _Arguments(on_device, 0, _MAX_WAIT_NANOSECONDS)
        variant = Variant("cuda/stream_pause.cu", DType.FLOAT32, DType.FLOAT32)
        self._launch = kernels.launcher(variant, "wait_for_resume", 1, self._arguments)

    def __enter__(self) -> None:
        self._arguments.pause_number += 1
        self._launch()

    def __exit__(self, *exception: object) -> None:
        self._resumed.value = self._arguments.pause_number

    def close(self) -> None:
        check(driver.cuMemFreeHost(self._address))
