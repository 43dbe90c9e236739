"""What the server needs of a device: memory, a stream of work, events, and the kernels that need no tuning.

Memory is named by address. One thread at a time may use a device or its plans: the one that opened it, or another after
`push_context`. Work is enqueued in order, and is complete only after `synchronize`.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol, runtime_checkable
from uuid import UUID

from convserve.core.pooling import Pooling
from convserve.server.engines.base import Plan
from convserve.server.engines.loops.kernel import Kernel, Launcher
from convserve.server.engines.strided_copy import Copier, Copy


class Load(NamedTuple):
    """The use of the whole device, other programs included. None stands for what cannot be measured."""

    # The recent share of busy time, from 0 to 1.
    utilisation: float | None = None
    used_bytes: int | None = None


class CapturedGraph(Protocol):
    def replay(self) -> None: ...

    def close(self) -> None: ...


class Stream(Protocol):
    """Work that runs in the order in which it is enqueued."""

    def upload(self, device: int, host: int, nbytes: int) -> None: ...

    def download(self, host: int, device: int, nbytes: int) -> None: ...

    def record_event(self) -> Any:
        """Notes the moment at which the work enqueued so far ends. A device's latest 64 events stay valid."""

    def start_after(self, event: Any) -> None:
        """Work that is enqueued from now on waits for an event of another stream."""

    def synchronize(self) -> None: ...


class Device(Stream, Protocol):
    name: str
    processors: int
    memory_bytes: int
    # How many devices of this kind the process can see.
    device_count: int
    # The device's own libraries, by name. They enter the cache's fingerprint.
    versions: Mapping[str, str]
    # Whether plans can work on host memory in place.
    shares_host_memory: bool

    def push_context(self) -> None:
        """Lets this thread use the device until `pop_context`, which restores the thread's own current device."""

    def pop_context(self) -> None: ...

    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None: ...

    def pin(self, host: int, nbytes: int) -> None:
        """Makes transfers from and to this host memory fast."""

    def unpin(self, host: int) -> None: ...

    def transfer_streams(self) -> tuple[Stream, Stream]:
        """For uploads and for downloads that overlap the device's own stream. Without overlap, both are that one."""

    def copy_bytes(self, target: int, source: int, nbytes: int) -> None: ...

    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    def copier(self, copy: Copy) -> Copier: ...

    def pooler(self, pooling: Pooling) -> Plan: ...

    def precompile(self, kernel: Kernel) -> Future[None] | None:
        """Starts to compile a kernel on another thread. None if it needs no code of its own, and so no check."""

    def launcher(self, kernel: Kernel) -> Launcher: ...

    def capture_graph(self, work: Callable[[], None]) -> CapturedGraph | None:
        """Captures what `work` enqueues, without running it, for cheaper launches. None if the device cannot.

        `work` must have run before, and its plans and buffers must outlast the graph.
        """

    def paused_stream(self) -> AbstractContextManager[None]:
        """Work enqueued inside starts when the block ends, so that its events leave out the time to enqueue it."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """Waits for the event `end`, and returns the time since `start`."""

    def wait_for(self, event: Any) -> None: ...

    def has_passed(self, event: Any) -> bool:
        """A device whose transfers do not overlap may wait for the event."""

    def load(self) -> Load:
        """Measures the device's load. No other method may be called from another thread."""

    def close(self) -> None: ...


@runtime_checkable
class SharedDevice(Device, Protocol):
    """A GPU on which callers have arrays and streams of their own."""

    uuid: UUID

    def use_stream(self, handle: int | None) -> None:
        """All work now goes to a caller's stream, or with None to the device's own. Nothing orders the two."""

    def synchronize_all(self) -> None:
        """Waits for the work on every stream of this process."""

    def is_capturing(self) -> bool:
        """Whether the stream in use is being captured into a graph."""

    def allocate_exported(self, nbytes: int, cleanup: ExitStack) -> tuple[int, int]:
        """Returns an address, and a descriptor by which another process can map it. The caller must close that."""
