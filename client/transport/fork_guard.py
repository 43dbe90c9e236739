"""gRPC survives a fork only while it is idle.

So a fork waits for the calls of other threads to end, and closes every channel. Parent and child then each
connect again.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import grpc

from convserve.core.errors import DeadlineExceededError

_PATIENCE_SECONDS = 60


class _Connection(Protocol):
    def disconnect(self) -> None: ...

    def disown(self) -> None: ...


class _Gate:
    def __init__(self) -> None:
        self.connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._anchor: grpc.Channel | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._shut, after_in_parent=self._open, after_in_child=self._adopt)

    @contextmanager
    def call(self, timeout: float | None) -> Iterator[None]:
        try:
            with self.lock:
                if not self._changed.wait_for(lambda: not self._forks, timeout):
                    raise DeadlineExceededError("the call waited its whole timeout for a fork")
                self._callers.add(threading.get_ident())
                if self._anchor is None:
                    # Never used, so never connected. When its last channel goes, gRPC shuts down on a thread of its
                    # own, and a fork during that leaves either process deadlocked.
                    self._anchor = grpc.insecure_channel("unix:unused")
            yield
        finally:
            with self.lock:
                self._callers.discard(threading.get_ident())
                if self._forks:
                    self._changed.notify_all()

    def _shut(self) -> None:
        self.lock.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: self._callers <= {threading.get_ident()}, _PATIENCE_SECONDS)
        for connection in self.connections:
            connection.disconnect()

    def _open(self) -> None:
        self._forks -= 1
        self._changed.notify_all()
        self.lock.release()

    def _adopt(self) -> None:
        self._reset()
        for connection in self.connections:
            connection.disown()

    def _reset(self) -> None:
        # Guards every connection's state too.
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._callers: set[int] = set()
        self._forks = 0


gate = _Gate()
