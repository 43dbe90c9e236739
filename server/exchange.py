"""One Exchange stream: many requests, each with its own deadline, cancellation and error."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from typing import Any

import grpc

from convserve.core.chunks import CHUNK_BYTES, decode_chunk, encode_chunk
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    OverloadedError,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.calls import Call, Desk, parse

_MOST_OPEN_REQUESTS = 1024


class Exchange:
    def __init__(self, desk: Desk, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._desk = desk
        self._write = write
        self._write_lock = asyncio.Lock()
        self._answers: dict[int, asyncio.Task[None]] = {}
        self._calls: dict[int, Call] = {}

    async def run(self, frames: AsyncIterator[bytes]) -> None:
        """Raises only for a fault that belongs to no one request."""
        try:
            async for frame in frames:
                await self._receive(frame)
            for call in self._calls.values():
                if call.missing_bytes:
                    call.fail(
                        InvalidArgumentError(
                            f"the stream ended {call.missing_bytes} bytes short of the chunked tensors"
                        )
                    )
            await asyncio.gather(*self._answers.values())
        finally:
            for answer in self._answers.values():
                answer.cancel()

    async def _receive(self, data: bytes) -> None:
        if chunk := decode_chunk(data):
            if call := self._calls.get(chunk[0]):
                call.receive(chunk[1])
            return
        frame = parse(pb.ClientFrame, data)
        content = frame.WhichOneof("content")
        if content is None:
            raise InvalidArgumentError("a frame has none of request, chunk and cancel")
        if content == "request":
            await self._start(frame.request_id, frame.request)
        elif call := self._calls.get(frame.request_id):
            if content == "chunk":
                call.receive(memoryview(frame.chunk))
            else:
                call.fail(CancelledError("the client cancelled the request"))

    async def _start(self, request_id: int, request: pb.Request) -> None:
        if request_id in self._answers:
            raise InvalidArgumentError(f"request_id {request_id} is already in use on this stream")
        if len(self._answers) >= _MOST_OPEN_REQUESTS:
            await self._send_error(
                request_id, OverloadedError(f"a stream may have {_MOST_OPEN_REQUESTS} requests open")
            )
            return
        self._answers[request_id] = asyncio.create_task(self._answer(request_id, request))
        # The task's first step registers the call, which its chunks must find.
        await asyncio.sleep(0)

    async def _answer(self, request_id: int, request: pb.Request) -> None:
        kind = request.WhichOneof("call")
        try:
            try:
                with self._desk.attending(kind or "unknown"), closing(self._open(kind, request)) as call:
                    reply, outgoing = await self._await_reply(request_id, call, request.timeout_seconds)
                    await self._send_reply(request_id, reply, outgoing)
            except ConvError as error:
                await self._send_error(request_id, error)
        except asyncio.CancelledError:
            pass
        finally:
            del self._answers[request_id]

    def _open(self, kind: str | None, request: pb.Request) -> Call:
        if kind is None:
            raise InvalidArgumentError("the request names no call that this server knows")
        if not request.timeout_seconds >= 0:
            raise InvalidArgumentError(f"timeout_seconds is {request.timeout_seconds}; use 0 or more")
        return Call(self._desk, kind, getattr(request, kind), streaming=True)

    async def _await_reply(self, request_id: int, call: Call, seconds: float) -> tuple[Any, list[memoryview]]:
        self._calls[request_id] = call
        try:
            async with asyncio.timeout(seconds or None):
                return await call.reply()
        except TimeoutError:
            raise DeadlineExceededError(f"the request outlasted its timeout of {seconds:g} s") from None
        finally:
            del self._calls[request_id]

    async def _send_reply(self, request_id: int, reply: Any, outgoing: list[memoryview]) -> None:
        result = pb.Reply(backward=reply) if isinstance(reply, pb.BackwardReply) else pb.Reply(tensor=reply)
        await self._send(pb.ServerFrame(request_id=request_id, reply=result).SerializeToString())
        for payload in outgoing:
            for start in range(0, payload.nbytes, CHUNK_BYTES):
                await self._send(encode_chunk(request_id, payload[start : start + CHUNK_BYTES]))

    async def _send_error(self, request_id: int, error: ConvError) -> None:
        failure = pb.Error(code=grpc.StatusCode[error.code].value[0], reason=error.reason, message=str(error))
        await self._send(pb.ServerFrame(request_id=request_id, error=failure).SerializeToString())

    async def _send(self, frame: bytes) -> None:
        async with self._write_lock:
            try:
                await self._write(frame)
            except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError) as error:
                # The client has gone.
                raise asyncio.CancelledError from error
