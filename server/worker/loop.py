"""The worker's loop: it reads the sockets of front ends and clients, and lets the scheduler run between reads.

It is one thread, so that a request waits for no handover and no other thread holds the interpreter.
"""

import os
import pickle
import selectors
import socket
import time
from contextlib import suppress
from typing import Any

from convserve.core.framing import Inbox, framed
from convserve.server.common.shared_memory import SharedRegion
from convserve.server.ipc.supervisor_protocol import Connect
from convserve.server.worker.direct import DirectChannel, DirectSettings
from convserve.server.worker.frontend_channel import FrontendChannel, pin


class SupervisorChannel:
    """The worker's socket to the supervisor."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.inbox = Inbox(connection, wants_descriptors=True)
        self._unread: list[bytes] = []

    def first_message(self) -> Any:
        while not self._unread:
            self._unread = self.inbox.read()
        return pickle.loads(self._unread.pop(0))

    def read(self) -> list[Any]:
        messages, self._unread = self._unread + self.inbox.read(), []
        return list(map(pickle.loads, messages))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self.connection.sendall(framed(pickle.dumps(message)))


class WorkerLoop:
    def __init__(self, settings: DirectSettings, arena: SharedRegion, supervisor: SupervisorChannel) -> None:
        self._settings = settings
        self._scheduler = scheduler = settings.scheduler
        self._arena = arena
        self._supervisor = supervisor
        self._selector = selectors.DefaultSelector()
        self._selector.register(supervisor.connection, selectors.EVENT_READ)
        # By the front end's process index.
        self._frontends: dict[int, FrontendChannel] = {}
        self._stopped = False
        pin(scheduler.runtime.engine.device, arena)

    def serve(self, spin_seconds: float) -> None:
        """Runs until the supervisor's socket closes. After a request it polls for `spin_seconds`, to stay quick."""
        scheduler = self._scheduler
        previous_pass = spin_until = time.monotonic()
        while not self._stopped:
            now = time.monotonic()
            spinning = now < spin_until
            if self._read(0 if spinning else scheduler.max_wait_seconds, previous_pass):
                scheduler.run_next()
                spin_until = time.monotonic() + spin_seconds
            elif spinning and scheduler.max_wait_seconds:
                os.sched_yield()
            else:
                scheduler.run_next()
            # Leases expire by the time of the previous pass, so that a renewal which a long task held up is read first.
            scheduler.runtime.housekeeping(previous_pass)
            previous_pass = now

    def _read(self, timeout: float, previous_pass: float) -> bool:
        ready = self._selector.select(timeout)
        for key, events in ready:
            if key.data is None:
                self._read_supervisor()
                # A front end that was ready may have just been replaced.
                break
            if type(key.data) is DirectChannel:
                key.data.read(previous_pass)
                continue
            try:
                if events & selectors.EVENT_WRITE:
                    key.data.flush()
                if events & selectors.EVENT_READ:
                    key.data.read()
            except ConnectionError:
                self._drop(key.data.process_index)
        return bool(ready)

    def _read_supervisor(self) -> None:
        try:
            messages = self._supervisor.read()
        except ConnectionError:
            self._stopped = True
            return
        for message in messages:
            if isinstance(message, Connect):
                self._drop(message.process_index)
                connection = socket.socket(fileno=self._supervisor.inbox.take_descriptor())
                self._frontends[message.process_index] = FrontendChannel(
                    self._settings, self._arena, self._selector, connection, message.process_index
                )
            else:
                self._scheduler.runtime.guards.update(message)

    def _drop(self, process_index: int) -> None:
        if frontend := self._frontends.pop(process_index, None):
            frontend.close()
