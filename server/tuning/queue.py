"""The searches in progress: one per key, however many requests wait for it.

The scheduler consults this between any two requests, so no operation here grows with the number of searches.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from convserve.server.algo_cache import TuningResult
from convserve.server.engines.base import DeviceLostError

# Past this, a background search is not queued; a later request asks for it again.
_MAX_QUEUED = 1024


# A search for an algorithm returns its result. The check of a generated kernel also runs as one, and returns None.
Steps = Generator[None, None, TuningResult | None]


class Waiter(Protocol):
    @property
    def owner(self) -> str: ...

    @property
    def priority(self) -> "Priority": ...

    def resume(self) -> None: ...


class Priority(IntEnum):
    """A search's priority depends on who waits for it."""

    REQUEST = 0
    JOB = 1
    # Preparing a program for calls that have yet to come.
    WARMING = 2
    BACKGROUND = 3


@dataclass(eq=False)
class Search:
    key: Hashable
    start: Callable[[], Steps]
    # A quick search stops at the first candidate that passes, so it may overtake the others.
    quick: bool
    # Whether the search goes on when nobody waits for it: it was queued in the background, or has started.
    runs_unawaited: bool = False
    steps: Steps | None = None
    steps_taken: int = 0
    # An ordered set.
    waiters: dict[Waiter, None] = field(default_factory=dict)
    has_ended: bool = False
    outcome: TuningResult | Exception | None = None

    def raise_if_failed(self) -> None:
        if isinstance(self.outcome, Exception):
            raise self.outcome

    def result(self) -> TuningResult:
        if isinstance(self.outcome, TuningResult):
            return self.outcome
        raise self.outcome or RuntimeError("the search has not ended")


class _FairQueue:
    """Identities take turns, one search each. An identity's own searches go in order of arrival."""

    def __init__(self) -> None:
        # How many times each identity has added each search.
        self._by_owner: OrderedDict[str, OrderedDict[Search, int]] = OrderedDict()
        self._counts: Counter[Search] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def __contains__(self, search: Search) -> bool:
        return search in self._counts

    def first(self) -> Search:
        return next(iter(next(iter(self._by_owner.values()))))

    def has_other_than(self, owner: str) -> bool:
        return any(each != owner for each in self._by_owner)

    def add(self, search: Search, owner: str = "") -> None:
        searches = self._by_owner.setdefault(owner, OrderedDict())
        searches[search] = searches.get(search, 0) + 1
        self._counts[search] += 1

    def remove(self, search: Search, owner: str = "") -> None:
        searches = self._by_owner[owner]
        for counts in (searches, self._counts):
            counts[search] -= 1
            if not counts[search]:
                del counts[search]
        if not searches:
            del self._by_owner[owner]
        elif search.steps_taken and search not in searches:
            # A search that was abandoned halfway has used the turn too.
            self._by_owner.move_to_end(owner)


class SearchQueue:
    """A search holds its test data until it ends, so they run in turn, not side by side."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Search] = {}
        # By priority. A search is in the queue of each of its waiters, and in BACKGROUND's if it runs unawaited.
        self._quick = [_FairQueue() for _ in Priority]
        self._full = [_FairQueue() for _ in Priority]
        # The searches that hold test data: at most one from each queue.
        self._started: list[Search] = []
        # By priority, the steps that full searches may take ahead of quick ones.
        self._owed_steps = [0 for _ in Priority]

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def join(self, key: Hashable, start: Callable[[], Steps], quick: bool) -> Search:
        """Finds or makes the search for this key. The caller must then wait for it."""
        search = self._by_key.get(key)
        if search is None:
            search = self._by_key[key] = Search(key, start, quick)
        return search

    def add_background(self, key: Hashable, start: Callable[[], Steps]) -> None:
        if len(self._by_key) < _MAX_QUEUED:
            self._keep_running(self.join(key, start, quick=False))

    def add_waiter(self, search: Search, waiter: Waiter) -> None:
        # A search is dropped with its last waiter, though another may have been about to wait for it.
        self._by_key.setdefault(search.key, search)
        search.waiters[waiter] = None
        self._queue(search, waiter.priority).add(search, waiter.owner)

    def remove_waiter(self, search: Search, waiter: Waiter) -> None:
        del search.waiters[waiter]
        self._queue(search, waiter.priority).remove(search, waiter.owner)
        if not (search.waiters or search.runs_unawaited):
            self._forget(search)

    def priority(self) -> Priority:
        """That of the most urgent search that a request or a job waits for, and else BACKGROUND."""
        if self._by_key:
            for priority in (Priority.REQUEST, Priority.JOB):
                if self.has(priority):
                    return priority
        return Priority.BACKGROUND

    def has(self, priority: Priority) -> bool:
        return bool(self._by_key and (self._quick[priority] or self._full[priority]))

    def step(self, priority: Priority) -> bool:
        """Takes one step of the first search of that priority. Returns whether there was one."""
        if not (queue := self._next_queue(priority)):
            return False
        search = next((each for each in self._started if each in queue), None) or queue.first()
        if search.steps is None:
            for unawaited in [each for each in self._started if not each.waiters]:
                self._release(unawaited)
            search.steps = search.start()
            self._started.append(search)
            self._keep_running(search)
        search.steps_taken += 1
        try:
            next(search.steps)
            return True
        except StopIteration as end:
            search.outcome = end.value
        except DeviceLostError:
            raise
        except Exception as error:
            search.outcome = error
        search.has_ended = True
        if search.quick and any(self._full[priority].has_other_than(waiter.owner) for waiter in search.waiters):
            # Otherwise one identity's stream of quick searches would hold up another's full one for good.
            self._owed_steps[priority] = search.steps_taken
        self._finish(search)
        return True

    def reset_background(self) -> bool:
        """Frees the test data of the searches that no request or job waits for, and returns whether there was any.

        They will start over.
        """
        unneeded = [each for each in self._started if all(waiter.priority > Priority.JOB for waiter in each.waiters)]
        for search in unneeded:
            self._release(search)
        return bool(unneeded)

    def close(self) -> None:
        for search in list(self._started):
            self._release(search)

    def _queue(self, search: Search, priority: Priority) -> _FairQueue:
        return (self._quick if search.quick else self._full)[priority]

    def _next_queue(self, priority: Priority) -> _FairQueue:
        quick, full = self._quick[priority], self._full[priority]
        if full and self._owed_steps[priority]:
            self._owed_steps[priority] -= 1
            return full
        self._owed_steps[priority] = 0
        return quick or full

    def _keep_running(self, search: Search) -> None:
        if not search.runs_unawaited:
            search.runs_unawaited = True
            self._queue(search, Priority.BACKGROUND).add(search)

    def _release(self, search: Search) -> None:
        self._started.remove(search)
        steps, search.steps = search.steps, None
        if steps is not None:
            steps.close()

    def _finish(self, search: Search) -> None:
        for waiter in list(search.waiters):
            self.remove_waiter(search, waiter)
            waiter.resume()
        self._release(search)
        self._queue(search, Priority.BACKGROUND).remove(search)
        self._forget(search)

    def _forget(self, search: Search) -> None:
        if self._by_key.get(search.key) is search:
            del self._by_key[search.key]
