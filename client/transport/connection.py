"""The ways to one server: its channel, open streams and shared memory. Safe across threads, and across a fork."""

import errno
import os
import queue
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import grpc

from convserve.client.calls.call import Call
from convserve.client.common.cancellation import can_be_cancelled, is_cancelled, on_cancel
from convserve.client.common.credentials import Credentials
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import uninterrupted
from convserve.client.transport.fork_guard import gate
from convserve.client.transport.grpc_stream import Stream
from convserve.client.transport.shared_memory import Session, UnrepeatableError
from convserve.core import errors
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.messages import LANE_SOCKET_PREFIX, MAX_MESSAGE_BYTES, REASON_KEY, REQUEST_ID_KEY, SERVICE
from convserve.protos.v1 import convserve_pb2 as pb

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A shared pool would hand a forked child its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # This is also how long it waits for a host that does not answer.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Ends a call whose server vanished without closing the connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_MOST_IDLE_STREAMS = 16
_START_HINT = ". Start one with `convserve serve`, or name another with CONVSERVE_ADDRESS"
_PROXY_BODY_HINT = (
    ". If nginx is in front of the server, set `client_max_body_size 0;`, since it allows 1 MiB by default"
)
_PROXY_TIMEOUT_HINT = ". For calls that take over a minute, raise its `grpc_read_timeout` and `client_body_timeout` too"
# A HealthCheckResponse.
_SERVING = b"\x08\x01"

_Outcome = TypeVar("_Outcome")

_BY_STATUS: dict[grpc.StatusCode, type[errors.ConvError]] = {
    grpc.StatusCode.CANCELLED: errors.CancelledError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
}


