"""Keeps the main thread out of gRPC, where a KeyboardInterrupt can leave the channel's lock held for good."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

_Outcome = TypeVar("_Outcome")
_Job = tuple[Callable[[], Any], "queue.SimpleQueue[tuple[Any, Exception | None]]"]

# The inboxes of the helper threads that are waiting for work.
_idle: list[queue.SimpleQueue[_Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def uninterrupted(work: Callable[[], Any]) -> Any:
    """The wait for `work` can be interrupted; the work then runs to its end, unheeded."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    return Background(work).result()


class Background(Generic[_Outcome]):
    """Work on a helper thread, whose result is taken once."""

    def __init__(self, work: Callable[[], _Outcome]) -> None:
        self._outbox: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            try:
                threading.Thread(target=_help, args=(inbox,), name="convserve-calls", daemon=True).start()
            except RuntimeError:
                # Python starts no thread while it exits.
                self._outbox.put((work(), None))
                return
        inbox.put((work, self._outbox))

    def result(self) -> _Outcome:
        result, failure = self._outbox.get()
        if failure is not None:
            raise failure
        return cast(_Outcome, result)


def _help(inbox: "queue.SimpleQueue[_Job]") -> None:
    while True:
        _do(inbox, *inbox.get())


def _do(inbox: "queue.SimpleQueue[_Job]", work: Callable[[], Any], outbox: Any) -> None:
    outcome: tuple[Any, Exception | None]
    try:
        outcome = work(), None
    except Exception as error:
        outcome = None, error
    _idle.append(inbox)
    outbox.put(outcome)
