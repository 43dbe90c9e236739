"""Keeps the event loop polling for a moment after each request."""

import asyncio
import os
import time


class BusyPoller:
    """A core that has slept wakes late and with cold caches, which can double the time of a small request."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._until = 0.0
        self._is_polling = False

    def extend(self) -> None:
        if self._seconds:
            self._until = time.monotonic() + self._seconds
            if not self._is_polling:
                self._is_polling = True
                self._loop.call_soon(self._spin)

    def stop(self) -> None:
        """Any thread may call this."""
        self._until = 0.0

    def _spin(self) -> None:
        self._is_polling = time.monotonic() < self._until
        if self._is_polling:
            os.sched_yield()
            self._loop.call_soon(self._spin)
