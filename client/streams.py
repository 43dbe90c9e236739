"""An open Exchange stream, which carries one call at a time."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from convserve.core.chunks import Assembler, decode_chunk, encode_chunk
from convserve.core.errors import CancelledError, ConvError, UnavailableError, error_for
from convserve.core.messages import SERVICE
from convserve.protos.v1 import convserve_pb2 as pb

# Gives the buffers that the chunks after a reply must fill.
OnReply = Callable[[Any], Iterable[memoryview]]


class _Upload:
    """gRPC's sending thread draws the frames as the connection takes them, so few exist at once."""

    def __init__(self, request_id: int, request: pb.Request, chunks: Iterator[memoryview]) -> None:
        self._first = pb.ClientFrame(request_id=request_id, request=request).SerializeToString()
        self._request_id = request_id
        self._chunks = chunks
        self._lock = threading.Lock()

    def frames(self) -> Iterator[bytes]:
        yield self._first
        while True:
            with self._lock:
                chunk = next(self._chunks, None)
                if chunk is None:
                    return
                frame = encode_chunk(self._request_id, chunk)
                del chunk
            yield frame

    def stop(self) -> None:
        """After this, the caller's arrays are neither read nor held."""
        with self._lock:
            self._chunks = iter(())


class Stream:
    """A thread of its own does the waiting inside gRPC, so that a caller can time out or be interrupted."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._jobs: queue.SimpleQueue[tuple[_Upload, OnReply] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._uploads: queue.SimpleQueue[_Upload | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._call: Any = None
        self._closed = False
        # Whether the latest call has heard from the server.
        self.answered = False
        # False from the start of a call until its last frame, since frames left unread would reach the next.
        self._finished = False
        self._thread = threading.Thread(target=self._work, args=(channel,), name="convserve-stream", daemon=True)
        self._thread.start()

    @property
    def reusable(self) -> bool:
        return self._finished and not self._closed

    def exchange(self, request: pb.Request, chunks: Iterator[memoryview], on_reply: OnReply) -> None:
        """Raises `queue.Empty` after `request.timeout_seconds`: the server may not be running to say so."""
        self.answered = self._finished = False
        try:
            self._jobs.put((_Upload(next(self._ids), request, chunks), on_reply))
            # A job that follows the end of the thread would never be answered.
            if self._closed:
                raise CancelledError("this client is closed")
            failure = self._outcomes.get(timeout=request.timeout_seconds or None)
        except BaseException:
            self.close()
            # Nothing may write to the caller's arrays once the call has returned.
            self._thread.join()
            raise
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Any thread. Ends a call in progress."""
        self._closed = True
        self._jobs.put(None)
        if self._call is not None:
            self._call.cancel()

    def _work(self, channel: grpc.Channel) -> None:
        while job := self._jobs.get():
            try:
                self._exchange(channel, *job)
                self._outcomes.put(None)
            except Exception as error:
                self._outcomes.put(error)
            del job
        self._uploads.put(None)

    def _exchange(self, channel: grpc.Channel, upload: _Upload, on_reply: OnReply) -> None:
        if self._call is None:
            frames = itertools.chain.from_iterable(map(_Upload.frames, iter(self._uploads.get, None)))
            method: Any = channel.stream_stream(f"/{SERVICE}/Exchange")
            self._call = method(frames)
            if self._closed:
                self._call.cancel()
        self._uploads.put(upload)
        try:
            frame = pb.ServerFrame.FromString(self._next_frame())
        finally:
            upload.stop()
        self.answered = True
        if frame.HasField("error"):
            self._finished = True
            raise error_for(frame.error.reason, frame.error.message)
        reply = frame.reply
        assembler = Assembler(on_reply(reply.backward if reply.HasField("backward") else reply.tensor))
        while assembler.missing:
            data = self._next_frame()
            chunk = decode_chunk(data)
            payload = chunk[1] if chunk else memoryview(pb.ServerFrame.FromString(data).chunk)
            if not 0 < payload.nbytes <= assembler.missing:
                raise ConvError("the server's reply does not match the shape of its result")
            assembler.pour(payload)
        self._finished = True

    def _next_frame(self) -> bytes:
        frame: bytes | None = next(self._call, None)
        if frame is None:
            raise UnavailableError("the server closed the stream")
        return frame
