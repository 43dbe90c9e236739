"""The thread that renews the leases of resident tensors, and frees those that the program has dropped."""

import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from convserve.client.calls.remote_tensor import Lease
from convserve.client.common.deadline import Deadline
from convserve.client.transport.connection import Connection
from convserve.client.transport.forks import ForkAware, fork_guard
from convserve.core.errors import ConvError
from convserve.protos.v1 import convserve_pb2 as pb

_RENEWALS_PER_LEASE = 4
_RPC_TIMEOUT_SECONDS = 5.0


class LeaseKeeper(ForkAware):
    """One client's leases on one server. A forked child may use its parent's tensors, but never renews them."""

    _is_running: bool

    def __init__(self, connection: Connection) -> None:
        # Not just its channel: `fork_guard` holds a connection weakly, and this thread may outlive the client.
        self._connection = connection
        self._reset()
        fork_guard.register(self)

    def add(self, tensor_id: str, lease_seconds: float) -> Lease:
        lease = Lease(tensor_id, self._connection.channel.address)
        with self._lock:
            self._ids.add(tensor_id)
            self._period = lease_seconds / _RENEWALS_PER_LEASE
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="convserve-leases", daemon=True).start()
        # Garbage collection can interrupt any code, so the finalizer takes no lock and makes no RPC.
        weakref.finalize(lease, self._dropped.put, tensor_id).atexit = False
        return lease

    def free(self, ids: list[str]) -> None:
        with self._lock:
            self._ids.difference_update(ids)
        # If the server cannot be told, the tensors expire, since they are no longer renewed.
        self._notify("Free", pb.FreeRequest(ids=ids), pb.FreeReply)

    def free_later(self, tensor_id: str) -> None:
        self._dropped.put(tensor_id)

    def wait_for_frees(self) -> bool:
        """Waits for the tensors that were to be freed later. Returns whether there have ever been any."""
        freed = threading.Event()
        with self._lock:
            if not self._is_running:
                return self._has_dropped
            self._dropped.put(freed)
        freed.wait(_RPC_TIMEOUT_SECONDS)
        return self._has_dropped

    def close(self) -> None:
        if ids := self._held_ids():
            self.free(ids)
        self._dropped.put("")  # Wakes the thread, so that it ends.

    def _held_ids(self) -> list[str]:
        with self._lock:
            return list(self._ids)

    def _run(self) -> None:
        renewed = time.monotonic()
        while True:
            with suppress(queue.Empty):
                first = self._dropped.get(timeout=max(renewed + self._period - time.monotonic(), 0))
                dropped = {first, *(self._dropped.get() for _ in range(self._dropped.qsize()))}
                if ids := [each for each in self._held_ids() if each in dropped]:
                    self._has_dropped = True
                    self.free(ids)
                for each in dropped:
                    if isinstance(each, threading.Event):
                        each.set()
            with self._lock:
                if not self._ids and self._dropped.empty():
                    self._is_running = False
                    return
            if time.monotonic() >= renewed + self._period:
                renewed = time.monotonic()
                self._notify("Renew", pb.RenewRequest(ids=self._held_ids()), pb.RenewReply)

    def _notify(self, method: str, request: Any, reply_type: Any) -> None:
        with suppress(ConvError):
            self._connection.channel.unary(method, request, reply_type, Deadline.after(_RPC_TIMEOUT_SECONDS))

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._ids: set[str] = set()
        self._has_dropped = False
        # Ids, and events to set once the ids before them are freed.
        self._dropped: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._is_running = False
        self._period = 0.0

    after_fork_in_child = _reset
