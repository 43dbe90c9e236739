"""Holds Ctrl-C back until the runtime's state is whole, since a KeyboardInterrupt can come between any two lines."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

_Outcome = TypeVar("_Outcome")

# The program's own handler with its arguments, for an interrupt that has come. Only the main thread gets any.
_pending: list[Callable[[], object]] = []


def hold_during(work: Callable[..., _Outcome], *arguments: Any) -> _Outcome:
    """A second interrupt is not held, so that a long kernel on the CPU can still be stopped."""
    if not (_is_main_thread() and callable(handler := signal.getsignal(signal.SIGINT))):
        return work(*arguments)

    def hold(*details: Any) -> None:
        deliver()
        _pending.append(partial(handler, *details))

    try:
        signal.signal(signal.SIGINT, hold)
        return work(*arguments)
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


def deliver() -> None:
    """For a point at which the work may end."""
    if _pending and _is_main_thread():
        _pending.pop()()


def _is_main_thread() -> bool:
    # `current_thread` would register a native thread, such as autograd's, as one of Python's for good.
    return threading.get_ident() == threading.main_thread().ident
