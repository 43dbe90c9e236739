"""What the calls that stream bytes to and from the disk share: threads, numbered frames and the stall limit."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from convserve.core.chunks import decode_frame
from convserve.core.errors import DeadlineExceededError, InvalidArgumentError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.requests.app import AppContext
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import parse


class _Closeable(Protocol):
    def close(self) -> None: ...


_Outcome = TypeVar("_Outcome")
_Opened = TypeVar("_Opened", bound=_Closeable)


async def within_stall_limit(app: AppContext, step: Awaitable[_Outcome]) -> _Outcome:
    seconds = app.config.stall_seconds
    try:
        async with asyncio.timeout(seconds):
            return await step
    except TimeoutError:
        raise DeadlineExceededError(f"no frame moved for the server's stall_seconds limit of {seconds:g} s") from None


async def next_frame(app: AppContext, info: RequestInfo, frames: AsyncIterator[bytes]) -> bytes | None:
    """Returns None at the end. The token is checked again, since the client decides how long a stream takes."""
    data = await within_stall_limit(app, anext(frames, None))
    app.auth.confirm(info.caller)
    return data


class DiskThreads:
    """Runs blocking work on threads, so that other requests do not wait for the disk."""

    def __init__(self, name: str, count: int, errors: Callable[[], AbstractContextManager[None]]) -> None:
        """The work runs inside `errors`, which turns its failures into those that a client is sent."""
        self._threads = ThreadPoolExecutor(count, name)
        self._errors = errors

    def run(self, work: Callable[..., _Outcome], *arguments: Any) -> "asyncio.Future[_Outcome]":
        def guarded() -> _Outcome:
            with self._errors():
                return work(*arguments)

        return asyncio.get_running_loop().run_in_executor(self._threads, guarded)

    async def open(self, make: Callable[[], _Opened]) -> _Opened:
        """If the call is cancelled meanwhile, what `make` returns is closed."""
        opening = self.run(make)
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(lambda done: done.exception() or self.run(done.result().close))
            raise


async def receive_chunks(
    app: AppContext,
    info: RequestInfo,
    frames: AsyncIterator[bytes],
    write: Callable[[memoryview], "asyncio.Future[None]"],
) -> None:
    """Receives the frames from the second on. Each chunk is written while the next arrives."""
    writing = None
    try:
        for number in itertools.count(2):
            data = await next_frame(app, info, frames)
            if writing:
                await writing
            if data is None:
                return
            writing = write(_chunk_in(data, number))
    finally:
        if writing:
            writing.cancel()


def _chunk_in(data: bytes, number: int) -> memoryview:
    decoded = decode_frame(data)
    if not decoded:
        # A ProgramFrame has its number and its chunk in the same fields.
        frame = parse(pb.SubmitFrame, data)
        decoded = frame.number, None if frame.HasField("chunk") else b"", memoryview(frame.chunk)
    if decoded[0] != number or decoded[1] is not None:
        raise InvalidArgumentError(f"frame {number} must have that number, and a chunk")
    return decoded[2]
