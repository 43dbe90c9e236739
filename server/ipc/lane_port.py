"""The port of the TCP lanes, and the sockets over which front ends pass each other its connections."""

import socket
from collections.abc import Sequence
from contextlib import suppress


class LanePort:
    """Made before the front ends are forked."""

    def __init__(self, listeners: Sequence[socket.socket], frontends: int) -> None:
        self.listeners = listeners
        self.number: int = listeners[0].getsockname()[1]
        self._pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(frontends)]
        for each in (*listeners, *(end for pair in self._pairs for end in pair)):
            each.setblocking(False)

    def inbox(self, row: int) -> socket.socket:
        return self._pairs[row][0]

    def pass_on(self, row: int, connection: socket.socket, greeting: bytes) -> None:
        """Raises OSError if that front end is not taking any. The caller still closes its `connection`."""
        if row < len(self._pairs):
            socket.send_fds(self._pairs[row][1], [greeting], [connection.fileno()])

    def take(self, row: int, greeting_bytes: int) -> tuple[socket.socket, bytes] | None:
        with suppress(OSError):
            greeting, descriptors, *_ = socket.recv_fds(self.inbox(row), greeting_bytes, 1)
            if descriptors:
                return socket.socket(fileno=descriptors[0]), greeting
        return None
