"""The gRPC channel to one server: its plain RPCs, and the translation of gRPC's errors into the SDK's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from convserve.client.common.cancellation import current_scope, on_cancel
from convserve.client.common.credentials import Credentials
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import off_main_thread
from convserve.client.transport.forks import fork_guard
from convserve.core import errors
from convserve.core.messages import MAX_MESSAGE_BYTES, REASON_KEY, REQUEST_ID_KEY, SERVICE

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A shared pool would hand a forked child its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # This is also how long gRPC waits for a host that does not answer.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Ends a call whose server vanished without closing the connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_PROXY_BODY_HINT = (
    ". If nginx is in front of the server, set `client_max_body_size 0;`, since it allows 1 MiB by default"
)
_PROXY_TIMEOUT_HINT = ". For calls that take over a minute, raise its `grpc_read_timeout` and `client_body_timeout` too"
# A serialised HealthCheckResponse whose status is SERVING.
_SERVING = b"\x08\x01"

_Result = TypeVar("_Result")

_ERRORS_BY_STATUS: dict[grpc.StatusCode, type[errors.ConvError]] = {
    grpc.StatusCode.CANCELLED: errors.CancelledError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
}


class GrpcChannel:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address = address
        self.metadata = credentials.metadata
        # Whether the server has ever answered this client, on any transport.
        self.has_answered = False
        self.is_closed = False
        self._credentials = credentials
        self._channel: grpc.Channel | None = None

    def unary(self, method: str, request: Any, reply_type: Any, deadline: Deadline) -> Any:
        """`method` is the name of a method of ConvService, or a whole path."""
        path = method if method.startswith("/") else f"/{SERVICE}/{method}"
        return reply_type.FromString(self._unary(path, request.SerializeToString(), deadline))

    def stream_unary(self, path: str, frames: Iterator[bytes], deadline: Deadline) -> bytes:
        """An RPC with a stream of requests. The main thread must not make it; see `helper_threads.py`."""
        with self.use(deadline) as channel:
            reply: bytes = channel.stream_unary(path)(frames, deadline.remaining(), self.metadata)
            return reply

    def unary_stream(
        self, path: str, request: bytes, read: Callable[[Iterator[bytes]], _Result], deadline: Deadline
    ) -> _Result:
        """An RPC with a stream of replies, which `read` consumes. The main thread must not make it either."""
        with self.use(deadline) as channel:
            frames = channel.unary_stream(path)(request, deadline.remaining(), self.metadata)
            try:
                return read(frames)
            finally:
                frames.cancel()

    def is_serving(self, timeout: float | None) -> bool:
        return self._unary("/grpc.health.v1.Health/Check", b"", Deadline.after(timeout)) == _SERVING

    def disconnect(self) -> None:
        """The caller must hold `fork_guard.lock`. The next call connects again."""
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def close(self) -> None:
        """What is left to do after `disconnect`, which may block."""

    def _unary(self, path: str, request: bytes, deadline: Deadline) -> bytes:
        def call() -> Any:
            with self.use(deadline) as channel:
                rpc = channel.unary_unary(path)
                if current_scope() is None:
                    return rpc(request, deadline.remaining(), self.metadata)
                future = rpc.future(request, deadline.remaining(), self.metadata)
                try:
                    on_cancel(future.cancel)
                    return future.result()
                except grpc.FutureCancelledError:
                    raise errors.CancelledError("the call was cancelled") from None
                finally:
                    on_cancel(None)
                    future.cancel()

        reply: bytes = off_main_thread(call)
        self.has_answered = True
        return reply

    @contextmanager
    def use(self, deadline: Deadline) -> Iterator[Any]:
        """Connects if needed. Inside the block, forks wait and gRPC's errors are translated."""
        with fork_guard.grpc_call(deadline.remaining()):
            with fork_guard.lock:
                if self.is_closed:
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
                raise self._translate(error, channel, deadline) from None
            except ValueError:
                if self._channel is not channel:  # gRPC raises ValueError for a closed channel.
                    raise errors.CancelledError("this client was closed during the call") from None
                raise

    def _translate(self, error: Any, channel: grpc.Channel, deadline: Deadline) -> errors.ConvError:
        trailers = dict(error.trailing_metadata() or ())
        if reason := trailers.get(REASON_KEY):
            self.has_answered = True
            return errors.error_for(reason, error.details(), trailers.get(REQUEST_ID_KEY, ""))
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.timeout_error(deadline)
        kind = _ERRORS_BY_STATUS.get(error.code(), errors.ConvError)
        # A server that stops cancels the calls that it has not begun.
        if kind is errors.UnavailableError or (kind is errors.CancelledError and self._channel is channel):
            hint = "" if self.has_answered else self._connection_hint(error.details())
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

    def _connection_hint(self, details: str) -> str:
        if "refused" in details:
            return ". Start one with `convserve serve`, or name another with CONVSERVE_ADDRESS"
        if self._credentials.tls:
            return ". Check that it uses TLS, that ca_file trusts it under this name, and whether it wants a cert_file"
        return ". If it uses TLS, give tls=True or a ca_file (CONVSERVE_TLS, CONVSERVE_CA_FILE)"

    def timeout_error(self, deadline: Deadline) -> errors.ConvError:
        limit = "its deadline" if deadline.timeout is None else f"its timeout of {deadline.timeout:g} s"
        return errors.DeadlineExceededError(f"the call to {self.address} outlasted {limit}")
