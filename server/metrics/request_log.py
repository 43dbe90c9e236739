"""Counts and logs finished requests. Front ends do so for most, and a worker for the direct calls of local clients."""

import logging
from typing import NamedTuple

from convserve.core.errors import CancelledError, ConvError, DeadlineExceededError
from convserve.server.common import logs
from convserve.server.metrics.registry import RequestMetrics

_LOGGED_FAILURES_PER_SECOND = 20
# A client gives up at its deadline by going away, and its clock may be a little ahead.
_DEADLINE_SLACK_SECONDS = 0.05

log = logging.getLogger(__name__)


class RequestName(NamedTuple):
    op: str
    identity: str
    request_id: str
    program: str = ""


class RequestLog:
    def __init__(self, metrics: RequestMetrics) -> None:
        self.metrics = metrics
        self._limiter = logs.RateLimiter(_LOGGED_FAILURES_PER_SECOND)
        self._logs_successes = log.isEnabledFor(logging.DEBUG)

    def succeeded(self, name: RequestName, seconds: float) -> None:
        self.metrics.requests[name.op]["OK"].add(1)
        self.metrics.durations[name.op].observe(seconds)
        if name.program:
            self.metrics.programs.of(name.program).count_request("OK", seconds)
        if self._logs_successes:
            log.debug("request served", extra=_fields(name, seconds))

    def failed(self, name: RequestName, error: ConvError, seconds: float) -> None:
        self.metrics.requests[name.op][error.code].add(1)
        self.metrics.failures[error.reason].add(1)
        self.metrics.durations[name.op].observe(seconds)
        if name.program:
            self.metrics.programs.of(name.program).count_request(error.code, seconds)
        if (skipped := self._limiter.take()) is not None:
            more = {"reason": error.reason, "error": str(error)[:500], "skipped_lines": skipped or None}
            level = logging.ERROR if type(error) is ConvError else logging.INFO
            log.log(level, "request failed", extra=_fields(name, seconds, **more))


def abandonment(seconds_left: float) -> ConvError:
    """The failure of a request whose client has gone, this long before its deadline."""
    if seconds_left < _DEADLINE_SLACK_SECONDS:
        return DeadlineExceededError("its deadline passed")
    return CancelledError("its client has gone")


def _fields(name: RequestName, seconds: float, **more: object) -> dict[str, object]:
    named = {"request_id": name.request_id, "op": name.op, "identity": name.identity, "program": name.program or None}
    return logs.fields(**named, seconds=round(seconds, 6), **more)
