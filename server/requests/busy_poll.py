"""Keeps the event loop polling for a moment after each request."""

import asyncio
import os
import time


class BusyPoller:
    """A core that has slept wakes late and with cold caches, which can double the time of a small request."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._until: float | None = None

    def extend(self) -> None:
        if self._seconds:
            if self._until is None:
                self._loop.call_soon(self._spin)
            self._until = time.monotonic() + self._seconds

    def _spin(self) -> None:
        if self._until is not None and time.monotonic() < self._until:
            os.sched_yield()
            self._loop.call_soon(self._spin)
        else:
            self._until = None
