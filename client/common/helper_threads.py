"""Threads that move large tensors side by side, and that keep the main thread out of gRPC.

A KeyboardInterrupt inside gRPC can leave the channel's lock held for good.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Inbox = SimpleQueue[tuple[Callable[[], Any], "BackgroundTask[Any]"]]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Whether a thread may poll for an answer, and still leave cores for the rest.
CORES_TO_SPARE = CORES >= 8

_IDLE_SECONDS = 1.0
# The inboxes of the helper threads that are waiting for work.
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def off_main_thread(work: Callable[[], _Result]) -> _Result:
    """An interrupt ends only the wait. `work` then runs to its end, and its result is dropped."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    return BackgroundTask(work).result()


@contextmanager
def running(works: Iterable[Callable[[], object]], on_failure: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Runs `works` beside the block, and waits for them even if it fails, since they use the caller's arrays."""
    tasks: list[BackgroundTask[object]] = []
    try:
        for work in works:
            tasks.append(BackgroundTask(work))
        yield
        for task in tasks:
            task.result()
    except BaseException:
        on_failure()
        for task in tasks:
            task.wait()
        raise


def in_parallel(work: Callable[[_Item], object], items: Sequence[_Item], threads: int) -> None:
    """Deals the items out to that many threads at most, this one included."""
    threads = max(min(threads, len(items), CORES), 1)

    def share(first: int) -> None:
        for item in items[first::threads]:
            work(item)

    with running(partial(share, first) for first in range(1, threads)):
        share(0)


class BackgroundTask(Generic[_Result]):
    """Runs `work` on a helper thread. Its result can be taken once."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._outcome: list[tuple[Any, Exception | None]] = []
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._has_ended = False
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            try:
                threading.Thread(target=_serve, args=(inbox,), name="convserve-calls", daemon=True).start()
            except RuntimeError:
                # Python starts no thread while it exits.
                self._end(work(), None)
                return
        inbox.put((work, self))

    def wait(self) -> None:
        """May be repeated after an interrupt."""
        while not self._has_ended:
            self._ended.get()

    def result(self) -> _Result:
        self.wait()
        result, failure = self._outcome.pop()
        if failure is not None:
            raise failure
        return cast(_Result, result)

    def _end(self, result: Any, failure: Exception | None) -> None:
        self._outcome.append((result, failure))
        self._has_ended = True
        self._ended.put(None)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            _run_one(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            # If the inbox is not there, a caller has just taken it.
            with suppress(ValueError):
                _idle.remove(inbox)
                return


def _run_one(inbox: _Inbox, work: Callable[[], Any], task: BackgroundTask[Any]) -> None:
    """A function of its own, so that an idle thread holds no reference to its last work or result."""
    try:
        result, failure = work(), None
    except Exception as error:
        result, failure = None, error
    _idle.append(inbox)
    task._end(result, failure)
