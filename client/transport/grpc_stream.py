"""An open Exchange stream, which carries one call at a time."""

import itertools
import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from convserve.client.calls.call import Call
from convserve.core.chunks import CHUNK_BYTES, Assembler, decode_frame, encode_chunk, encode_head
from convserve.core.errors import CancelledError, ConvError, UnavailableError, error_for
from convserve.core.messages import SERVICE
from convserve.protos.v1 import convserve_pb2 as pb


class _Job:
    """gRPC's sending thread draws its frames as the connection takes them, so few exist at once."""

    def __init__(self, request_id: int, head: bytes, payload: Call) -> None:
        self._request_id = request_id
        self._chunks = payload.chunks()
        is_small = sum([array.nbytes for array in payload.arrays]) <= CHUNK_BYTES
        self._first = encode_head(request_id, head, *(self._chunks if is_small else ()))
        self._payload: Call | None = payload
        self._assembler: Assembler | None = None
        self._replied = False
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        # Gets None once the call has had its last frame: a result, or a refusal.
        self.outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self.refusal: ConvError | None = None
        self.answered = False

    def frames(self) -> Iterator[bytes]:
        yield self._first
        while True:
            with self._sending:
                chunk = next(self._chunks, None)
                if chunk is None:
                    return
                frame = encode_chunk(self._request_id, chunk)
                del chunk
            yield frame

    def take(self, data: bytes) -> None:
        self.answered = True
        _, head, chunk = decode_frame(data) or self._decode_slowly(data)
        with self._receiving:
            if self.refusal is None and self._payload is not None:
                if head is not None:
                    self._payload.receive(head)
                    self._replied = True
                assembler = self._assembler = self._assembler or Assembler(self._payload.landings())
                if chunk.nbytes > assembler.missing:
                    raise ConvError("the server's reply does not match the shape of its result")
                assembler.pour(chunk)
                if assembler.missing or not self._replied:
                    return
        self.outcome.put(None)

    def stop(self) -> None:
        """After this, the caller's arrays are neither read, written nor held."""
        with self._sending, self._receiving:
            self._chunks, self._payload, self._assembler = iter(()), None, None

    def _decode_slowly(self, data: bytes) -> tuple[int, bytes | None, memoryview]:
        frame = pb.ServerFrame.FromString(data)
        if frame.HasField("error"):
            self.refusal = error_for(frame.error.reason, frame.error.message, frame.error.request_id)
        head = frame.reply.SerializeToString() if frame.HasField("reply") else None
        return frame.request_id, head, memoryview(frame.chunk or frame.first_chunk)


class Stream:
    """A thread of its own does the waiting inside gRPC, so that a caller can time out or be interrupted."""

    def __init__(self) -> None:
        self._uploads: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._call: Any = None
        self._job: _Job | None = None
        self._ending: Exception | None = None
        # Whether the latest call has heard from the server.
        self.answered = False
        # False from the start of a call until its last frame, since frames left unread would reach the next.
        self._finished = False

    def open(self, channel: grpc.Channel, metadata: Any) -> None:
        threading.Thread(target=self._listen, args=(channel, metadata), name="convserve-stream", daemon=True).start()

    @property
    def reusable(self) -> bool:
        return self._finished and self._ending is None

    def exchange(self, head: bytes, payload: Call, timeout: float | None) -> None:
        """Raises `queue.Empty` after the timeout: the server may not be running to say so."""
        self.answered = self._finished = False
        job = self._job = _Job(next(self._ids), head, payload)
        try:
            # A job that follows the end of the thread would never be answered.
            failure = self._ending
            if failure is None:
                self._uploads.put(job)
                failure = job.outcome.get(timeout=timeout)
        finally:
            job.stop()
            self.answered, self._job = job.answered, None
        self._finished = failure is None
        if failure := failure or job.refusal:
            raise failure

    def close(self) -> None:
        """Any thread. Ends a call in progress."""
        self._end(CancelledError("the call was cancelled, or its client closed"))
        if self._call is not None:
            self._call.cancel()

    def _listen(self, channel: grpc.Channel, metadata: Any) -> None:
        try:
            method: Any = channel.stream_stream(f"/{SERVICE}/Exchange")
            frames = itertools.chain.from_iterable(map(_Job.frames, iter(self._uploads.get, None)))
            self._call = method(frames, metadata=metadata)
            if self._ending is None:
                for data in self._call:
                    if job := self._job:
                        job.take(data)
                    del data, job
            raise UnavailableError("the server closed the stream")
        except Exception as error:
            self._end(error)
            self.close()

    def _end(self, why: Exception) -> None:
        self._ending = self._ending or why
        self._uploads.put(None)
        if job := self._job:
            job.outcome.put(self._ending)
