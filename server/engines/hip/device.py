"""An AMD GPU as a `Device`. It compiles nothing, so pooling, loop kernels and most copies run on the host."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from convserve.core.pooling import Pooling
from convserve.server.engines.base import Plan
from convserve.server.engines.device import Device, Stream
from convserve.server.engines.hip import copies
from convserve.server.engines.hip.context import HipContext
from convserve.server.engines.hip.host_fallback import HostLauncher, HostPlan
from convserve.server.engines.loops.kernel import CopyLauncher, Kernel, Launcher
from convserve.server.engines.strided_copy import Copier, Copy


class HipDevice(HipContext):
    shares_host_memory = False

    def __init__(self, ordinal: int, host: Device) -> None:
        super().__init__(ordinal)
        self._host = host
        self.versions: Mapping[str, str] = {"architecture": self.architecture, "hip": self.runtime_version}

    def copier(self, copy: Copy) -> Copier:
        return copies.copier(self, self._host, copy)

    def pooler(self, pooling: Pooling) -> Plan:
        return HostPlan(self, self._host, pooling, self._host.pooler(pooling))

    def precompile(self, kernel: Kernel) -> None:
        return None

    def launcher(self, kernel: Kernel) -> Launcher:
        if copy := kernel.as_copy():
            return CopyLauncher(copy, self.copier(copy))
        return HostLauncher(self, self._host, kernel)

    def capture_graph(self, work: Callable[[], None]) -> None:
        """Captures nothing, since a graph cannot hold a plan that runs on the host."""

    def transfer_streams(self) -> tuple[Stream, Stream]:
        return self, self

    def start_after(self, event: Any) -> None:
        """There is no other stream."""

    def has_passed(self, event: Any) -> bool:
        self.wait_for(event)
        return True

    def paused_stream(self) -> AbstractContextManager[None]:
        """The stream cannot be paused, since a plan that runs on the host waits for it."""
        return nullcontext()
