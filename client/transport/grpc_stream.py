"""The gRPC transport. A call takes an open Exchange stream from a pool, for itself alone, so no frames need sorting."""

import itertools
import queue
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc

from convserve.client.calls.call import TensorCall
from convserve.client.common.cancellation import on_cancel
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import off_main_thread
from convserve.client.transport.base import Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.forks import fork_guard
from convserve.core.chunks import CHUNK_BYTES, Assembler, decode_frame, encode_chunk, encode_head
from convserve.core.errors import CancelledError, ConvError, UnavailableError, error_for
from convserve.core.messages import SERVICE
from convserve.protos.v1 import convserve_pb2 as pb

_MAX_IDLE_STREAMS = 16


class GrpcStreamTransport(Transport):
    name = "grpc"

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel = channel
        self._streams: set[_Stream] = set()
        self._idle: list[_Stream] = []
        # An open stream has threads, which would outlive a client that is dropped without being closed.
        weakref.finalize(self, _close_all, self._streams).atexit = False

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        header = call.header(deadline.timeout)
        with self._channel.use(deadline) as channel:
            while True:
                stream, was_idle = self._acquire()
                try:
                    if not was_idle:
                        # Starting a thread is no safer to interrupt than gRPC is.
                        off_main_thread(partial(stream.open, channel, self._channel.metadata))
                    on_cancel(stream.close)
                    stream.exchange(header, call, deadline.remaining())
                    return True
                except (grpc.RpcError, UnavailableError):
                    # An idle stream's connection may have ended unnoticed, and a new one may work.
                    if not was_idle or stream.answered:
                        raise
                finally:
                    on_cancel(None)
                    self._release(stream)

    def close(self) -> None:
        _close_all(self._streams)
        self._idle.clear()

    def before_fork(self) -> None:
        self.close()

    def _acquire(self) -> tuple["_Stream", bool]:
        with fork_guard.lock:
            if self._idle:
                return self._idle.pop(), True
            stream = _Stream()
            self._streams.add(stream)
            return stream, False

    def _release(self, stream: "_Stream") -> None:
        with fork_guard.lock:
            if stream.reusable and stream in self._streams and len(self._idle) < _MAX_IDLE_STREAMS:
                self._idle.append(stream)
            else:
                stream.close()
                self._streams.discard(stream)


class _Stream:
    """Carries one call at a time. A reader thread waits inside gRPC, so the caller can time out or be interrupted."""

    def __init__(self) -> None:
        self._outgoing: queue.SimpleQueue[_PendingCall | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._rpc: Any = None
        self._pending: _PendingCall | None = None
        # Why the stream has ended, if it has.
        self._error: Exception | None = None
        # Whether the latest call has received any frame.
        self.answered = False
        # False from the start of a call until its last frame, since unread frames would reach the next call.
        self._finished = False

    def open(self, channel: grpc.Channel, metadata: Any) -> None:
        threading.Thread(target=self._read, args=(channel, metadata), name="convserve-stream", daemon=True).start()

    @property
    def reusable(self) -> bool:
        return self._finished and self._error is None

    def exchange(self, header: bytes, call: TensorCall, timeout: float | None) -> None:
        """The timeout is enforced here too, because a server that has stalled cannot report it."""
        self.answered = self._finished = False
        pending = self._pending = _PendingCall(next(self._ids), header, call)
        try:
            # A call that is queued after the reader thread has ended would never be answered.
            failure = self._error
            if failure is None:
                self._outgoing.put(pending)
                failure = pending.done.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        finally:
            pending.detach()
            self.answered, self._pending = pending.answered, None
        self._finished = failure is None
        if failure := failure or pending.server_error:
            raise failure

    def close(self) -> None:
        """Ends a call in progress. Any thread may call this."""
        self._end(CancelledError("the call was cancelled, or its client closed"))
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def _read(self, channel: grpc.Channel, metadata: Any) -> None:
        try:
            method: Any = channel.stream_stream(f"/{SERVICE}/Exchange")
            calls = iter(self._outgoing.get, None)
            self._rpc = method(itertools.chain.from_iterable(map(_PendingCall.frames, calls)), metadata=metadata)
            if self._error is None:
                for frame in self._rpc:
                    if pending := self._pending:
                        pending.receive(frame)
                    # An idle stream must not keep these in memory.
                    del frame, pending
            raise UnavailableError("the server closed the stream")
        except Exception as error:
            self._end(error)
            self.close()
            # The RPC is freed now, not by the collector: in a forked child, its finaliser could wait for a lock that a
            # thread of the parent held. It raises itself, so its traceback is a reference cycle.
            if error is self._rpc:
                error.__traceback__ = None
            self._rpc = None

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._outgoing.put(None)
        if pending := self._pending:
            pending.done.put(self._error)


class _PendingCall:
    """A call on a stream. gRPC's sending thread pulls its frames as the connection takes them, so few exist at once."""

    def __init__(self, request_id: int, header: bytes, call: TensorCall) -> None:
        self._request_id = request_id
        self._chunks = call.chunks()
        is_small = sum([array.nbytes for array in call.arrays]) <= CHUNK_BYTES
        self._first_frame = encode_head(request_id, header, *(self._chunks if is_small else ()))
        self._call: TensorCall | None = call
        self._assembler: Assembler | None = None
        self._has_reply = False
        self._send_lock, self._receive_lock = threading.Lock(), threading.Lock()
        # Gets None after the call's last frame, be that a result or `server_error`; or the error that ended the stream.
        self.done: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self.server_error: ConvError | None = None
        self.answered = False

    def frames(self) -> Iterator[bytes]:
        yield self._first_frame
        while True:
            with self._send_lock:
                chunk = next(self._chunks, None)
                if chunk is None:
                    return
                frame = encode_chunk(self._request_id, chunk)
                del chunk
            yield frame

    def receive(self, frame: bytes) -> None:
        self.answered = True
        _, header, chunk = decode_frame(frame) or self._decode_with_protobuf(frame)
        with self._receive_lock:
            if self.server_error is None and self._call is not None:
                if header is not None:
                    self._call.receive(header)
                    self._has_reply = True
                assembler = self._assembler = self._assembler or Assembler(self._call.result_buffers())
                if chunk.nbytes > assembler.missing:
                    raise ConvError("the server's reply does not match the shape of its result")
                assembler.write(chunk)
                if assembler.missing or not self._has_reply:
                    return
        self.done.put(None)

    def detach(self) -> None:
        """After this, the caller's arrays are neither read, written nor referenced."""
        with self._send_lock, self._receive_lock:
            self._chunks, self._call, self._assembler = iter(()), None, None

    def _decode_with_protobuf(self, data: bytes) -> tuple[int, bytes | None, memoryview]:
        frame = pb.ServerFrame.FromString(data)
        if frame.HasField("error"):
            self.server_error = error_for(frame.error.reason, frame.error.message, frame.error.request_id)
        header = frame.reply.SerializeToString() if frame.HasField("reply") else None
        return frame.request_id, header, memoryview(frame.chunk or frame.first_chunk)


def _close_all(streams: set[_Stream]) -> None:
    while streams:
        streams.pop().close()
