"""What every request of one front end shares."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from convserve.core.errors import ConvError, DeadlineExceededError, InvalidArgumentError, UnavailableError
from convserve.server import host
from convserve.server.arena import Arena
from convserve.server.config import Config
from convserve.server.frontend.link import Link
from convserve.server.frontend.spinner import Spinner
from convserve.server.frontend.staging import Staging
from convserve.server.metrics import Metrics
from convserve.server.regions import CAN_SEAL
from convserve.server.tasks import Open

_Message = TypeVar("_Message", bound=Message)

log = logging.getLogger(__name__)


def parse(kind: type[_Message], data: bytes) -> _Message:
    """Not left to gRPC, which would report bad bytes as INTERNAL."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


class Desk:
    def __init__(self, config: Config, facts: Open, link: Link, arena: Arena, metrics: Metrics) -> None:
        self.config = config
        self.facts = facts
        self.link = link
        self.metrics = metrics
        inflight_bytes = host.memory_bytes() // 2 if config.inflight_bytes is None else config.inflight_bytes
        self.staging = Staging(arena, link, metrics.inflight_bytes, inflight_bytes)
        shared_bytes = host.memory_bytes() // 4 if config.shared_bytes is None else config.shared_bytes
        self.shared_limit = shared_bytes if CAN_SEAL else 0
        self._spinner = Spinner(config.spin_seconds or 0)
        self._refusal: str | None = None
        self._active = 0

    @contextmanager
    def attending(self, op: str, time_remaining: Callable[[], float | None] = lambda: None) -> Iterator[None]:
        """Counts and times a request, and lets only ConvError and cancellation out."""
        started, code = time.perf_counter(), "CANCELLED"
        self._active += 1
        self._spinner.extend()
        try:
            if self._refusal:
                raise UnavailableError(self._refusal)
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
            self._spinner.extend()
            self.metrics.requests.finished(op, code, time.perf_counter() - started)

    async def drain(self, why: str, seconds: float) -> None:
        """Refuses new requests, and waits for those in progress."""
        self._refusal = why
        deadline = time.monotonic() + seconds
        while self._active and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
