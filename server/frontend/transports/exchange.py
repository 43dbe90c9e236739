"""One Exchange stream or shared-memory lane: many requests, each with its own deadline, cancellation and error."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc

from convserve.core.chunks import CHUNK_BYTES, NO_BYTES, decode_frame, encode_chunk, encode_head
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    OverloadedError,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.header import Header, error_frame, parse_header
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.reply import serialised_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import parse

MAX_OPEN_REQUESTS = 1024
_CANCELLATION_SECONDS = 0.02


class Exchange:
    _transport = "grpc"
    # Only a lane has regions of shared memory, and direct calls.
    _regions: ClientRegions | None = None
    has_untracked_call = False

    def __init__(
        self, app: AppContext, write: Callable[[bytes], Awaitable[None]], stream_id: str, caller: Caller
    ) -> None:
        self._app = app
        self._stream_id = stream_id
        self._caller = caller
        self._reading: asyncio.Task[None] | None = None
        self._ending: ConvError | None = None
        self._ended_by_server = False
        self._writes = 0
        self._write_at_last_check: int | None = None
        self._write = write
        self._write_lock = asyncio.Lock()
        self._handlers: dict[int, asyncio.Task[None]] = {}
        self._requests: dict[int, TensorRequest] = {}

    async def run(self, frames: AsyncIterator[bytes]) -> None:
        """Raises only for a fault that belongs to no one request."""
        self._app.tracker.streams.add(self)
        self._reading = asyncio.create_task(self._read(frames))
        try:
            await self._reading
        except asyncio.CancelledError:
            if self._ending:
                raise self._ending from None
            raise
        finally:
            self._app.tracker.streams.discard(self)
            self._reading = self._ending = None
            for handler in self._handlers.values():
                handler.cancel()

    def end(self, error: ConvError) -> None:
        if self._reading:
            self._ending, self._ended_by_server = error, True
            self._reading.cancel()

    def check_token(self) -> None:
        """A request that was admitted could otherwise go on sending or reading chunks after its token is withdrawn."""
        try:
            self._app.auth.confirm(self._caller)
        except ConvError as error:
            self.end(error)

    def stop_direct_calls(self) -> None:
        pass

    def check_stalls(self) -> None:
        limit = f"the server's stall_seconds limit of {self._app.config.stall_seconds:g} s"
        write = self._writes if self._write_lock.locked() else None
        if write is not None and write == self._write_at_last_check:
            self.end(DeadlineExceededError(f"the client has read nothing for {limit}"))
        self._write_at_last_check = write
        for request in self._requests.values():
            if request.has_stalled():
                request.fail(DeadlineExceededError(f"the request's chunks have all but stopped for {limit}"))

    async def _read(self, frames: AsyncIterator[bytes]) -> None:
        async for frame in frames:
            await self._receive(frame)
        if any(request.missing_bytes for request in self._requests.values()):
            # A cancellation ends the frames too, and gRPC reports it a moment later.
            await asyncio.sleep(_CANCELLATION_SECONDS)
        for request in self._requests.values():
            if short := request.missing_bytes:
                request.fail(InvalidArgumentError(f"the stream ended {short} bytes short of the chunked tensors"))
        await asyncio.gather(*self._handlers.values())

    async def _receive(self, data: bytes) -> None:
        if decoded := decode_frame(data):
            request_id, head, chunk = decoded
            if head is not None:
                await self._start(request_id, head, chunk)
            elif request := self._requests.get(request_id):
                request.receive(chunk)
            return
        frame = parse(pb.ClientFrame, data)
        content = frame.WhichOneof("content")
        if content == "request":
            await self._start(frame.request_id, frame.request.SerializeToString(), memoryview(frame.first_chunk))
        elif content not in ("chunk", "cancel"):
            await self._receive_other(frame)
        elif request := self._requests.get(frame.request_id):
            if content == "chunk":
                request.receive(memoryview(frame.chunk))
            else:
                request.fail(CancelledError("the client cancelled the request"))

    async def _receive_other(self, frame: pb.ClientFrame) -> None:
        raise InvalidArgumentError("a frame has none of request, chunk and cancel")

    async def _start(self, request_id: int, head: bytes, first_chunk: memoryview) -> None:
        if request_id in self._handlers:
            raise InvalidArgumentError(f"request_id {request_id} is already in use on this stream")
        if len(self._handlers) >= MAX_OPEN_REQUESTS:
            refusal = OverloadedError(f"a stream may have {MAX_OPEN_REQUESTS} requests open")
            self._app.tracker.record_failure(RequestInfo("unknown", self._caller, self._log_id(request_id)), refusal)
            await self._send_error(request_id, refusal)
            return
        self._handlers[request_id] = asyncio.create_task(self._handle(request_id, parse_header(head), first_chunk))
        # The task's first step registers the request, which its chunks must find.
        await asyncio.sleep(0)

    async def _handle(self, request_id: int, header: Header, first_chunk: memoryview) -> None:
        info = header.info(self._caller, self._log_id(request_id), self._transport)
        try:
            try:
                with self._app.tracker.track(info):
                    self._app.tracker.admit(info)
                    request = self._requests[request_id] = header.open(self._app, info, self._regions)
                    try:
                        if first_chunk:
                            request.receive(first_chunk)
                        await self._run_and_reply(request_id, request, header)
                    finally:
                        del self._requests[request_id]
                        request.close()
            except ConvError as error:
                await self._send_error(request_id, error)
        except asyncio.CancelledError:
            pass
        finally:
            del self._handlers[request_id]

    async def _run_and_reply(self, request_id: int, request: TensorRequest, header: Header) -> None:
        results = await header.run(request, partial(self._send_chunks, request_id))
        reply = serialised_reply(request, results, header.wants_stats)
        has_chunks = request.outgoing and not request.prepared.options.as_values
        first, *others = request.outgoing if has_chunks else [NO_BYTES]
        chunks = _split(first[CHUNK_BYTES:], *others)
        await self._send(encode_head(request_id, reply, first[:CHUNK_BYTES]), ends_reply=not chunks)
        for chunk in chunks:
            await self._send(encode_chunk(request_id, chunk), ends_reply=chunk is chunks[-1])

    async def _send_chunks(self, request_id: int, payload: memoryview) -> None:
        for chunk in _split(payload):
            await self._send(encode_chunk(request_id, chunk))

    async def _send_error(self, request_id: int, error: ConvError) -> None:
        await self._send(error_frame(request_id, error, self._log_id(request_id)))

    def _log_id(self, request_id: int) -> str:
        """The id that logs and errors show. The client's own `request_id` is unique only on its stream."""
        return f"{self._stream_id}.{request_id}"

    async def _send(self, frame: bytes, ends_reply: bool = False) -> None:
        async with self._write_lock:
            self._writes += 1
            try:
                await self._write(frame)
            except (asyncio.CancelledError, grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError) as error:
                # The stream is over. A client may read its whole reply and go before gRPC reports the last write.
                if self._ended_by_server or not ends_reply:
                    raise asyncio.CancelledError from error


def _split(*payloads: memoryview) -> list[memoryview]:
    return [each[start : start + CHUNK_BYTES] for each in payloads for start in range(0, each.nbytes, CHUNK_BYTES)]
