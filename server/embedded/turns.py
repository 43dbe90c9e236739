"""Lets one thread at a time use the runtimes of this process.

They share one lock, since they share the compiler's expressions and the CPU engine's hold on BLAS's threads.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from convserve.core.errors import ConvError, DeadlineExceededError

_Outcome = TypeVar("_Outcome")

_POLL_SECONDS = 0.001


class _Turns:
    def __init__(self) -> None:
        # Reentrant, so that a finalizer which interrupts a turn finds that out and does not deadlock.
        self._lock = lock = threading.RLock()
        self._is_taken = False
        self._deferred: deque[Callable[[], object]] = deque()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def take(self, work: Callable[..., _Outcome], *arguments: Any) -> _Outcome:
        """Takes a function, since a KeyboardInterrupt can make a context manager that is written in Python leak."""
        with self._lock:
            if self._is_taken:
                raise ConvError("a finalizer or a signal handler has called an embedded client during another call")
            try:
                self._is_taken = True
                while self._deferred:
                    self._deferred.popleft()()
                return work(*arguments)
            finally:
                self._is_taken = False

    def take_or_defer(self, work: Callable[[], object]) -> None:
        """For a release of memory, which a finalizer may ask for."""
        with self._lock:
            self.defer(work)
            if not self._is_taken:
                self.take(lambda: None)

    def defer(self, work: Callable[[], object]) -> None:
        """Has the next turn do it first. This takes no lock."""
        self._deferred.append(work)

    def wait_until_free(self, deadline: float) -> None:
        """Polls, since an interrupt just after `acquire` with a timeout would leave the lock held."""
        while deadline < math.inf and self._is_taken:
            if time.monotonic() > deadline:
                raise DeadlineExceededError("the call outlasted its timeout behind another thread's")
            time.sleep(_POLL_SECONDS)


turns = _Turns()
