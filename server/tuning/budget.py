"""The time that one search may take."""

from collections.abc import Callable, Generator

# Stalls may stretch a search by this many budgets, but by no more than this many seconds.
_MOST_FORGIVEN, _MOST_FORGIVEN_SECONDS = 2.0, 1.0


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._seconds = seconds
        self._clock = clock
        self._started = clock()
        self._forgiven = 0.0

    @property
    def spent(self) -> float:
        return self._clock() - self._started - self._forgiven

    def allows(self, seconds: float = 0.0, share: float = 1.0) -> bool:
        return self.spent + seconds < share * self._seconds

    def forgive(self, seconds: float) -> None:
        """For loading a library or a kernel, which happens once, while a poor choice would be kept for good."""
        self._forgiven = min(self._forgiven + max(seconds, 0.0), _MOST_FORGIVEN * self._seconds, _MOST_FORGIVEN_SECONDS)

    def pause(self) -> Generator[None, None, None]:
        """Time spent paused is not charged to the budget."""
        paused = self._clock()
        yield
        self._started += self._clock() - paused
