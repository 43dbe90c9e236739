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

_MAX_WAIT_SECONDS = 60


class _Connection(Protocol):
    def before_fork(self) -> None: ...

    def after_fork_in_child(self) -> None: ...


class _ForkGuard:
    def __init__(self) -> None:
        self.connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._spare_channel: grpc.Channel | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._after_in_parent, after_in_child=self._after_in_child
            )

    @contextmanager
    def grpc_call(self, timeout: float | None) -> Iterator[None]:
        """Waits for any pending fork, and makes later ones wait for the end of the block."""
        try:
            with self.lock:
                if not self._changed.wait_for(lambda: not self._pending_forks, timeout):
                    raise DeadlineExceededError("the call waited its whole timeout for a fork")
                self._callers.add(threading.get_ident())
                if self._spare_channel is None:
                    # This channel is never used, and never connects. Once gRPC's last channel is gone, gRPC shuts
                    # down on a thread of its own, and a fork during that deadlocks either process.
                    self._spare_channel = grpc.insecure_channel("unix:unused")
            yield
        finally:
            with self.lock:
                self._callers.discard(threading.get_ident())
                if self._pending_forks:
                    self._changed.notify_all()

    def _before_fork(self) -> None:
        self.lock.acquire()
        self._pending_forks += 1
        self._changed.wait_for(lambda: self._callers <= {threading.get_ident()}, _MAX_WAIT_SECONDS)
        for connection in self.connections:
            connection.before_fork()

    def _after_in_parent(self) -> None:
        self._pending_forks -= 1
        self._changed.notify_all()
        self.lock.release()

    def _after_in_child(self) -> None:
        self._reset()
        for connection in self.connections:
            connection.after_fork_in_child()

    def _reset(self) -> None:
        # This lock also guards every channel, and every pool of gRPC streams.
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._callers: set[int] = set()
        self._pending_forks = 0


fork_guard = _ForkGuard()