class Connection:
    def __init__(self, address: str, shared_memory: bool, credentials: Credentials) -> None:
        self.address = address
        self._credentials = credentials
        self.has_answered = False
        # Of the latest kept result. The next goes there too, so that a client's tensors meet on one device.
        self.home_device: int | None = None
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

    def unary(self, method: str, request: Any, reply_type: Any, deadline: Deadline) -> Any:
        """`method` is one of ConvService, or a whole path."""
        path = method if method.startswith("/") else f"/{SERVICE}/{method}"
        return reply_type.FromString(self._unary(path, request.SerializeToString(), deadline))

    def send(self, path: str, frames: Iterator[bytes], deadline: Deadline) -> bytes:
        """A call with a stream of requests. Not for the main thread."""
        with self._using_channel(deadline) as channel:
            rpc: Any = channel.stream_unary(path)
            reply: bytes = rpc(frames, deadline.left(), self._credentials.metadata)
            return reply

    def receive(
        self, path: str, request: bytes, read: Callable[[Iterator[bytes]], _Outcome], deadline: Deadline
    ) -> _Outcome:
        """A call with a stream of replies. Not for the main thread."""
        with self._using_channel(deadline) as channel:
            rpc: Any = channel.unary_stream(path)
            frames = rpc(request, deadline.left(), self._credentials.metadata)
            try:
                return read(frames)
            finally:
                frames.cancel()

    def is_serving(self, timeout: float | None) -> bool:
        return self._unary("/grpc.health.v1.Health/Check", b"", Deadline.after(timeout)) == _SERVING

    def run(self, call: Call, deadline: Deadline) -> None:
        head, moment = call.head(deadline.timeout, self.home_device), deadline.moment
        try:
            if not self._shared(lambda session: session.run(call, head, moment), deadline):
                self._stream(call, head, deadline)
        except errors.ConvError as error:
            self.has_answered |= error.request_id is not None
            raise
        except (queue.Empty, TimeoutError):
            raise self._timed_out(deadline.timeout) from None
        self.has_answered = True

    def empty(self, spec: TensorSpec, deadline: Deadline) -> Array | None:
        """In shared memory, if there is any."""
        try:
            return self._shared(lambda session: session.empty(spec, deadline.moment), deadline)
        except TimeoutError:
            raise self._timed_out(deadline.timeout) from None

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

    def _unary(self, path: str, request: bytes, deadline: Deadline) -> bytes:
        def call() -> Any:
            with self._using_channel(deadline) as channel:
                rpc: Any = channel.unary_unary(path)
                if not can_be_cancelled():
                    return rpc(request, deadline.left(), self._credentials.metadata)
                future = rpc.future(request, deadline.left(), self._credentials.metadata)
                try:
                    on_cancel(future.cancel)
                    return future.result()
                except grpc.FutureCancelledError:
                    raise errors.CancelledError("the call was cancelled") from None
                finally:
                    on_cancel(None)
                    future.cancel()

        reply: bytes = uninterrupted(call)
        self.has_answered = True
        return reply

    def _shared(self, work: Callable[[Session], _Outcome], deadline: Deadline) -> _Outcome | None:
        """None if the server shares no memory with this process."""
        while self._may_share:
            known = self._sessions.get(os.getpid())
            session = known or self._attach(deadline)
            if session is None:
                break
            try:
                return work(session)
            except UnrepeatableError:
                self._forget(session)
                raise
            except (TimeoutError, errors.ConvError):
                raise
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    break
                self._forget(session)
                # Only a lane that was found closed before the request left is worth another try.
                if not (known and isinstance(error, BrokenPipeError | ConnectionRefusedError)):
                    raise errors.UnavailableError(
                        f"the convserve server at {self.address} has stopped: {error}"
                    ) from None
        return None

    def _forget(self, session: Session) -> None:
        """Once a lane has broken, unless it was this client that broke it."""
        if self._closed or is_cancelled():
            raise errors.CancelledError("the call was cancelled, or its client closed") from None
        if self._sessions.get(os.getpid()) is session:
            self._sessions.pop(os.getpid(), None)

    def _attach(self, deadline: Deadline) -> Session | None:
        offer = self.unary("Attach", pb.AttachRequest(), pb.AttachReply, deadline)
        try:
            if offer.socket.startswith(LANE_SOCKET_PREFIX):
                session = self._sessions.setdefault(os.getpid(), Session(offer, deadline.moment))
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

    def _stream(self, call: Call, head: bytes, deadline: Deadline) -> None:
        with self._using_channel(deadline) as channel:
            while True:
                stream, was_idle = self._take_stream()
                try:
                    if not was_idle:
                        # Starting a thread is no safer to interrupt than gRPC is.
                        uninterrupted(partial(stream.open, channel, self._credentials.metadata))
                    on_cancel(stream.close)
                    return stream.exchange(head, call, deadline.left())
                except (grpc.RpcError, errors.UnavailableError):
                    # An idle stream's connection may have ended unnoticed, and a new one may work.
                    if not was_idle or stream.answered:
                        raise
                finally:
                    on_cancel(None)
                    self._put_back(stream)

    @contextmanager
    def _using_channel(self, deadline: Deadline) -> Iterator[grpc.Channel]:
        with gate.call(deadline.left()):
            with gate.lock:
                if self._closed:
                    raise errors.CancelledError("this client is closed")
                if self._channel is None:
                    # gRPC would send even loopback traffic through http_proxy.
                    remote = not self.address.startswith(("127.", "localhost:", "[::1]:"))
                    options = (*_OPTIONS, ("grpc.enable_http_proxy", remote))
                    self._channel = self._credentials.open_channel(self.address, options)
                channel = self._channel
            try:
                yield channel
            except grpc.RpcError as error:
                raise self._translate(error, channel, deadline.timeout) from None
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

    def _translate(self, error: Any, channel: grpc.Channel, timeout: float | None) -> errors.ConvError:
        trailers = dict(error.trailing_metadata() or ())
        if reason := trailers.get(REASON_KEY):
            self.has_answered = True
            return errors.error_for(reason, error.details(), trailers.get(REQUEST_ID_KEY, ""))
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(timeout)
        kind = _BY_STATUS.get(error.code(), errors.ConvError)
        # A server that stops cancels the calls that it has not begun.
        if kind is errors.UnavailableError or (kind is errors.CancelledError and self._channel is channel):
            hint = "" if self.has_answered else _START_HINT if "refused" in error.details() else self._tls_hint()
            return errors.UnavailableError(
                f"the convserve server at {self.address} is unreachable or has stopped: {error.details()}{hint}"
            )
        message = f"the call to {self.address} ended with {error.code().name}: {error.details()}"
        # nginx refuses a large body with HTTP's 413, or by resetting the stream once the reply's headers have left.
        if "status: 413" in message:
            return errors.TooLargeError(message + _PROXY_BODY_HINT)
        if "RST_STREAM" in message:
            message += _PROXY_BODY_HINT + _PROXY_TIMEOUT_HINT
        return kind(message)

    def _tls_hint(self) -> str:
        if self._credentials.tls:
            return ". Check that it uses TLS, that ca_file trusts it under this name, and whether it wants a cert_file"
        return ". If it uses TLS, give tls=True or a ca_file (CONVSERVE_TLS, CONVSERVE_CA_FILE)"

    def _timed_out(self, timeout: float | None) -> errors.ConvError:
        limit = "its deadline" if timeout is None else f"its timeout of {timeout:g} s"
        return errors.DeadlineExceededError(f"the call to {self.address} outlasted {limit}")


def _close_all(streams: set[Stream]) -> None:
    while streams:
        streams.pop().close()
