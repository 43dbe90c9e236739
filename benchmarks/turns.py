"""Lets several benchmark processes compile side by side, while only one at a time has work on the GPU."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from convserve.server.engines.device import Device

_STARTS_WORK = {"upload", "download", "copy_bytes", "fill", "paused_stream", "record_event", "synchronize"}
_NOT_CAPTURED = {"upload", "download", "record_event", "synchronize"}


class Turns:
    def __init__(self, lock_file: Path) -> None:
        self._file = lock_file.open("w")
        self.is_mine = False
        self._waited = 0.0

    def clock(self) -> float:
        """Stands still while another process has the GPU."""
        return time.perf_counter() - self._waited

    def take(self) -> None:
        if not self.is_mine:
            started = time.perf_counter()
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.is_mine, self._waited = True, self._waited + time.perf_counter() - started

    def give(self) -> None:
        if self.is_mine:
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self.is_mine = False

    @contextmanager
    def kept(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give()


class TurnTakingDevice:
    """A device that waits for its turn. While `capturing`, it leaves out what is not the device's own work."""

    def __init__(self, device: Device, turns: Turns) -> None:
        self._device = device
        self._turns = turns
        self.capturing = False
        self.skipped_download: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._device, name)
        if name not in _STARTS_WORK:
            return attribute

        def in_turn(*arguments: Any) -> Any:
            if self.capturing and name in _NOT_CAPTURED:
                if name == "download":
                    self.skipped_download = arguments
                return None
            self._turns.take()
            return attribute(*arguments)

        return in_turn
