"""The protocol that every transport implements."""

from typing import Any, Protocol

from convserve.client.calls.call import TensorCall
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.gpu.array import GpuArray
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.forks import ForkAware
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import UnavailableError


class NotRetryableError(UnavailableError):
    """The call must not be retried: a worker could still write to its `out` after a second attempt had filled it."""


class Transport(ForkAware, Protocol):
    """One way to move calls to one server, shared by all threads. A timeout is raised as TimeoutError."""

    # As `Stats.transport` gives it.
    name: str
    # If not, a `GpuCall` reaches it only once that uses host memory.
    takes_gpu_arrays: bool = False

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        """Must not do any I/O. A transport negotiates over `channel` on its first call."""

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        """Makes one attempt. Returns False to leave the call to the next transport."""

    def close(self) -> None:
        """Ends the calls in progress. It must not block, since forks wait for it."""

    def allocate(self, spec: TensorSpec, like: GpuArray | None, deadline: Deadline) -> Any:
        """An array that this transport moves with no copy, on the GPU of `like` or on the host. None if it has none."""
        return None
