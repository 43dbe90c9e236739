"""The time that one search may take."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

# Loading may stretch a search by this many budgets, but by no more than this many seconds.
_MAX_EXCLUDED_BUDGETS, _MAX_EXCLUDED_SECONDS = 2.0, 1.0


class TimeBudget:
    def __init__(self, seconds: float, clock: Callable[[], float], waiting_seconds: float = 0.0) -> None:
        """Waiting for a compiler is free for `waiting_seconds`."""
        self._waiting_seconds = waiting_seconds
        self._seconds = seconds
        self._clock = clock
        self._started = clock()
        self._excluded = 0.0

    @property
    def spent(self) -> float:
        return self._clock() - self._started - self._excluded

    def allows(self, seconds: float = 0.0, share: float = 1.0) -> bool:
        return self.spent + seconds < share * self._seconds

    def exclude(self, seconds: float) -> None:
        """Takes one-off loading of a library or kernel off the clock, since a poor choice would be kept for good."""
        self._excluded = min(
            self._excluded + max(seconds, 0.0), _MAX_EXCLUDED_BUDGETS * self._seconds, _MAX_EXCLUDED_SECONDS
        )

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = self._clock()
        yield
        free = min(self._clock() - began, self._waiting_seconds)
        self._waiting_seconds -= free
        self._started += free

    def pause(self) -> Generator[None, None, None]:
        """Time spent paused is not charged to the budget."""
        paused = self._clock()
        yield
        self._started += self._clock() - paused
