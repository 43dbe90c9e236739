"""One GPU through the CUDA driver: its context, streams, memory and events."""

import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from convserve.server.engines.base import (
    DeviceLostError,
    EngineError,
    EngineUnavailableError,
    OutOfMemoryError,
)

_MIN_DRIVER_VERSION = 13000
_EVENT_COUNT = 64
_HEALTHY = (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)


def check(result: tuple[Any, ...]) -> Any:
    """Unwraps what a driver call returns: a status, then at most one value."""
    status = result[0]
    if not status:
        return result[1] if len(result) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    # A sticky error is one that every later call returns too. While a graph is captured, waiting is refused anyway.
    if driver.cuCtxSynchronize()[0] not in _HEALTHY:
        raise DeviceLostError(f"the GPU reported {status.name}")
    raise EngineError(f"the CUDA driver reported {status.name}")


class CudaStream:
    def __init__(self, events: Iterator[Any]) -> None:
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._events = events

    def upload(self, device: int, host: int, nbytes: int) -> None:
        check(driver.cuMemcpyHtoDAsync(device, host, nbytes, self.stream))

    def download(self, host: int, device: int, nbytes: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host, device, nbytes, self.stream))

    def record_event(self) -> Any:
        event = next(self._events)
        check(driver.cuEventRecord(event, self.stream))
        return event

    def start_after(self, event: Any) -> None:
        check(driver.cuStreamWaitEvent(self.stream, event, 0))

    def synchronize(self) -> None:
        check(driver.cuStreamSynchronize(self.stream))


class CudaContext(CudaStream):
    def __init__(self, ordinal: int) -> None:
        self._device = _find_device(ordinal)
        try:
            self._context = check(driver.cuDevicePrimaryCtxRetain(self._device))
            self.enter_thread()
        except (EngineError, DeviceLostError) as error:
            raise EngineUnavailableError(
                f"GPU {ordinal} cannot be opened: {error}. See in nvidia-smi whether another process holds it"
            ) from error
        super().__init__(itertools.cycle([check(driver.cuEventCreate(0)) for _ in range(_EVENT_COUNT)]))
        self.ordinal, self._own_stream = ordinal, self.stream
        self._callers_stream: int | None = None
        self._transfer_streams = CudaStream(self._events), CudaStream(self._events)
        self._pinned: set[int] = set()
        self.name = check(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        self.memory_bytes = int(check(driver.cuDeviceTotalMem(self._device)))
        self.uuid = uuid.UUID(bytes=check(driver.cuDeviceGetUuid(self._device)).bytes)
        self.device_count = int(check(driver.cuDeviceGetCount()))
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.float64_slowdown = self._attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO")
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = 10 * major + minor

    def enter_thread(self) -> None:
        check(driver.cuCtxSetCurrent(self._context))

    def push_context(self) -> None:
        check(driver.cuCtxPushCurrent(self._context))

    def pop_context(self) -> None:
        driver.cuCtxPopCurrent()

    def use_stream(self, handle: int | None) -> None:
        if handle != self._callers_stream:
            self._callers_stream = handle
            self.stream = self._own_stream if handle is None else driver.CUstream(handle)

    def synchronize_all(self) -> None:
        check(driver.cuCtxSynchronize())

    def is_capturing(self) -> bool:
        return bool(check(driver.cuStreamIsCapturing(self.stream)))

    def allocate(self, nbytes: int) -> int:
        return int(check(driver.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        check(driver.cuMemFree(address))

    def pin(self, host: int, nbytes: int) -> None:
        check(driver.cuMemHostRegister(host, nbytes, 0))
        self._pinned.add(host)

    def unpin(self, host: int) -> None:
        if host in self._pinned:
            self._pinned.remove(host)
            check(driver.cuMemHostUnregister(host))

    def transfer_streams(self) -> tuple[CudaStream, CudaStream]:
        return self._transfer_streams

    def copy_bytes(self, target: int, source: int, nbytes: int) -> None:
        check(driver.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        check(driver.cuMemsetD8Async(address, byte, nbytes, self.stream))

    def seconds_between(self, start: Any, end: Any) -> float:
        self.wait_for(end)
        return float(check(driver.cuEventElapsedTime(start, end))) / 1000

    def wait_for(self, event: Any) -> None:
        check(driver.cuEventSynchronize(event))

    def has_passed(self, event: Any) -> bool:
        result = driver.cuEventQuery(event)
        if result[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(result)
        return True

    def close(self) -> None:
        while self._pinned:
            check(driver.cuMemHostUnregister(self._pinned.pop()))
        for event in itertools.islice(self._events, _EVENT_COUNT):
            check(driver.cuEventDestroy(event))
        for each in (self, *self._transfer_streams):
            check(driver.cuStreamDestroy(each.stream))
        check(driver.cuDevicePrimaryCtxRelease(self._device))

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, self._device)))


def _find_device(ordinal: int) -> Any:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise EngineUnavailableError(
            "no NVIDIA driver was found (libcuda.so.1). Install driver 580 or later; in a container, pass --gpus all"
        ) from error
    if status:
        raise EngineUnavailableError(
            f"the NVIDIA driver reports {status.name}. See that nvidia-smi lists a GPU "
            "and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    version = check(driver.cuDriverGetVersion())
    if version < _MIN_DRIVER_VERSION:
        raise EngineUnavailableError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, not 13. "
            "Install driver 580 or later"
        )
    count = check(driver.cuDeviceGetCount())
    if ordinal >= count:
        raise EngineUnavailableError(f"--device is {ordinal}, but the GPUs are numbered 0 to {count - 1}")
    return check(driver.cuDeviceGet(ordinal))
