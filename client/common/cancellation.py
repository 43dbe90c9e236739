"""Lets one thread end the call that another is making, for the asyncio client."""

import threading
from collections.abc import Callable
from typing import Any

from convserve.core.errors import CancelledError

_current = threading.local()


class CancelScope:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._abort: Callable[[], object] | None = None
        self.cancelled = self._has_used_arrays = False

    def run(self, work: Callable[[], Any]) -> Any:
        _current.scope = self
        try:
            return work()
        finally:
            _current.scope = None

    def cancel(self) -> bool:
        """Returns whether the call may still be using its caller's arrays. If so, it will return soon."""
        with self._lock:
            self.cancelled = True
            if self._abort:
                self._abort()
            return self._has_used_arrays

    def set_abort(self, abort: Callable[[], object] | None) -> None:
        with self._lock:
            if abort and self.cancelled:
                raise CancelledError("the call was cancelled")
            self._abort, self._has_used_arrays = abort, True


def on_cancel(abort: Callable[[], object] | None) -> None:
    """Sets what aborts this thread's wait. Set it before using the caller's arrays, and set None afterwards."""
    if scope := getattr(_current, "scope", None):
        scope.set_abort(abort)


def cancellable_sleep(seconds: float) -> None:
    woken = threading.Event()
    try:
        on_cancel(woken.set)
        woken.wait(seconds)
    finally:
        on_cancel(None)


def current_scope() -> CancelScope | None:
    """None unless this thread's call can be cancelled."""
    return getattr(_current, "scope", None)
