"""A slot holds one of the supervisor's children at a time, with its restart back-off and hang detection."""

import math
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from convserve.server.ipc.supervisor_protocol import Failed
from convserve.server.supervisor.child import ChildProcess

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 10.0
# A child that lasted this long was healthy, and its end starts no crash loop.
_HEALTHY_SECONDS = 30.0
# A process that is stuck in a driver may never end.
_REAPING_SECONDS = 5.0


class ExitReason(NamedTuple):
    # One of `EXIT_KINDS` in the metrics registry.
    kind: str
    cause: str


@dataclass(eq=False)
class PendingExit:
    """A child that has been disconnected or killed, and has not yet been reaped."""

    child: ChildProcess
    hung: bool
    was_ready: bool
    # By time.monotonic(). After that it is reported as stuck.
    deadline: float
    # Set once it has been reported.
    reason: ExitReason | None = None


@dataclass(eq=False)
class ProcessSlot:
    name: str
    # Its place in `ServerMetrics.pids`.
    index: int
    child: ChildProcess | None = None
    exit: PendingExit | None = None
    ready: bool = False
    # When to start the next child, by time.monotonic().
    start_at: float = 0.0
    failure: Failed | None = None
    _backoff: float = _FIRST_BACKOFF_SECONDS
    _started_at: float = 0.0
    _beat: float = math.nan
    _silent_seconds: float = 0.0

    def start(self, run: Callable[[socket.socket], object]) -> ChildProcess:
        self._started_at, self._silent_seconds, self.failure = time.monotonic(), 0.0, None
        self.child = ChildProcess(run)
        return self.child

    def send(self, message: object, descriptor: int | None = None) -> None:
        if self.child:
            self.child.send(message, descriptor)

    def is_hung(self, beat: float, elapsed: float, allowed: float) -> bool:
        self._silent_seconds = self._silent_seconds + elapsed if beat == self._beat else 0.0
        self._beat = beat
        return self._silent_seconds > allowed

    def stop(self, child: ChildProcess, hung: bool) -> None:
        """Does not wait for the child to exit."""
        if hung:
            child.kill()
        child.disconnect()
        self.exit = PendingExit(child, hung, self.ready, time.monotonic() + _REAPING_SECONDS)
        self.child, self.ready, self.start_at = None, False, math.inf

    def exit_reason(self, hung: bool, status: int | None) -> ExitReason:
        if hung:
            return ExitReason("hang", f"{self.name} made no progress for {self._silent_seconds:.0f} s")
        if self.failure:
            return ExitReason("device_fault" if self.failure.device_lost else "failed_start", self.failure.cause)
        if status is None:
            return ExitReason("crash", f"{self.name} closed its connection to the supervisor")
        if status >= 0:
            return ExitReason("crash", f"{self.name} ended with status {status}")
        kind = "killed" if -status == signal.SIGKILL else "crash"
        return ExitReason(kind, f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})")

    def schedule_restart(self) -> float:
        """Returns the seconds until the next start."""
        if time.monotonic() - self._started_at > _HEALTHY_SECONDS:
            self._backoff = _FIRST_BACKOFF_SECONDS
        seconds, self._backoff = self._backoff, min(2 * self._backoff, _MAX_BACKOFF_SECONDS)
        self.start_at = time.monotonic() + seconds
        return seconds
