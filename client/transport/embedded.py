"""The channel and the transports of `embedded()`, which call a runtime in this process."""

import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from convserve.client.calls.call import TensorCall
from convserve.client.calls.gpu_call import GpuCall
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.gpu.array import GpuArray, address_of
from convserve.client.gpu.libraries import StreamLibrary
from convserve.client.transport.base import Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import CancelledError, InvalidArgumentError, TooLargeError, UnavailableError
from convserve.core.messages import JOB_SERVICE

if TYPE_CHECKING:
    from convserve.server.embedded.service import Service


class EmbeddedChannel(GrpcChannel):
    def __init__(self, config: ClientConfig) -> None:
        super().__init__(config.addresses[0], config.credentials)
        self._settings = dict(config.embedded or ())
        # By process id: a forked child opens a runtime of its own.
        self._services: dict[int, Service] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def service(self) -> "Service":
        if self.is_closed:
            raise CancelledError("this client is closed")
        return self._services.get(os.getpid()) or self._open()

    def stream_unary(self, path: str, frames: Iterator[bytes], deadline: Deadline) -> bytes:
        _refuse_jobs(path)
        return self.service.put_program(frames, _moment(deadline))

    def is_serving(self, timeout: float | None) -> bool:
        return not self.is_closed

    def close(self) -> None:
        with self._lock():
            if service := self._services.pop(os.getpid(), None):
                service.close()

    def _unary(self, path: str, request: bytes, deadline: Deadline) -> bytes:
        _refuse_jobs(path)
        return self.service.unary(path.rpartition("/")[2], request, _moment(deadline))

    def _open(self) -> "Service":
        if os.name != "posix":
            raise UnavailableError("the runtime runs on Linux and macOS only; use connect() to reach a server there")
        from convserve.server.embedded.service import Service

        with self._lock():
            if os.getpid() not in self._services:
                if any(each.info.engine.name != "cpu" for each in self._services.values()):
                    raise UnavailableError(
                        "a forked child cannot use its parent's GPU; start it by spawn, or connect()"
                    )
                # On a thread of its own, since opening a GPU makes that the thread's current one.
                with ThreadPoolExecutor(1) as thread:
                    self._services[os.getpid()] = thread.submit(Service, self._settings).result()
            return self._services[os.getpid()]

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class EmbeddedTransport(Transport):
    name = "embedded"

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel = cast(EmbeddedChannel, channel)

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        self._run(call, TensorCall.in_memory(call), None, deadline)
        return True

    def close(self) -> None:
        pass

    def _run(self, call: TensorCall, arrays: list[Any], stream: int | None, deadline: Deadline) -> None:
        places = [(address_of(each), isinstance(each, GpuArray)) for each in arrays]
        calls = self._channel.service.tensor_calls
        call.receive(calls.run(call.prepared.header(call.ids), places, stream, _moment(deadline)))


class EmbeddedGpuTransport(EmbeddedTransport):
    takes_gpu_arrays = True

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        if not (isinstance(call, GpuCall) and call.is_on_gpu):
            return False
        if call.gpu.uuid.hex() != self._channel.service.info.gpu_uuid:
            return False
        library = call.library
        if isinstance(library, StreamLibrary):
            try:
                if not self._launch(call, deadline):
                    self._run(call, call.in_memory(), call.stream, deadline)
                return True
            except (TooLargeError, library.out_of_memory):
                # The library's pool may hold all that is free. If that is not enough, the runtime takes less workspace.
                library.empty_cache(call.ordinal)
        self._run(call, call.in_memory(), call.stream, deadline)
        return True

    def _launch(self, call: GpuCall, deadline: Deadline) -> bool:
        """Enqueues the call on its own stream, if it needs none of the runtime's memory."""
        arrays, calls = call.in_memory(), self._channel.service.tensor_calls
        if (
            call.prepared.op == "run_program"
            or call.resident
            or call.keep
            or call.wants_stats
            or not call.has_one_stream
        ):
            return False
        if not all(isinstance(each, GpuArray) for each in arrays):
            return False
        while launch := calls.launch_for(call.prepared.template, call.stream, _moment(deadline)):
            workspace = GpuArray.empty(call.library, TensorSpec(DType.UINT8, (launch.workspace_bytes,)), call.ordinal)
            if launch((*map(address_of, arrays), workspace.address), call.stream):
                call.launched = launch, workspace.source
                return True
        return False


def _moment(deadline: Deadline) -> float:
    return math.inf if deadline.expires_at is None else deadline.expires_at


def _refuse_jobs(path: str) -> None:
    if path.startswith(f"/{JOB_SERVICE}/"):
        raise InvalidArgumentError("jobs need a server, which outlasts this process; use connect() or local()")
