"""Runs the reads and writes of items on threads, in batches, since waking a thread costs about as much as one."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

_Outcome = TypeVar("_Outcome")
_Waiting = list[tuple[Callable[[], Any], "asyncio.Future[Any]"]]

_MAX_BYTES_WITHOUT_A_THREAD = 2**16
_WAIT_SECONDS = 0.001
_BYTES_PER_BATCH = 3 * 2**20


class DiskBatches:
    def __init__(self) -> None:
        self._waiting: _Waiting = []
        self._nbytes = 0
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, nbytes: int, work: Callable[[], _Outcome]) -> _Outcome:
        """It waits a moment for other work to join it."""
        if nbytes <= _MAX_BYTES_WITHOUT_A_THREAD:
            return work()
        loop = asyncio.get_running_loop()
        done: asyncio.Future[_Outcome] = loop.create_future()
        self._waiting.append((work, done))
        self._nbytes += nbytes
        if self._nbytes >= _BYTES_PER_BATCH:
            self._start()
        elif len(self._waiting) == 1:
            self._timer = loop.call_later(_WAIT_SECONDS, self._start)
        return await done

    def _start(self) -> None:
        batch, self._waiting, self._nbytes = self._waiting, [], 0
        if self._timer:
            self._timer.cancel()
        if batch:
            running = asyncio.get_running_loop().run_in_executor(None, _run_all, [work for work, _ in batch])
            running.add_done_callback(partial(_settle, batch))


def _run_all(works: list[Callable[[], Any]]) -> list[Any]:
    outcomes = []
    for work in works:
        try:
            outcomes.append(work())
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _settle(batch: _Waiting, running: "asyncio.Future[list[Any]]") -> None:
    for (_, done), outcome in zip(batch, running.result(), strict=True):
        if not done.cancelled():
            (done.set_exception if isinstance(outcome, Exception) else done.set_result)(outcome)
