"""When the tasks of batch jobs may have the device.

A task cannot be interrupted, so going first is not enough to keep a request quick: it must usually find the device
free. While requests keep coming, jobs' tasks therefore rest for twice as long as they ran.
"""

import math

_REST_FACTOR = 2.0
# After this long with no request, jobs' tasks run back to back.
_QUIET_SECONDS = 2.0
# Rests are taken together up to this length, since the worker cannot sleep for much less.
_SLACK_SECONDS = 0.002
_STARVING_SECONDS = 1.0
# A task that comes this long after the last one counts as a new job's.
_NEW_JOB_SECONDS = 0.5


class JobThrottle:
    def __init__(self) -> None:
        self.last_request = self._rested = self._last_turn = -math.inf

    def seconds_until_turn(self, now: float) -> float:
        return max(min(self._rested, self.last_request + _QUIET_SECONDS) - now, 0.0)

    def is_starving(self, now: float) -> bool:
        """Whether jobs' tasks have waited so long that one goes ahead even of requests."""
        return now - self._last_turn > _STARVING_SECONDS and not self.seconds_until_turn(now)

    def note_waiting(self, now: float) -> None:
        """Notes that a job's task has arrived after a time with none."""
        # The requests from before a job may be the last. If they are not, the next one makes it rest.
        if now > max(self._last_turn + _NEW_JOB_SECONDS, self._rested):
            self.last_request = -math.inf
        self._last_turn = max(self._last_turn, now)

    def note_turn(self, start: float, end: float) -> None:
        since = min(max(self._rested, start - _SLACK_SECONDS), start)
        self._rested, self._last_turn = since + (1 + _REST_FACTOR) * (end - start), end
