"""Lets several benchmark processes compile side by side, while only one at a time has work on the GPU."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from convserve.server.engines.base import Engine

_STARTS_WORK = {"upload", "download", "duplicate", "fill", "held_back", "mark"}
_ENDS_WORK = {"synchronize", "seconds_between"}
_NOT_CAPTURED = {"upload", "download", "synchronize"}


class Turns:
    def __init__(self, lock_file: Path) -> None:
        self._file = lock_file.open("w")
        self._mine = self._kept = False
        self._waited = 0.0

    def clock(self) -> float:
        """Stands still while another process has the GPU."""
        return time.perf_counter() - self._waited

    def take(self) -> None:
        if not self._mine:
            started = time.perf_counter()
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._mine, self._waited = True, self._waited + time.perf_counter() - started

    def give(self) -> None:
        if self._mine and not self._kept:
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._mine = False

    @contextmanager
    def kept(self) -> Iterator[None]:
        self.take()
        self._kept = True
        try:
            yield
        finally:
            self._kept = False
            self.give()


class TurnTakingEngine:
    """An engine that waits for its turn. While `capturing`, it leaves out what is not the device's own work."""

    def __init__(self, engine: Engine, turns: Turns) -> None:
        self._engine = engine
        self._turns = turns
        self.capturing = False

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._engine, name)
        if name not in _STARTS_WORK | _ENDS_WORK:
            return attribute

        def in_turn(*arguments: Any) -> Any:
            if self.capturing and name in _NOT_CAPTURED:
                return None
            if name in _STARTS_WORK:
                self._turns.take()
            result = attribute(*arguments)
            if name in _ENDS_WORK:
                self._turns.give()
            return result

        return in_turn
