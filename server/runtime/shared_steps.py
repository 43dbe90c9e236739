"""Work in steps that several tasks may need at once. Each takes steps for all, at its own priority."""

import time
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from convserve.server.engines.base import DeviceLostError
from convserve.server.tuning.queue import Search

_Outcome = TypeVar("_Outcome")
# Yields a search that it must wait for, or None to let other tasks run.
Steps = Generator[Search | None, None, _Outcome]

# Steps can take microseconds, so they are taken together up to this long.
_TURN_SECONDS = 0.001


@dataclass
class _Work:
    start: Callable[[], Steps[Any]]
    steps: Steps[Any] | None = None
    awaited: Search | None = None
    tasks: int = 0
    has_ended: bool = False
    result: Any = None
    error: Exception | None = None

    def take_turn(self) -> None:
        self.steps = self.steps or self.start()
        until = time.monotonic() + _TURN_SECONDS
        try:
            self.awaited = next(self.steps)
            while not self.awaited and time.monotonic() < until:
                self.awaited = next(self.steps)
        except StopIteration as end:
            self.has_ended, self.result = True, end.value
        except DeviceLostError:
            raise
        except Exception as error:
            self.has_ended, self.error = True, error

    def reset(self) -> None:
        steps, self.steps, self.awaited = self.steps, None, None
        if steps:
            steps.close()


class SharedSteps:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Work] = {}

    def run(self, key: Hashable, start: Callable[[], Steps[_Outcome]]) -> Steps[_Outcome]:
        """Joins the work with this key, or starts it. It is abandoned with the last task that needs it."""
        work = self._by_key.setdefault(key, _Work(start))
        work.tasks += 1
        try:
            while not work.has_ended:
                if not work.awaited or work.awaited.has_ended:
                    work.take_turn()
                if not work.has_ended:
                    yield work.awaited
        finally:
            work.tasks -= 1
            if (work.has_ended or not work.tasks) and self._by_key.get(key) is work:
                del self._by_key[key]
                work.reset()
        if work.error:
            raise work.error
        return cast(_Outcome, work.result)

    def reset_all(self) -> None:
        """Frees what the work in progress holds. It will start over."""
        for work in list(self._by_key.values()):
            work.reset()
