"""A Unix socket on the event loop, which carries whole messages and never blocks."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable

from convserve.core.framing import Inbox, framed, send_with_descriptor


class AsyncMessageSocket:
    """asyncio's own transports cannot pass a file descriptor."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[bytes], None],
        on_closed: Callable[[], None],
        longest: int = 2**32,
        wants_descriptors: bool = False,
    ) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._inbox = Inbox(connection, longest, wants_descriptors)
        self.take_descriptor = self._inbox.take_descriptor
        self._on_message = on_message
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, int | None]] = deque()
        self._waits_to_write = self.closed = False
        self._loop.add_reader(connection.fileno(), self._read)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, message: bytes, descriptor: int | None = None) -> None:
        """The caller still owns `descriptor`."""
        if not self.closed:
            self._unsent.append((framed(message), None if descriptor is None else os.dup(descriptor)))
            if not self._waits_to_write:
                self._write()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._connection.fileno())
        self._loop.remove_writer(self._connection.fileno())
        self._connection.close()
        while self._unsent:
            if (descriptor := self._unsent.pop()[1]) is not None:
                os.close(descriptor)
        self._on_closed()

    def _read(self) -> None:
        try:
            messages = self._inbox.read()
        except BlockingIOError:
            return
        except OSError:
            self.close()
            return
        for message in messages:
            if not self.closed:
                self._on_message(message)

    def _write(self) -> None:
        try:
            while self._unsent:
                data, descriptor = self._unsent[0]
                if descriptor is None:
                    sent = self._connection.send(data)
                else:
                    sent = send_with_descriptor(self._connection, data, descriptor)
                    os.close(descriptor)
                self._unsent.popleft()
                if sent < len(data):
                    self._unsent.appendleft((data[sent:], None))
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._waits_to_write != bool(self._unsent):
            self._waits_to_write = bool(self._unsent)
            if self._unsent:
                self._loop.add_writer(self._connection.fileno(), self._write)
            else:
                self._loop.remove_writer(self._connection.fileno())
