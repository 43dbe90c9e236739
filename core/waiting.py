"""Waits for sockets to become readable, and polls instead of sleeping while the answers come quickly."""

import math
import os
import select
import socket
import time

# Waking a sleeping core takes a large part of a small call.
_SPIN_SECONDS = 300e-6
_MAX_POLL_SECONDS = 3600


class SocketWaiter:
    # A thread that polls would slow the process's other threads, so it does so only while it is the only one to wait.
    _latest_lane = 0

    def __init__(self, lane: object, *sockets: socket.socket) -> None:
        """One thread at a time uses the waiters of a `lane`."""
        self._lane = id(lane)
        poller = select.poll()
        for each in sockets:
            poller.register(each, select.POLLIN)
        self._poll = poller.poll
        self._was_quick = False

    def wait(self, expires_at: float | None, may_spin: bool) -> list[tuple[int, int]]:
        """Returns the descriptors that are ready, with their events. Raises TimeoutError at `expires_at`."""
        poll, spin_until = self._poll, time.monotonic() + _SPIN_SECONDS
        if SocketWaiter._latest_lane != self._lane:
            SocketWaiter._latest_lane = self._lane
        elif may_spin and self._was_quick:
            while time.monotonic() < spin_until:
                if ready := poll(0):
                    return ready
                os.sched_yield()
        while True:
            seconds = math.inf if expires_at is None else max(expires_at - time.monotonic(), 0)
            if ready := poll(1000 * min(seconds, _MAX_POLL_SECONDS)):
                self._was_quick = time.monotonic() < spin_until
                return ready
            if seconds <= _MAX_POLL_SECONDS:
                raise TimeoutError
