"""A client's connection to one server: the gRPC channel, and the transports that it tries in order."""

import weakref
from typing import Any

from convserve.client.calls.call import TensorCall
from convserve.client.calls.gpu_call import GpuCall
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.gpu.array import GpuArray
from convserve.client.transport.base import Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.cuda_ipc import CudaIpcTransport
from convserve.client.transport.embedded import EmbeddedChannel, EmbeddedGpuTransport, EmbeddedTransport
from convserve.client.transport.forks import fork_guard
from convserve.client.transport.grpc_stream import GrpcStreamTransport
from convserve.client.transport.shared_memory import SharedMemoryTransport
from convserve.client.transport.tcp import TcpTransport
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import ConvError

# Fastest first. The gRPC stream comes last, because it takes every call.
_TRANSPORTS: tuple[type[Transport], ...] = (CudaIpcTransport, SharedMemoryTransport, TcpTransport, GrpcStreamTransport)
_EMBEDDED: tuple[type[Transport], ...] = (EmbeddedGpuTransport, EmbeddedTransport)


class Connection:
    """Safe across threads, and across a fork."""

    def __init__(self, address: str, config: ClientConfig) -> None:
        is_embedded = config.embedded is not None
        self.channel = EmbeddedChannel(config) if is_embedded else GrpcChannel(address, config.credentials)
        # The device of the latest kept result. The next one goes there too, so that a client's tensors share a device.
        self.home_device: int | None = None
        self._transports = [
            transport(self.channel, config) for transport in (_EMBEDDED if is_embedded else _TRANSPORTS)
        ]
        self._adopted: weakref.WeakSet[Transport] = weakref.WeakSet()
        fork_guard.register(self)

    def adopt(self, transport: Transport) -> None:
        """It gets no call, but is closed with this connection and told of forks."""
        with fork_guard.lock:
            self._adopted.add(transport)

    def run(self, call: TensorCall, deadline: Deadline) -> None:
        """Makes one attempt, on the first transport that takes the call."""
        call.home_device = self.home_device
        try:
            for transport in self._transports:
                if isinstance(call, GpuCall) and not transport.takes_gpu_arrays:
                    call.use_host_memory()
                if transport.run(call, deadline):
                    call.transport = transport.name
                    break
        except ConvError as error:
            self.channel.has_answered |= error.request_id is not None
            raise
        except TimeoutError:
            raise self.channel.timeout_error(deadline) from None
        self.channel.has_answered = True

    def allocate(self, spec: TensorSpec, like: GpuArray | None, deadline: Deadline) -> Any:
        try:
            for transport in self._transports:
                if (array := transport.allocate(spec, like, deadline)) is not None:
                    return array
        except TimeoutError:
            raise self.channel.timeout_error(deadline) from None
        return None

    def close(self) -> None:
        with fork_guard.lock:
            self.channel.is_closed = True
            for transport in (*self._transports, *self._adopted):
                transport.close()
            self.channel.disconnect()
        self.channel.close()

    def before_fork(self) -> None:
        for transport in self._transports:
            transport.before_fork()
        self.channel.disconnect()

    def after_fork_in_child(self) -> None:
        for transport in (*self._transports, *self._adopted):
            transport.after_fork_in_child()
