"""Messages on a Unix stream socket: each has a length prefix, and some carry a file descriptor."""

import array
import os
import socket
from collections import deque

_LENGTH_BYTES = 4
_READ_BYTES = 2**16


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(_LENGTH_BYTES, "little") + message


def send_with_descriptor(connection: socket.socket, data: bytes, descriptor: int) -> int:
    return connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))])


class Inbox:
    """Reads messages from a socket.

    A file descriptor arrives no later than its message. Without `wants_descriptors`, the kernel discards it.
    """

    def __init__(self, connection: socket.socket, longest: int = 2**32, wants_descriptors: bool = False) -> None:
        self._connection = connection
        self._longest = longest
        self._ancillary_bytes = socket.CMSG_SPACE(4) if wants_descriptors else 0
        self._unread = bytearray()
        # None stands for a descriptor that was dropped because this process had no room for it.
        self._descriptors: deque[int | None] = deque()

    def read(self) -> list[bytes]:
        """Receives once, and returns the messages that are then whole. Raises ConnectionError at the end."""
        data, ancillary, flags, _ = self._connection.recvmsg(_READ_BYTES, self._ancillary_bytes)
        if self._ancillary_bytes and (ancillary or flags & socket.MSG_CTRUNC):
            received = [each for _, _, packed in ancillary for each in array.array("i", packed)]
            for descriptor in received:
                os.set_inheritable(descriptor, False)
            self._descriptors.extend(received or [None])
        if not data:
            raise ConnectionResetError("the other end has closed")
        messages = []
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES], "little")
            if end > self._longest:
                raise ConnectionAbortedError(f"a message of {end} bytes is too long")
            if end > len(unread):
                break
            messages.append(bytes(unread[_LENGTH_BYTES:end]))
            del unread[:end]
        return messages

    @property
    def has_descriptor(self) -> bool:
        return bool(self._descriptors)

    def take_descriptor(self) -> int:
        """Returns the oldest descriptor received, which the caller must close."""
        descriptor = self._descriptors.popleft() if self._descriptors else None
        if descriptor is None:
            raise OSError("no file descriptor came with the message; there may be too many open files")
        return descriptor
