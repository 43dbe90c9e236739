"""One socket of a TCP lane, with or without TLS. It moves bytes straight from and to the caller's buffers."""

import itertools
import math
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

# A transfer has stalled if it gains less than this in the time allowed.
MIN_PROGRESS_BYTES = 2**16

# A transfer that is waiting looks at the clock this often.
_TICK_SECONDS = 0.05
_TLS_RECORD_BYTES = 2**14
# A peer that has vanished is noticed within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 50_000}


class TcpSocket:
    """A transfer raises TimeoutError at `expires_at` or when it stalls, and another OSError if the socket is broken."""

    def __init__(self, connection: socket.socket, stall_seconds: float = math.inf) -> None:
        self.connection = connection
        self.expires_at: float | None = None
        self._stall_seconds = stall_seconds
        self._is_tls = isinstance(connection, ssl.SSLSocket)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name in _KEEPALIVE.keys() & vars(socket):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        if self._is_tls:
            connection.settimeout(_TICK_SECONDS)
            self._send_flags = self._receive_flags = 0
        else:
            # With the kernel's timeouts in place of Python's, one system call moves a whole buffer.
            connection.settimeout(None)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_TICK_SECONDS * 1e6)))
            self._send_flags, self._receive_flags = socket.MSG_NOSIGNAL, socket.MSG_WAITALL

    def send(self, *buffers: bytes | memoryview) -> None:
        """A memoryview must be one of bytes."""
        sent, nbytes = 0, sum(map(len, buffers))
        if not self._is_tls:
            try:
                sent = self.connection.sendmsg(buffers, (), self._send_flags)
            except (BlockingIOError, TimeoutError):
                # The second is from a keepalive that failed. The next attempt reports a broken socket.
                sent = 0
        elif nbytes <= _TLS_RECORD_BYTES:
            buffers = (b"".join(buffers),)
        if sent < nbytes:
            for buffer in buffers:
                self._move(self._send_some, memoryview(buffer)[sent:])
                sent = max(sent - len(buffer), 0)

    def receive(self, nbytes: int) -> bytes:
        buffer = bytearray(nbytes)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def receive_into(self, view: memoryview) -> None:
        self._move(self._receive_some, view)

    def abort(self) -> None:
        """Ends the transfers in progress. Any thread may call this."""
        with suppress(OSError):
            # SSLSocket's own method would turn the encryption off.
            socket.socket.shutdown(self.connection, socket.SHUT_RDWR)

    def _send_some(self, view: memoryview) -> int:
        return self.connection.send(view, self._send_flags)

    def _receive_some(self, view: memoryview) -> int:
        return self.connection.recv_into(view, len(view), self._receive_flags)

    def _move(self, move: Callable[[memoryview], int], view: memoryview) -> None:
        stalls_at, next_mark = time.monotonic() + self._stall_seconds, len(view) - MIN_PROGRESS_BYTES
        while view:
            try:
                count = move(view)
                if count == len(view):
                    return
                if not count:
                    raise ConnectionResetError("the other end has closed")
                view = view[count:]
            except (BlockingIOError, TimeoutError):
                pass
            now = time.monotonic()
            if len(view) <= next_mark:
                stalls_at, next_mark = now + self._stall_seconds, len(view) - MIN_PROGRESS_BYTES
            if now > stalls_at or (self.expires_at is not None and now > self.expires_at):
                raise TimeoutError


def stripe_chunks(
    buffers: Sequence[memoryview], size: int, stripe: int, stripes: int
) -> Iterator[tuple[int, memoryview]]:
    """Cuts each buffer into chunks, which go to the stripes in turn. Gives one stripe's, with offsets in the whole."""
    chunks = (
        (offset + start, buffer[start : start + size])
        for buffer, offset in zip(buffers, itertools.accumulate(map(len, buffers), initial=0), strict=False)
        for start in range(0, len(buffer), size)
    )
    return itertools.islice(chunks, stripe, None, stripes)
