"""An open Exchange stream, which carries one call at a time."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from convserve.core.chunks import Assembler, decode_chunk, encode_chunk
from convserve.core.errors import ConvError, UnavailableError, error_for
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
    def __init__(self, channel: grpc.Channel) -> None:
        self._uploads: queue.SimpleQueue[_Upload | None] = queue.SimpleQueue()
        frames = itertools.chain.from_iterable(map(_Upload.frames, iter(self._uploads.get, None)))
        method: Any = channel.stream_stream(f"/{SERVICE}/Exchange")
        self._call = method(frames)
        self._ids = itertools.count(1)
        # Whether the latest call has heard from the server.
        self.answered = False
        # False from the start of a call until its last frame, since frames left unread would reach the next.
        self.reusable = True

    def exchange(self, request: pb.Request, chunks: Iterator[memoryview], on_reply: OnReply) -> None:
        self.answered = self.reusable = False
        upload = _Upload(next(self._ids), request, chunks)
        self._uploads.put(upload)
        try:
            frame = pb.ServerFrame.FromString(self._next_frame())
        finally:
            upload.stop()
        self.answered = True
        if frame.HasField("error"):
            self.reusable = True
            raise error_for(frame.error.reason, frame.error.message)
        assembler = Assembler(
            on_reply(frame.reply.backward if frame.reply.HasField("backward") else frame.reply.tensor)
        )
        while assembler.missing:
            data = self._next_frame()
            chunk = decode_chunk(data)
            payload = chunk[1] if chunk else memoryview(pb.ServerFrame.FromString(data).chunk)
            if not 0 < payload.nbytes <= assembler.missing:
                raise ConvError("the server's reply does not match the shape of its result")
            assembler.pour(payload)
        self.reusable = True

    def close(self) -> None:
        """Any thread. Ends a call in progress."""
        self._call.cancel()
        self._uploads.put(None)

    @property
    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def _next_frame(self) -> bytes:
        frame: bytes | None = next(self._call, None)
        if frame is None:
            raise UnavailableError("the server closed the stream")
        return frame
