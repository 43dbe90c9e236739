"""The channel to one server, and its open streams. Safe across threads, and across a fork."""

import queue
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from convserve.client.forks import gate
from convserve.client.interrupts import uninterrupted
from convserve.client.streams import OnReply, Stream
from convserve.core import errors
from convserve.core.messages import MAX_MESSAGE_BYTES, REASON_KEY, SERVICE
from convserve.protos.v1 import convserve_pb2 as pb

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A shared pool would hand a forked child its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Ends a call whose server vanished without closing the connection.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_MOST_IDLE_STREAMS = 16

_BY_STATUS: dict[grpc.StatusCode, type[errors.ConvError]] = {
    grpc.StatusCode.CANCELLED: errors.CancelledError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
}


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        self._closed = False
        self._channel: grpc.Channel | None = None
        self._streams: set[Stream] = set()
        self._idle: list[Stream] = []
        # An open stream has threads, which would outlive a client that is dropped without being closed.
        weakref.finalize(self, _close_all, self._streams).atexit = False
        with gate.lock:
            gate.connections.add(self)

    def unary(self, method: str, request: Any, reply_type: Any, timeout: float | None) -> Any:
        def call() -> Any:
            with self._using_channel(timeout) as channel:
                return channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString(), timeout)

        return reply_type.FromString(uninterrupted(call))

    def exchange(
        self,
        request: pb.Request,
        chunks: Callable[[], Iterator[memoryview]],
        on_reply: OnReply,
        timeout: float | None,
    ) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._using_channel(timeout) as channel:
            while True:
                stream, was_idle = self._take_stream(channel)
                request.timeout_seconds = 0 if deadline is None else max(deadline - time.monotonic(), 1e-9)
                try:
                    return stream.exchange(request, chunks(), on_reply)
                except (queue.Empty, errors.DeadlineExceededError):
                    raise self._timed_out(timeout) from None
                except (grpc.RpcError, errors.UnavailableError):
                    # An idle stream's connection may have ended unnoticed, and a new one may work.
                    if not was_idle or stream.answered:
                        raise
                finally:
                    self._put_back(stream)

    def close(self) -> None:
        with gate.lock:
            self._closed = True
            self.disconnect()

    def disconnect(self) -> None:
        """With the gate's lock held. The next call connects again."""
        _close_all(self._streams)
        self._idle.clear()
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    @contextmanager
    def _using_channel(self, timeout: float | None) -> Iterator[grpc.Channel]:
        with gate.call(timeout):
            with gate.lock:
                if self._closed:
                    raise errors.CancelledError("this client is closed")
                if self._channel is None:
                    # gRPC would send even loopback traffic through http_proxy.
                    remote = not self.address.startswith(("127.", "localhost:", "[::1]:"))
                    self._channel = grpc.insecure_channel(self.address, (*_OPTIONS, ("grpc.enable_http_proxy", remote)))
                channel = self._channel
            try:
                yield channel
            except grpc.RpcError as error:
                raise self._translate(error, timeout) from None
            except ValueError:
                if self._channel is not channel:  # gRPC's word for a closed channel.
                    raise errors.CancelledError("this client was closed during the call") from None
                raise

    def _take_stream(self, channel: grpc.Channel) -> tuple[Stream, bool]:
        with gate.lock:
            if self._idle:
                return self._idle.pop(), True
            stream = Stream(channel)
            self._streams.add(stream)
            return stream, False

    def _put_back(self, stream: Stream) -> None:
        with gate.lock:
            if stream.reusable and stream in self._streams and len(self._idle) < _MOST_IDLE_STREAMS:
                self._idle.append(stream)
            else:
                stream.close()
                self._streams.discard(stream)

    def _translate(self, error: Any, timeout: float | None) -> errors.ConvError:
        if reason := dict(error.trailing_metadata() or ()).get(REASON_KEY):
            return errors.error_for(reason, error.details())
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(timeout)
        kind = _BY_STATUS.get(error.code(), errors.ConvError)
        if kind is errors.UnavailableError:
            return kind(f"the convserve server at {self.address} is unreachable or has stopped: {error.details()}")
        return kind(f"the call to {self.address} ended with {error.code().name}: {error.details()}")

    def _timed_out(self, timeout: float | None) -> errors.ConvError:
        return errors.DeadlineExceededError(f"the call to {self.address} outlasted its timeout of {timeout:g} s")


def _close_all(streams: set[Stream]) -> None:
    while streams:
        streams.pop().close()
