"""Makes forks safe. gRPC survives one only while idle, so a fork waits for other threads' calls and disconnects."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import grpc

from convserve.core.errors import DeadlineExceededError

_MAX_WAIT_SECONDS = 60


class ForkAware(Protocol):
    def before_fork(self) -> None:
        """Closes what would not survive a fork in either process. Runs with `fork_guard.lock` held."""
        return

    def after_fork_in_child(self) -> None:
        """Drops what belongs to the parent, without disturbing the parent's use of it."""
        return


class _ForkGuard:
    def __init__(self) -> None:
        self._listeners: weakref.WeakSet[ForkAware] = weakref.WeakSet()
        self._spare_channel: grpc.Channel | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._in_parent, after_in_child=self._in_child)

    def register(self, listener: ForkAware) -> None:
        with self.lock:
            self._listeners.add(listener)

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

    def _before(self) -> None:
        self.lock.acquire()
        self._pending_forks += 1
        self._changed.wait_for(lambda: self._callers <= {threading.get_ident()}, _MAX_WAIT_SECONDS)
        for listener in self._listeners:
            listener.before_fork()

    def _in_parent(self) -> None:
        self._pending_forks -= 1
        self._changed.notify_all()
        self.lock.release()

    def _in_child(self) -> None:
        self._reset()
        for listener in self._listeners:
            listener.after_fork_in_child()

    def _reset(self) -> None:
        # This lock also guards every channel, and every pool of gRPC streams.
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._callers: set[int] = set()
        self._pending_forks = 0


fork_guard = _ForkGuard()
