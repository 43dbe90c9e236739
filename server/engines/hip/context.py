"""One GPU through the HIP runtime: its stream, memory and events."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocm.bindings import hip

from convserve.server.engines.base import DeviceLostError, EngineError, EngineUnavailableError, OutOfMemoryError
from convserve.server.engines.device import Load

INSTALL_ROCM = (
    "Install ROCm 6.4 or later with MIOpen (AMD's package miopen-hip), and set ROCM_PATH if it is not in /opt/rocm"
)

_EVENT_COUNT = 64
_TO_DEVICE = hip.hipMemcpyKind.hipMemcpyHostToDevice
_TO_HOST = hip.hipMemcpyKind.hipMemcpyDeviceToHost
_ON_DEVICE = hip.hipMemcpyKind.hipMemcpyDeviceToDevice


def check(result: tuple[Any, ...]) -> Any:
    """Unwraps what a runtime call returns: a status, then at most one value."""
    status = result[0]
    if not status:
        return result[1] if len(result) > 1 else None
    # Clears the error, which MIOpen's next kernel launch would otherwise report as its own.
    hip.hipGetLastError()
    if status == hip.hipError_t.hipErrorOutOfMemory:
        raise OutOfMemoryError("the GPU is out of memory")
    # A sticky error is one that every later call returns too.
    if hip.hipDeviceSynchronize()[0]:
        raise DeviceLostError(f"the GPU reported {status.name}")
    raise EngineError(f"the HIP runtime reported {status.name}")


class HipContext:
    def __init__(self, ordinal: int) -> None:
        self._ordinal = self._callers_ordinal = ordinal
        self.device_count = _count_devices()
        if ordinal >= self.device_count:
            raise EngineUnavailableError(
                f"--device is {ordinal}, but the GPUs are numbered 0 to {self.device_count - 1}"
            )
        try:
            check(hip.hipSetDevice(ordinal))
            properties = check(hip.hipGetDeviceProperties(ordinal))
            version = check(hip.hipRuntimeGetVersion())
            self.stream = check(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
            self._events = itertools.cycle([check(hip.hipEventCreate()) for _ in range(_EVENT_COUNT)])
        except (EngineError, DeviceLostError, RuntimeError) as error:
            raise EngineUnavailableError(f"GPU {ordinal} cannot be opened: {error}. {INSTALL_ROCM}") from error
        self._pinned: set[int] = set()
        self.runtime_version = f"{version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
        # The name includes features, as in gfx90a:sramecc+:xnack-, since a kernel is compiled for those too.
        self.architecture = _text(properties.gcnArchName)
        self.name = _text(properties.name) or "AMD GPU"
        self.memory_bytes = int(properties.totalGlobalMem)
        self.processors = int(properties.multiProcessorCount)
        slot = f"{properties.pciDomainID:04x}:{properties.pciBusID:02x}:{properties.pciDeviceID:02x}.0"
        self._busy_percent = Path("/sys/bus/pci/devices", slot, "gpu_busy_percent")

    def push_context(self) -> None:
        self._callers_ordinal = check(hip.hipGetDevice())
        check(hip.hipSetDevice(self._ordinal))

    def pop_context(self) -> None:
        hip.hipSetDevice(self._callers_ordinal)

    def allocate(self, nbytes: int) -> int:
        return int(check(hip.hipMalloc(nbytes)))

    def free(self, address: int) -> None:
        check(hip.hipFree(address))

    def pin(self, host: int, nbytes: int) -> None:
        check(hip.hipHostRegister(host, nbytes, hip.hipHostRegisterDefault))
        self._pinned.add(host)

    def unpin(self, host: int) -> None:
        if host in self._pinned:
            self._pinned.remove(host)
            check(hip.hipHostUnregister(host))

    def upload(self, device: int, host: int, nbytes: int) -> None:
        check(hip.hipMemcpyAsync(device, host, nbytes, _TO_DEVICE, self.stream))

    def download(self, host: int, device: int, nbytes: int) -> None:
        check(hip.hipMemcpyAsync(host, device, nbytes, _TO_HOST, self.stream))

    def copy_bytes(self, target: int, source: int, nbytes: int) -> None:
        check(hip.hipMemcpyAsync(target, source, nbytes, _ON_DEVICE, self.stream))

    def copy_rows(self, target: int, target_pitch: int, source: int, pitch: int, width: int, rows: int) -> None:
        """Pitches and the width are in bytes."""
        check(hip.hipMemcpy2DAsync(target, target_pitch, source, pitch, width, rows, _ON_DEVICE, self.stream))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        check(hip.hipMemsetAsync(address, byte, nbytes, self.stream))

    def record_event(self) -> Any:
        event = next(self._events)
        check(hip.hipEventRecord(event, self.stream))
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        self.wait_for(end)
        return float(check(hip.hipEventElapsedTime(start, end))) / 1000

    def wait_for(self, event: Any) -> None:
        check(hip.hipEventSynchronize(event))

    def synchronize(self) -> None:
        check(hip.hipStreamSynchronize(self.stream))

    def load(self) -> Load:
        utilisation = None
        # A container may not see the driver's files.
        with suppress(OSError, ValueError):
            utilisation = int(self._busy_percent.read_text()) / 100
        # Each thread has its own current device.
        (unusable,) = hip.hipSetDevice(self._ordinal)
        failed, free, total = hip.hipMemGetInfo()
        return Load(utilisation, None if unusable or failed else total - free)

    def close(self) -> None:
        while self._pinned:
            check(hip.hipHostUnregister(self._pinned.pop()))
        for event in itertools.islice(self._events, _EVENT_COUNT):
            check(hip.hipEventDestroy(event))
        check(hip.hipStreamDestroy(self.stream))


def _count_devices() -> int:
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError as error:
        raise EngineUnavailableError(f"no HIP runtime was found (libamdhip64.so). {INSTALL_ROCM}") from error
    if status or not count:
        raise EngineUnavailableError(
            f"the HIP runtime finds no AMD GPU ({status.name}). See that rocminfo lists one, that this user may "
            "open /dev/kfd, and that HIP_VISIBLE_DEVICES does not hide it"
        )
    return int(count)


def _text(field: bytes | str) -> str:
    return (field if isinstance(field, str) else field.decode(errors="replace")).split("\0")[0]
