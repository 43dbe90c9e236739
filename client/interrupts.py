"""Keeps the main thread out of gRPC, where a KeyboardInterrupt can leave the channel's lock held for good."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

_Job = tuple[Callable[[], Any], "queue.SimpleQueue[tuple[Any, Exception | None]]"]

# The inboxes of the helper threads that are waiting for work.
_idle: list[queue.SimpleQueue[_Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def uninterrupted(work: Callable[[], Any]) -> Any:
    """The wait for `work` can be interrupted; the work then runs to its end, unheeded."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    if _idle:
        inbox = _idle.pop()
    else:
        inbox = queue.SimpleQueue()
        try:
            threading.Thread(target=_help, args=(inbox,), name="convserve-calls", daemon=True).start()
        except RuntimeError:
            # Python starts no thread while it exits.
            return work()
    outbox: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
    inbox.put((work, outbox))
    result, failure = outbox.get()
    if failure is not None:
        raise failure
    return result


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
