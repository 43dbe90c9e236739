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
    """Its methods raise TimeoutError at `expires_at`, and any other OSError when the lane is broken."""

    def __init__(self, offer: pb.AttachReply, expires_at: float | None) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self._socket.close).atexit = False
        self._owner_pid = os.getpid()
        self._inbox = Inbox(self._socket, wants_descriptors=True)
        self._unread: deque[bytes] = deque()
        self._ids = itertools.count(1)
        self._aborted = False
        self._set_deadline(expires_at)
        try:
            self._socket.connect(f"\0{offer.socket}")
        except BlockingIOError:
            raise TimeoutError("the server takes no more lanes for now") from None
        if not hmac.compare_digest(self._round_trip(offer.ticket, expires_at), offer.proof):
            raise ConnectionRefusedError("another program answers in the server's name")
        # False while an answer is due, since that answer would reach the next call.
        self._is_idle = True
        self.awaits_region = False

    @property
    def reusable(self) -> bool:
        return self._is_idle and not self._aborted

    def exchange(self, header: bytes, expires_at: float | None) -> bytes:
        """Sends a serialised Request, and returns the serialised Reply."""
        answer = self._request(encode_head(next(self._ids), header), expires_at)
        decoded = decode_frame(answer)
        return (decoded and decoded[1]) or _parse(answer).reply.SerializeToString()

    def map(self, nbytes: int, expires_at: float | None) -> tuple[int, int]:
        """Asks for a new region. Returns its number, and its descriptor, which the caller must close."""
        frame = pb.ClientFrame(request_id=next(self._ids), map_bytes=nbytes)
        self.awaits_region = True
        answer = self._request(frame.SerializeToString(), expires_at)
        self.awaits_region = False
        number = _parse(answer).mapped
        try:
            return number, self._inbox.take_descriptor()
        except OSError as error:
            self.unmap(number)
            raise OverloadedError(str(error)) from error

    def discard_late_region(self) -> bool:
        """Unmaps the region that an interrupted `map` asked for. Returns False if it has still not arrived."""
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
        """Takes no lock and never waits, so a finalizer may call it. On failure, the region lasts until lanes close."""
        with suppress(OSError):
            if os.getpid() == self._owner_pid:
                self._socket.send(framed(pb.ClientFrame(unmap=region).SerializeToString()), socket.MSG_NOSIGNAL)

    def set_nonblocking(self) -> None:
        """For a lane that is used only for `unmap`, which must never wait."""
        self._socket.setblocking(False)

    def abort(self) -> None:
        """Ends a call in progress. Any thread may call this."""
        self._aborted = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close_in_child(self) -> None:
        """For a forked child: closes the socket without a shutdown, which would end the parent's lane too."""
        self._aborted = True
        self._socket.close()

    def _request(self, message: bytes, expires_at: float | None) -> bytes:
        self._is_idle = False
        answer = self._round_trip(message, expires_at)
        self._is_idle = True
        return answer

    def _round_trip(self, message: bytes, expires_at: float | None) -> bytes:
        self._set_deadline(expires_at)
        self._socket.sendall(framed(message), socket.MSG_NOSIGNAL)
        while not self._unread:
            self._unread.extend(self._inbox.read())
        return self._unread.popleft()

    def _set_deadline(self, expires_at: float | None) -> None:
        timeout = None if expires_at is None else max(expires_at - time.monotonic(), 1e-6)
        if timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)


def _parse(answer: bytes) -> pb.ServerFrame:
    frame = pb.ServerFrame.FromString(answer)
    if frame.HasField("error"):
        raise error_for(frame.error.reason, frame.error.message, frame.error.request_id)
    return frame
