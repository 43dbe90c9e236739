"""One Exchange stream or lane: many requests, each with its own deadline, cancellation and error."""

import asyncio
import math
import time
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
from convserve.core.messages import encode_error
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.prepared import Envelope, ProgramRequest, envelope_of
from convserve.server.requests.reply import Intake
from convserve.server.requests.request import Call
from convserve.server.requests.tracker import AppContext, RequestInfo, parse

MAX_OPEN_REQUESTS = 1024
_CANCELLATION_SECONDS = 0.02


class Exchange:
    # A lane has one.
    _session: ClientRegions | None = None

    def __init__(
        self, app: AppContext, write: Callable[[bytes], Awaitable[None]], stream_id: str, caller: Caller
    ) -> None:
        self._app = app
        self._stream_id = stream_id
        self._caller = caller
        self._reading: asyncio.Task[None] | None = None
        self._ending: ConvError | None = None
        self._writes = 0
        self._write_at_last_look: int | None = None
        self._write = write
        self._write_lock = asyncio.Lock()
        self._answers: dict[int, asyncio.Task[None]] = {}
        self._calls: dict[int, Call] = {}

    async def run(self, frames: AsyncIterator[bytes]) -> None:
        """Raises only for a fault that belongs to no one request."""
        self._app.streams.add(self)
        self._reading = asyncio.create_task(self._read(frames))
        try:
            await self._reading
        except asyncio.CancelledError:
            if self._ending:
                raise self._ending from None
            raise
        finally:
            self._app.streams.discard(self)
            self._reading = self._ending = None
            for answer in self._answers.values():
                answer.cancel()

    def end(self, error: ConvError) -> None:
        if self._reading:
            self._ending = error
            self._reading.cancel()

    def check_token(self) -> None:
        """A request that was admitted could otherwise go on sending or reading chunks after its token is withdrawn."""
        try:
            self._app.auth.confirm(self._caller)
        except ConvError as error:
            self.end(error)

    def check_stalls(self) -> None:
        limit = f"the server's stall_seconds limit of {self._app.config.stall_seconds:g} s"
        write = self._writes if self._write_lock.locked() else None
        if write is not None and write == self._write_at_last_look:
            self.end(DeadlineExceededError(f"the client has read nothing for {limit}"))
        self._write_at_last_look = write
        for call in self._calls.values():
            if call.has_stalled():
                call.fail(DeadlineExceededError(f"the request's chunks have all but stopped for {limit}"))

    async def _read(self, frames: AsyncIterator[bytes]) -> None:
        async for frame in frames:
            await self._receive(frame)
        if any(call.missing_bytes for call in self._calls.values()):
            # A cancellation ends the frames too, and is told a moment later.
            await asyncio.sleep(_CANCELLATION_SECONDS)
        for call in self._calls.values():
            if short := call.missing_bytes:
                call.fail(InvalidArgumentError(f"the stream ended {short} bytes short of the chunked tensors"))
        await asyncio.gather(*self._answers.values())

    async def _receive(self, data: bytes) -> None:
        if decoded := decode_frame(data):
            request_id, head, chunk = decoded
            if head is not None:
                await self._start(request_id, head, chunk)
            elif call := self._calls.get(request_id):
                call.receive(chunk)
            return
        frame = parse(pb.ClientFrame, data)
        content = frame.WhichOneof("content")
        if content == "request":
            await self._start(frame.request_id, frame.request.SerializeToString(), memoryview(frame.first_chunk))
        elif content not in ("chunk", "cancel"):
            await self._receive_other(frame)
        elif call := self._calls.get(frame.request_id):
            if content == "chunk":
                call.receive(memoryview(frame.chunk))
            else:
                call.fail(CancelledError("the client cancelled the request"))

    async def _receive_other(self, frame: pb.ClientFrame) -> None:
        raise InvalidArgumentError("a frame has none of request, chunk and cancel")

    async def _start(self, request_id: int, head: bytes, first_chunk: memoryview) -> None:
        if request_id in self._answers:
            raise InvalidArgumentError(f"request_id {request_id} is already in use on this stream")
        if len(self._answers) >= MAX_OPEN_REQUESTS:
            refusal = OverloadedError(f"a stream may have {MAX_OPEN_REQUESTS} requests open")
            self._app.record_failure(RequestInfo("unknown", self._caller, f"{self._stream_id}.{request_id}"), refusal)
            await self._send_error(request_id, refusal)
            return
        self._answers[request_id] = asyncio.create_task(self._answer(request_id, envelope_of(head), first_chunk))
        # The task's first step registers the call, which its chunks must find.
        await asyncio.sleep(0)

    async def _answer(self, request_id: int, envelope: Envelope, first_chunk: memoryview) -> None:
        deadline = time.monotonic() + (envelope.timeout_seconds or math.inf)
        info = RequestInfo(envelope.kind, self._caller, f"{self._stream_id}.{request_id}", deadline)
        try:
            try:
                with self._app.track(info):
                    self._app.admit(info)
                    call = self._calls[request_id] = self._open(info, envelope)
                    try:
                        await self._see_through(request_id, call, envelope, first_chunk)
                    finally:
                        del self._calls[request_id]
                        call.close()
            except ConvError as error:
                await self._send_error(request_id, error)
        except asyncio.CancelledError:
            pass
        finally:
            del self._answers[request_id]

    def _open(self, info: RequestInfo, envelope: Envelope) -> Call:
        layout = envelope.layout
        if isinstance(layout, Exception):
            raise layout
        if isinstance(layout, ProgramRequest):
            layout = layout.layout(self._app.programs)
        if envelope.spans and not self._session:
            raise InvalidArgumentError("the request has spans, which only a lane allows")
        return Call(Intake(self._app, info, layout, envelope, self._session), timed=envelope.wants_stats)

    async def _see_through(self, request_id: int, call: Call, envelope: Envelope, first_chunk: memoryview) -> None:
        if first_chunk:
            call.receive(first_chunk)
        seconds = envelope.timeout_seconds
        timer = asyncio.get_running_loop().call_later(seconds, _time_out, call, seconds) if 0 < seconds < 1e9 else None
        try:
            results = await call.results(partial(self._send_chunks, request_id) if envelope.early_chunks else None)
        finally:
            if timer:
                timer.cancel()
        reply = call.intake.serialised_reply(results, envelope.wants_stats)
        first, *others = [NO_BYTES] if call.intake.layout.as_values else call.intake.outgoing or [NO_BYTES]
        await self._send(encode_head(request_id, reply, first[:CHUNK_BYTES]))
        for payload in (first[CHUNK_BYTES:], *others):
            await self._send_chunks(request_id, payload)

    async def _send_chunks(self, request_id: int, payload: memoryview) -> None:
        for start in range(0, payload.nbytes, CHUNK_BYTES):
            await self._send(encode_chunk(request_id, payload[start : start + CHUNK_BYTES]))

    async def _send_error(self, request_id: int, error: ConvError) -> None:
        failure = encode_error(error)
        failure.request_id = f"{self._stream_id}.{request_id}"
        await self._send(pb.ServerFrame(request_id=request_id, error=failure).SerializeToString())

    async def _send(self, frame: bytes) -> None:
        async with self._write_lock:
            self._writes += 1
            try:
                await self._write(frame)
            except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError) as error:
                # The client has gone.
                raise asyncio.CancelledError from error


def _time_out(call: Call, seconds: float) -> None:
    call.fail(DeadlineExceededError(f"the request outlasted its timeout of {seconds:g} s"))
