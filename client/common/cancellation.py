"""Lets one thread end the call that another is making, for the asyncio client."""

import threading
from collections.abc import Callable
from typing import Any

from convserve.core.errors import CancelledError

_current = threading.local()


class Scope:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._abort: Callable[[], object] | None = None
        self.cancelled = self._has_touched_arrays = False

    def run(self, work: Callable[[], Any]) -> Any:
        _current.scope = self
        try:
            return work()
        finally:
            _current.scope = None

    def cancel(self) -> bool:
        """Whether the call may use its caller's arrays until it returns, which it will soon do."""
        with self._lock:
            self.cancelled = True
            if self._abort:
                self._abort()
            return self._has_touched_arrays

    def set_abort(self, abort: Callable[[], object] | None) -> None:
        with self._lock:
            if abort and self.cancelled:
                raise CancelledError("the call was cancelled")
            self._abort, self._has_touched_arrays = abort, True


def on_cancel(abort: Callable[[], object] | None) -> None:
    """A transport names what ends its wait before it touches the caller's arrays, and None when it has done."""
    if scope := getattr(_current, "scope", None):
        scope.set_abort(abort)


def pause(seconds: float) -> None:
    """Ends early if the call is cancelled."""
    woken = threading.Event()
    try:
        on_cancel(woken.set)
        woken.wait(seconds)
    finally:
        on_cancel(None)


def can_be_cancelled() -> bool:
    return getattr(_current, "scope", None) is not None


def is_cancelled() -> bool:
    scope: Scope | None = getattr(_current, "scope", None)
    return scope is not None and scope.cancelled
