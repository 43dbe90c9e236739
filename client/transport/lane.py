"""A lane: a Unix socket to a server on this host, which carries one call at a time, and no tensor's elements."""

import hmac
import itertools
import os
import socket
import time
import weakref
from collections import deque
from contextlib import suppress

from convserve.core.chunks import decode_frame, encode_head
from convserve.core.errors import OverloadedError, error_for
from convserve.core.framing import Inbox, framed
from convserve.protos.v1 import convserve_pb2 as pb


class Lane:
    """Raises TimeoutError at a deadline, and any other OSError when it is broken."""

    def __init__(self, offer: pb.AttachReply, deadline: float | None) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self._socket.close).atexit = False
        self._owner = os.getpid()
        self._inbox = Inbox(self._socket, wants_descriptors=True)
        self._unread: deque[bytes] = deque()
        self._ids = itertools.count(1)
        self._aborted = False
        self._set_deadline(deadline)
        try:
            self._socket.connect(f"\0{offer.socket}")
        except BlockingIOError:
            raise TimeoutError("the server takes no more lanes for now") from None
        if not hmac.compare_digest(self._ask(offer.ticket, deadline), offer.proof):
            raise ConnectionRefusedError("another program answers in the server's name")
        # False while an answer is due, since it would reach the next call.
        self.settled = True
        self.is_owed_a_region = False

    @property
    def reusable(self) -> bool:
        return self.settled and not self._aborted

    def exchange(self, head: bytes, deadline: float | None) -> bytes:
        """From a serialised Request to a serialised Reply."""
        answer = self._answer(encode_head(next(self._ids), head), deadline)
        decoded = decode_frame(answer)
        return (decoded and decoded[1]) or _parse(answer).reply.SerializeToString()

    def map(self, nbytes: int, deadline: float | None) -> tuple[int, int]:
        """A new region's number, and its descriptor, which the caller must close."""
        frame = pb.ClientFrame(request_id=next(self._ids), map_bytes=nbytes)
        self.is_owed_a_region = True
        answer = self._answer(frame.SerializeToString(), deadline)
        self.is_owed_a_region = False
        number = _parse(answer).mapped
        try:
            return number, self._inbox.take_descriptor()
        except OSError as error:
            self.unmap(number)
            raise OverloadedError(str(error)) from error

    def decline_region(self) -> bool:
        """Gives up the region of a `map` that did not wait for it. False if that has still not come."""
        self._socket.setblocking(False)
        try:
            for answer in (*self._unread, *self._inbox.read()):
                self.unmap(pb.ServerFrame.FromString(answer).mapped)
            os.close(self._inbox.take_descriptor())
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def unmap(self, region: int) -> None:
        """Safe in a finalizer: it takes no lock and never waits. If it fails, the region lasts as long as the lanes."""
        with suppress(OSError):
            if os.getpid() == self._owner:
                self._socket.send(framed(pb.ClientFrame(unmap=region).SerializeToString()), socket.MSG_NOSIGNAL)

    def stop_waiting(self) -> None:
        """For a lane that will only unmap."""
        self._socket.setblocking(False)

    def abort(self) -> None:
        """Any thread. Ends a call in progress."""
        self._aborted = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, which must leave its parent's lane working."""
        self._aborted = True
        self._socket.close()

    def _answer(self, message: bytes, deadline: float | None) -> bytes:
        self.settled = False
        answer = self._ask(message, deadline)
        self.settled = True
        return answer

    def _ask(self, message: bytes, deadline: float | None) -> bytes:
        self._set_deadline(deadline)
        self._socket.sendall(framed(message), socket.MSG_NOSIGNAL)
        while not self._unread:
            self._unread.extend(self._inbox.read())
        return self._unread.popleft()

    def _set_deadline(self, deadline: float | None) -> None:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 1e-6)
        if timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)


def _parse(answer: bytes) -> pb.ServerFrame:
    frame = pb.ServerFrame.FromString(answer)
    if frame.HasField("error"):
        raise error_for(frame.error.reason, frame.error.message, frame.error.request_id)
    return frame
