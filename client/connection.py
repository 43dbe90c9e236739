"""The ways to one server: its channel, open streams and shared memory. Safe across threads, and across a fork."""

import errno
import os
import queue
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import grpc

from convserve.client.calls import Call
from convserve.client.cancellation import can_be_cancelled, is_cancelled, on_cancel
from convserve.client.forks import gate
from convserve.client.interrupts import uninterrupted
from convserve.client.sharing import Session
from convserve.client.streams import Stream
from convserve.core import errors
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.messages import LANE_SOCKET_PREFIX, MAX_MESSAGE_BYTES, REASON_KEY, SERVICE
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

_Outcome = TypeVar("_Outcome")

_BY_STATUS: dict[grpc.StatusCode, type[errors.ConvError]] = {
    grpc.StatusCode.CANCELLED: errors.CancelledError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
}


class Connection:
    def __init__(self, address: str, shared_memory: bool) -> None:
        self.address = address
        self._may_share = shared_memory and sys.platform == "linux"
        # By process id. Of several threads that attach at once, the first to finish wins.
        self._sessions: dict[int, Session] = {}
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
                rpc: Any = channel.unary_unary(f"/{SERVICE}/{method}")
                if not can_be_cancelled():
                    return rpc(request.SerializeToString(), timeout)
                future = rpc.future(request.SerializeToString(), timeout)
                try:
                    on_cancel(future.cancel)
                    return future.result()
                except grpc.FutureCancelledError:
                    raise errors.CancelledError("the call was cancelled") from None
                finally:
                    on_cancel(None)
                    future.cancel()

        return reply_type.FromString(uninterrupted(call))

    def run(self, call: Call, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            if not self._shared(lambda session: session.run(call, timeout, deadline), deadline):
                self._stream(call, timeout, deadline)
        except (queue.Empty, TimeoutError):
            raise self._timed_out(timeout) from None

    def empty(self, spec: TensorSpec, timeout: float | None) -> Array | None:
        """In shared memory, if there is any."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            return self._shared(lambda session: session.empty(spec, deadline), deadline)
        except TimeoutError:
            raise self._timed_out(timeout) from None

    def close(self) -> None:
        with gate.lock:
            self._closed = True
            self.disconnect()
        if session := self._sessions.pop(os.getpid(), None):
            session.close()

    def disown(self) -> None:
        """In a forked child, which opens lanes of its own."""
        while self._sessions:
            self._sessions.popitem()[1].close(in_child=True)

    def disconnect(self) -> None:
        """With the gate's lock held. The next call connects again."""
        _close_all(self._streams)
        self._idle.clear()
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _shared(self, work: Callable[[Session], _Outcome], deadline: float | None) -> _Outcome | None:
        """None if the server shares no memory with this process."""
        while self._may_share:
            known = self._sessions.get(os.getpid())
            session = known or self._attach(deadline)
            if session is None:
                break
            try:
                return work(session)
            except (TimeoutError, errors.ConvError):
                raise
            except OSError as error:
                if self._closed or is_cancelled():
                    raise errors.CancelledError("the call was cancelled, or its client closed") from None
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    break
                if self._sessions.get(os.getpid()) is session:
                    self._sessions.pop(os.getpid(), None)
                # Only a lane that was found closed before the request left is worth another try.
                if not (known and isinstance(error, BrokenPipeError | ConnectionRefusedError)):
                    raise errors.UnavailableError(
                        f"the convserve server at {self.address} has stopped: {error}"
                    ) from None
        return None

    def _attach(self, deadline: float | None) -> Session | None:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 1e-9)
        offer = self.unary("Attach", pb.AttachRequest(), pb.AttachReply, timeout)
        try:
            if offer.socket.startswith(LANE_SOCKET_PREFIX):
                session = self._sessions.setdefault(os.getpid(), Session(offer, deadline))
                if self._closed:
                    self.close()
                    raise errors.CancelledError("this client was closed during the call")
                return session
        except TimeoutError:
            raise
        except OSError:
            pass  # The server is on another host, or in another container.
        self._may_share = False
        return None

    def _stream(self, call: Call, timeout: float | None, deadline: float | None) -> None:
        with self._using_channel(timeout) as channel:
            while True:
                stream, was_idle = self._take_stream()
                try:
                    if not was_idle:
                        # Starting a thread is no safer to interrupt than gRPC is.
                        uninterrupted(partial(stream.open, channel))
                    on_cancel(stream.close)
                    left = None if deadline is None else max(deadline - time.monotonic(), 0)
                    return stream.exchange(call.head(timeout), call, left)
                except (grpc.RpcError, errors.UnavailableError):
                    # An idle stream's connection may have ended unnoticed, and a new one may work.
                    if not was_idle or stream.answered:
                        raise
                finally:
                    on_cancel(None)
                    self._put_back(stream)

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

    def _take_stream(self) -> tuple[Stream, bool]:
        with gate.lock:
            if self._idle:
                return self._idle.pop(), True
            stream = Stream()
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
        limit = "its deadline" if timeout is None else f"its timeout of {timeout:g} s"
        return errors.DeadlineExceededError(f"the call to {self.address} outlasted {limit}")


def _close_all(streams: set[Stream]) -> None:
    while streams:
        streams.pop().close()
