"""The life of one request on the event loop, whichever RPC carries it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from convserve.core.chunks import Assembler
from convserve.core.errors import ConvError, DeadlineExceededError, InvalidArgumentError, UnavailableError
from convserve.server.executor import Executor
from convserve.server.intake import Intake
from convserve.server.metrics import Metrics
from convserve.server.staging import Staging

_Message = TypeVar("_Message", bound=Message)

log = logging.getLogger(__name__)


def parse(kind: type[_Message], data: bytes) -> _Message:
    """Not left to gRPC, which would report bad bytes as INTERNAL."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


class Desk:
    """What every request shares. Event loop only."""

    def __init__(self, executor: Executor, staging: Staging, metrics: Metrics) -> None:
        self.executor = executor
        self.staging = staging
        self._metrics = metrics
        self._draining = False
        self._active = 0

    @contextmanager
    def attending(self, op: str, time_remaining: Callable[[], float | None] = lambda: None) -> Iterator[None]:
        """Counts and times a request, and lets only ConvError and cancellation out."""
        started, code = time.perf_counter(), "CANCELLED"
        self._active += 1
        try:
            if self._draining:
                raise UnavailableError("the server is stopping")
            yield
            code = "OK"
        except asyncio.CancelledError:
            # gRPC ends a call at its deadline by cancelling it, and the client's clock may be a little ahead.
            remaining = time_remaining()
            if remaining is not None and remaining < 0.05:
                code = DeadlineExceededError.code
            raise
        except ConvError as error:
            code = error.code
            raise
        except Exception as error:
            code = ConvError.code
            log.exception("%s failed", op)
            raise ConvError(f"{op} failed in the server: {error!r}") from error
        finally:
            self._active -= 1
            self._metrics.finished(op, code, time.perf_counter() - started)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits for those in progress."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self._active and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


class Call:
    """A request that carries tensors. It runs when its last byte has arrived, and must be closed."""

    def __init__(self, desk: Desk, kind: str, request: Any, streaming: bool) -> None:
        self._desk = desk
        self._loop = asyncio.get_running_loop()
        self._intake = Intake(kind, request, streaming, desk.staging, desk.executor.device.tensors)
        self._assembler = Assembler(self._intake.incoming)
        self._outcome: asyncio.Future[Any] = self._loop.create_future()
        self._ticket: Future[Any] | None = None
        self.receive(memoryview(b""))

    @property
    def missing_bytes(self) -> int:
        return self._assembler.missing

    def receive(self, chunk: memoryview) -> None:
        if self._outcome.done():
            return
        try:
            self._assembler.pour(chunk)
            if not self._assembler.missing and self._ticket is None:
                self._ticket = self._desk.executor.submit(self._intake.task)
                self._ticket.add_done_callback(self._wake)
        except ConvError as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)
            if self._ticket is not None:
                self._ticket.cancel()

    async def reply(self) -> tuple[Any, list[memoryview]]:
        """The reply, and the bytes to follow it, which stay valid until `close`."""
        outcome = await self._outcome
        if isinstance(outcome, BaseException):
            raise outcome
        return self._intake.reply(outcome)

    def close(self) -> None:
        self._outcome.cancel()
        buffers = self._intake.buffers
        if self._ticket is None:
            self._desk.staging.release(buffers)
        else:
            # A task that has begun keeps its buffers until it ends.
            self._ticket.cancel()
            self._ticket.add_done_callback(lambda _: self._desk.staging.release(buffers))
        # The ticket's callbacks refer back to this call, and the cycle would hold the request's bytes.
        del self._intake, self._ticket

    def _wake(self, ticket: Future[Any]) -> None:
        """Any thread."""
        if not ticket.cancelled():
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._settle, ticket.exception() or ticket.result())

    def _settle(self, outcome: Any) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)
