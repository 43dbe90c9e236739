"""The caller's end of a socket to a worker. A client on the server's host has one, and so has a TCP lane's thread."""

import socket
import time

from convserve.core.records import ANSWER, CLOSED, MAX_RECORD_BYTES, OK, SENT_AT, answer_record
from convserve.core.waiting import SocketWaiter

_OK = answer_record(OK)


class DirectSocket:
    def __init__(self, connection: socket.socket, lane: object, *watched: socket.socket) -> None:
        """A call is abandoned as soon as one of the `watched` sockets is readable."""
        self.connection = connection
        self.is_closed = False
        self._descriptor = connection.fileno()
        self._waiter = SocketWaiter(lane, connection, *watched)

    def call(self, record: bytes, expires_at: float | None, may_spin: bool) -> bytes | None:
        """Returns the answer's body, or None if the call is declined. After an OSError, the worker may still run it."""
        try:
            self.connection.send(SENT_AT.pack(time.monotonic()) + record, socket.MSG_NOSIGNAL)
        except ConnectionError:
            self.is_closed = True
            return None
        if self._waiter.wait(expires_at, may_spin)[0][0] != self._descriptor:
            raise ConnectionAbortedError("the client has gone")
        answer = self.connection.recv(MAX_RECORD_BYTES)
        if answer == _OK:
            return b""
        if not answer:
            raise ConnectionResetError("the worker's socket has closed")
        status, length = ANSWER.unpack_from(answer)
        # Only CLOSED can follow an answer.
        self.is_closed = status == CLOSED or len(answer) > ANSWER.size + length
        return answer[ANSWER.size : ANSWER.size + length] if status == OK else None
