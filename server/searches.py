"""The searches in progress: one per key, however many requests wait for it."""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from convserve.server.algo_cache import Entry
from convserve.server.engines.base import DeviceLostError

# Past this, a background search is not queued; a later request asks for it again.
_MOST_QUEUED = 1024


class Waiter(Protocol):
    @property
    def abandoned(self) -> bool: ...

    @property
    def is_batch(self) -> bool: ...

    def resume(self) -> None: ...


class Urgency(IntEnum):
    """By who waits for a search."""

    REQUEST = 0
    BATCH = 1
    NOBODY = 2


@dataclass(eq=False)
class Search:
    key: Hashable
    start: Callable[[], Generator[None, None, Entry]]
    # It stops at the first candidate that passes, so it may overtake the others.
    quick: bool
    # It goes on with nobody waiting: it was asked for in the background, or has begun.
    wanted: bool = False
    steps: Generator[None, None, Entry] | None = None
    waiters: list[Waiter] = field(default_factory=list)
    outcome: Entry | Exception | None = None

    @property
    def urgency(self) -> Urgency:
        return min((Urgency(waiter.is_batch) for waiter in self.waiters), default=Urgency.NOBODY)

    def rewind(self) -> None:
        """Releases its test data; it will start over."""
        if self.steps is not None:
            self.steps.close()
            self.steps = None

    def result(self) -> Entry:
        if isinstance(self.outcome, Entry):
            return self.outcome
        raise self.outcome or RuntimeError("the search has not ended")


class Searches:
    """A search holds its test data until it ends, so they run in turn, not side by side."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Search] = {}

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def join(self, key: Hashable, start: Callable[[], Generator[None, None, Entry]], quick: bool) -> Search:
        if key not in self._by_key:
            self._by_key[key] = Search(key, start, quick)
        return self._by_key[key]

    def queue_for_idle_time(self, key: Hashable, start: Callable[[], Generator[None, None, Entry]]) -> None:
        if len(self._by_key) < _MOST_QUEUED:
            self.join(key, start, quick=False).wanted = True

    def urgency(self) -> Urgency:
        search = self._most_urgent() if self._by_key else None
        return search.urgency if search else Urgency.NOBODY

    def step(self, least: Urgency) -> bool:
        """Takes one step of the most urgent search, if it is at least this urgent."""
        search = self._most_urgent()
        if search is None or search.urgency > least:
            return False
        if search.steps is None:
            self.rewind_unawaited()
            search.steps, search.wanted = search.start(), True
        try:
            next(search.steps)
            return True
        except StopIteration as end:
            search.outcome = end.value
        except DeviceLostError:
            raise
        except Exception as error:
            search.outcome = error
        del self._by_key[search.key]
        for waiter in search.waiters:
            waiter.resume()
        return True

    def rewind_unawaited(self) -> None:
        for search in self._by_key.values():
            if not search.waiters:
                search.rewind()

    def close(self) -> None:
        while self._by_key:
            self._by_key.popitem()[1].rewind()

    def _most_urgent(self) -> Search | None:
        for search in list(self._by_key.values()):
            if search.waiters:
                search.waiters = [waiter for waiter in search.waiters if not waiter.abandoned]
            if not (search.waiters or search.wanted):
                del self._by_key[search.key]
        return min(
            self._by_key.values(),
            key=lambda search: (search.urgency, not search.quick, not search.steps),
            default=None,
        )
