"""A shared-memory lane: Unix sockets to a server on this host, which carry one call at a time, and no elements."""

import hmac
import itertools
import os
import socket
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from convserve.client.calls.call import TensorCall
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import CORES_TO_SPARE
from convserve.client.transport.handles import WANTS_DIRECT_SOCKET, WANTS_HANDLE, Handles, parse_frame
from convserve.core.chunks import encode_head
from convserve.core.direct_socket import DirectSocket
from convserve.core.errors import OverloadedError
from convserve.core.framing import Inbox, framed
from convserve.core.records import call_record, pack_ids
from convserve.protos.v1 import convserve_pb2 as pb


class Spans(NamedTuple):
    """Where a call's operands and results lie, as a record has it and as a Request does."""

    packed: bytes
    serialised: bytes


class ShmLane:
    """Its methods raise TimeoutError at `expires_at`, and any other OSError when the lane is broken."""

    def __init__(self, offer: pb.AttachReply, expires_at: float | None) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        # That one leads to the front end, and the direct one to a worker.
        self._direct: DirectSocket | None = None
        self._handles = Handles()
        self._sockets = [self._socket]
        weakref.finalize(self, _close_all, self._sockets).atexit = False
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
        # A descriptor that an interrupt has left behind would be taken for the next one.
        return self._is_idle and not (self._aborted or self._inbox.has_descriptor)

    def exchange(self, header: bytes, expires_at: float | None) -> pb.ServerFrame:
        """Sends a serialised Request."""
        frame = parse_frame(self._request(encode_head(next(self._ids), header), expires_at))
        if frame.has_direct_socket:
            self._drop_direct()
            with suppress(OSError):
                self._direct = DirectSocket(socket.socket(fileno=self._inbox.take_descriptor()), self)
                self._sockets.append(self._direct.connection)
        return frame

    def run(self, call: TensorCall, spans: Spans, deadline: Deadline) -> None:
        """Calls the worker itself if this kind of call has a handle, and else its front end."""
        if self._direct and (known := self._handles.get(call.prepared)):
            record = call_record(known[0], deadline.timeout, spans.packed + pack_ids(call.ids))
            self._is_idle = False
            body = self._direct.call(record, deadline.expires_at, CORES_TO_SPARE)
            self._is_idle = True
            if self._direct.is_closed:
                self._drop_direct()
            if body is not None:
                if body:
                    call.receive_ids(body, known[1])
                return
        header = call.header(deadline.timeout) + spans.serialised
        if not call.wants_stats:
            header += WANTS_HANDLE if self._direct else WANTS_HANDLE + WANTS_DIRECT_SOCKET
        frame = self.exchange(header, deadline.expires_at)
        call.receive(frame.reply.SerializeToString())
        self._handles.add(call, frame.handle)

    def map(self, nbytes: int, expires_at: float | None, gpu_uuid: bytes = b"") -> tuple[int, int]:
        """Asks for a new region. Returns its number, and its descriptor, which the caller must close."""
        frame = pb.ClientFrame(request_id=next(self._ids), map_bytes=nbytes, map_gpu=gpu_uuid)
        self.awaits_region = True
        answer = self._request(frame.SerializeToString(), expires_at)
        self.awaits_region = False
        number = parse_frame(answer).mapped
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
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close_in_child(self) -> None:
        """For a forked child: closes the socket without a shutdown, which would end the parent's lane too."""
        self._aborted = True
        _close_all(self._sockets)

    def _drop_direct(self) -> None:
        self._direct = None
        self._handles.clear()
        while len(self._sockets) > 1:
            self._sockets.pop().close()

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


def _close_all(sockets: list[socket.socket]) -> None:
    for each in sockets:
        each.close()
