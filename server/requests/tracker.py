"""Counts, times and logs requests, and waits for them when the server drains."""

import asyncio
import itertools
import logging
import math
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    UnavailableError,
)
from convserve.core.messages import REQUEST_ID_KEY
from convserve.server.common import logs
from convserve.server.common.config import Config
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.requests.auth import Authenticator, Caller
from convserve.server.requests.busy_poll import BusyPoller

_USABLE_REQUEST_ID = re.compile(r"[\w.:/-]{1,64}", re.ASCII)
_LOGGED_FAILURES_PER_SECOND = 20
_STOPPING = "the server is stopping"

log = logging.getLogger(__name__)


class RequestInfo(NamedTuple):
    """Who asks for what, and by when. Every RPC has one."""

    op: str
    caller: Caller
    request_id: str
    # By time.monotonic().
    deadline: float = math.inf
    is_job: bool = False


class Stream(Protocol):
    def check_stalls(self) -> None: ...

    def check_token(self) -> None: ...

    def end(self, error: ConvError) -> None: ...


class RequestTracker:
    def __init__(self, config: Config, metrics: ServerMetrics, auth: Authenticator) -> None:
        self.streams: set[Stream] = set()
        self.is_draining = False
        self._drain_seconds = config.drain_seconds
        self._metrics = metrics
        self._auth = auth
        self._poller = BusyPoller(config.spin_seconds or 0)
        self._active = 0
        self._id_prefix = secrets.token_hex(4)
        self._id_numbers = itertools.count(1)
        self._log_limiter = logs.RateLimiter(_LOGGED_FAILURES_PER_SECOND)
        self._logs_successes = log.isEnabledFor(logging.DEBUG)

    def new_request_id(self, metadata: Any = None) -> str:
        """Returns the client's own id if it sent one that is fit for a log, and else a new one."""
        for key, value in metadata or ():
            if key == REQUEST_ID_KEY and _USABLE_REQUEST_ID.fullmatch(value):
                return str(value)
        return f"{self._id_prefix}-{next(self._id_numbers)}"

    @contextmanager
    def track(self, info: RequestInfo) -> Iterator[None]:
        """Counts, times and logs a request, and lets only ConvError and cancellation out."""
        started = time.perf_counter()
        self._active += 1
        self._poller.extend()
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            # gRPC ends a call at its deadline by cancelling it, and the client's clock may be a little ahead.
            is_late = info.deadline - time.monotonic() < 0.05
            failure: ConvError = (
                DeadlineExceededError("its deadline passed") if is_late else CancelledError("its client has gone")
            )
            self.record_failure(info, failure, time.perf_counter() - started)
            raise
        except ConvError as error:
            self.record_failure(info, error, time.perf_counter() - started)
            raise
        except Exception as error:
            log.exception("%s failed", info.op, extra=logs.fields(request_id=info.request_id))
            failure = ConvError(f"{info.op} failed in the server: {error!r}")
            self.record_failure(info, failure, time.perf_counter() - started)
            raise failure from error
        else:
            seconds = time.perf_counter() - started
            self._metrics.requests[info.op]["OK"].add(1)
            self._metrics.durations[info.op].observe(seconds)
            if self._logs_successes:
                log.debug("request served", extra=_fields(info, seconds))
        finally:
            self._active -= 1
            self._poller.extend()

    def admit(self, info: RequestInfo) -> None:
        """Refuses a request if the server is draining or its token is withdrawn. Called first inside `track`."""
        if self.is_draining:
            raise UnavailableError(_STOPPING)
        self._auth.confirm(info.caller)

    def record_failure(self, info: RequestInfo, error: ConvError, seconds: float = 0.0) -> None:
        self._metrics.requests[info.op][error.code].add(1)
        self._metrics.failures[error.reason].add(1)
        self._metrics.durations[info.op].observe(seconds)
        if (skipped := self._log_limiter.take()) is not None:
            more = {"reason": error.reason, "error": str(error)[:500], "skipped_lines": skipped or None}
            level = logging.ERROR if type(error) is ConvError else logging.INFO
            log.log(level, "request failed", extra=_fields(info, seconds, **more))

    async def drain(self) -> None:
        """Refuses new requests, waits for those in progress, and ends the streams."""
        self.is_draining = True
        deadline = time.monotonic() + self._drain_seconds
        while self._active and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for stream in list(self.streams):
            stream.end(UnavailableError(_STOPPING))


def _fields(info: RequestInfo, seconds: float, **more: object) -> dict[str, object]:
    named = {"request_id": info.request_id, "op": info.op, "identity": info.caller.identity}
    return logs.fields(**named, seconds=round(seconds, 6), **more)
