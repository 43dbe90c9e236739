"""A place among the supervisor's processes, which one child at a time fills."""

import math
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from convserve.server.ipc.messages import Failed
from convserve.server.supervisor.child import Child

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.1, 10.0
# A child that lasted this long was healthy, and its end starts no crash loop.
_HEALTHY_SECONDS = 30.0
# A process that is stuck in a driver may never end.
_REAPING_SECONDS = 5.0


class Ending(NamedTuple):
    # One of `metrics.ENDINGS`.
    kind: str
    cause: str


@dataclass(eq=False)
class Exit:
    """A child that has been dismissed or killed, and has not yet been reaped."""

    child: Child
    hung: bool
    was_ready: bool
    # By time.monotonic(). After that it is reported as stuck.
    deadline: float
    # Set once it has been reported.
    ending: Ending | None = None


@dataclass(eq=False)
class Post:
    name: str
    # Its place in `Metrics.pids`.
    index: int
    child: Child | None = None
    exit: Exit | None = None
    ready: bool = False
    # When to fill it, by time.monotonic().
    due: float = 0.0
    failure: Failed | None = None
    _backoff: float = _FIRST_BACKOFF_SECONDS
    _filled: float = 0.0
    _pulse: float = math.nan
    _silent_seconds: float = 0.0

    def fill(self, run: Callable[[socket.socket], object]) -> Child:
        self._filled, self._silent_seconds, self.failure = time.monotonic(), 0.0, None
        self.child = Child(run)
        return self.child

    def tell(self, message: object, descriptor: int | None = None) -> None:
        if self.child:
            self.child.send(message, descriptor)

    def hangs(self, pulse: float, elapsed: float, allowed: float) -> bool:
        self._silent_seconds = self._silent_seconds + elapsed if pulse == self._pulse else 0.0
        self._pulse = pulse
        return self._silent_seconds > allowed

    def vacate(self, child: Child, hung: bool) -> None:
        """Does not wait for the child to exit."""
        if hung:
            child.kill()
        child.dismiss()
        self.exit = Exit(child, hung, self.ready, time.monotonic() + _REAPING_SECONDS)
        self.child, self.ready, self.due = None, False, math.inf

    def ending(self, hung: bool, status: int | None) -> Ending:
        if hung:
            return Ending("hang", f"{self.name} made no progress for {self._silent_seconds:.0f} s")
        if self.failure:
            return Ending("device_fault" if self.failure.device_lost else "failed_start", self.failure.cause)
        if status is None:
            return Ending("crash", f"{self.name} closed its connection to the supervisor")
        if status >= 0:
            return Ending("crash", f"{self.name} ended with status {status}")
        kind = "killed" if -status == signal.SIGKILL else "crash"
        return Ending(kind, f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})")

    def postpone(self) -> float:
        """Returns the seconds until it is filled again."""
        if time.monotonic() - self._filled > _HEALTHY_SECONDS:
            self._backoff = _FIRST_BACKOFF_SECONDS
        seconds, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
        self.due = time.monotonic() + seconds
        return seconds
