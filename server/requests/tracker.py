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
from dataclasses import dataclass
from typing import Any, Protocol

from convserve.core.errors import ConvError, UnavailableError
from convserve.core.messages import REQUEST_ID_KEY
from convserve.server.common import logs
from convserve.server.common.config import Config
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.metrics.request_log import RequestLog, RequestName, abandonment
from convserve.server.requests.auth import Authenticator, Caller
from convserve.server.requests.busy_poll import BusyPoller

_USABLE_REQUEST_ID = re.compile(r"[\w.:/-]{1,64}", re.ASCII)
_STOPPING = "the server is stopping"

log = logging.getLogger(__name__)


@dataclass(slots=True)
class RequestInfo:
    """Who asks for what, and by when. Every RPC has one."""

    op: str
    caller: Caller
    request_id: str
    # By time.monotonic().
    deadline: float = math.inf
    is_job: bool = False
    transport: str = "grpc"
    # Set once the request has been found to call a stored program.
    program: str = ""

    @property
    def name(self) -> RequestName:
        return RequestName(self.op, self.caller.identity, self.request_id, self.program)


class Stream(Protocol):
    # Whether a call that the tracker does not see may be in progress.
    has_untracked_call: bool

    def stop_direct_calls(self) -> None: ...

    def check_stalls(self) -> None: ...

    def check_token(self) -> None: ...

    def end(self, error: ConvError) -> None: ...


class RequestTracker:
    def __init__(self, config: Config, metrics: ServerMetrics, auth: Authenticator) -> None:
        self.streams: set[Stream] = set()
        self.is_draining = False
        self._drain_seconds = config.drain_seconds
        self.requests = RequestLog(metrics)
        self._auth = auth
        self._poller = BusyPoller(config.spin_seconds or 0)
        self._active = 0
        self._id_prefix = secrets.token_hex(4)
        self._id_numbers = itertools.count(1)
        self._spins = bool(config.spin_seconds)
        # A loop that polls would keep the interpreter from the threads of TCP lanes.
        self.stop_spinning = self._poller.stop

    @property
    def lanes_may_spin(self) -> bool:
        return self._spins and not self._active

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
        spin = self.stop_spinning if info.transport == "tcp" else self._poller.extend
        spin()
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            self.record_failure(info, abandonment(info.deadline - time.monotonic()), time.perf_counter() - started)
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
            self.requests.succeeded(info.name, time.perf_counter() - started)
        finally:
            self._active -= 1
            spin()

    def admit(self, info: RequestInfo) -> None:
        """Refuses a request if the server is draining or its token is withdrawn. Called first inside `track`."""
        if self.is_draining:
            raise UnavailableError(_STOPPING)
        self._auth.confirm(info.caller)

    def would_admit(self, caller: Caller) -> bool:
        return not self.is_draining and self._auth.knows(caller)

    def record_failure(self, info: RequestInfo, error: ConvError, seconds: float = 0.0) -> None:
        self.requests.failed(info.name, error, seconds)

    async def drain(self) -> None:
        """Refuses new requests, waits for those in progress, and ends the streams."""
        self.is_draining = True
        deadline = time.monotonic() + self._drain_seconds
        for stream in list(self.streams):
            stream.stop_direct_calls()
        while (self._active or any(each.has_untracked_call for each in self.streams)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for stream in list(self.streams):
            stream.end(UnavailableError(_STOPPING))
