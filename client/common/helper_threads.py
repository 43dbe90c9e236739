"""Keeps the main thread out of gRPC, where a KeyboardInterrupt can leave the channel's lock held for good."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar, cast

_Result = TypeVar("_Result")
_Outbox = SimpleQueue[tuple[Any, Exception | None]]
_Inbox = SimpleQueue[tuple[Callable[[], Any], _Outbox]]

# The inboxes of the helper threads that are waiting for work.
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def off_main_thread(work: Callable[[], _Result]) -> _Result:
    """An interrupt ends only the wait. `work` then runs to its end, and its result is dropped."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    return BackgroundTask(work).result()


class BackgroundTask(Generic[_Result]):
    """Runs `work` on a helper thread. Its result can be taken once."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._outbox: _Outbox = SimpleQueue()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            try:
                threading.Thread(target=_serve, args=(inbox,), name="convserve-calls", daemon=True).start()
            except RuntimeError:
                # Python starts no thread while it exits.
                self._outbox.put((work(), None))
                return
        inbox.put((work, self._outbox))

    def result(self) -> _Result:
        result, failure = self._outbox.get()
        if failure is not None:
            raise failure
        return cast(_Result, result)


def _serve(inbox: _Inbox) -> None:
    while True:
        _run_one(inbox, *inbox.get())


def _run_one(inbox: _Inbox, work: Callable[[], Any], outbox: _Outbox) -> None:
    """A function of its own, so that an idle thread holds no reference to its last work or result."""
    try:
        result, failure = work(), None
    except Exception as error:
        result, failure = None, error
    _idle.append(inbox)
    outbox.put((result, failure))
