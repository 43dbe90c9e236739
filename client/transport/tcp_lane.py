"""A TCP lane, which carries one call at a time. Bytes go straight from and to the caller's arrays."""

import hmac
import secrets
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from convserve.client.calls.arrays import dense_bytes
from convserve.client.calls.call import TensorCall
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import CORES_TO_SPARE, running
from convserve.client.transport.handles import WANTS_HANDLE, Handles, parse_frame
from convserve.core.errors import ConvError
from convserve.core.records import (
    ANSWER,
    FRAME,
    JOIN,
    MAX_STRIPE_CHUNK_BYTES,
    MIN_STRIPE_CHUNK_BYTES,
    OK,
    call_record,
    pack_ids,
)
from convserve.core.tcp_socket import TcpSocket, stripe_chunks
from convserve.core.waiting import SocketWaiter
from convserve.protos.v1 import convserve_pb2 as pb

_CONNECT_SECONDS = 5.0
# Each chunk costs both ends some Python, so a stripe has few: enough for results to go back while operands arrive.
_ROUNDS = 2


class Endpoint(NamedTuple):
    """Where and how to open a lane."""

    host: str
    # One of the host's addresses, as getaddrinfo gives it.
    family: int
    address: tuple[Any, ...]
    offer: pb.AttachReply
    context: ssl.SSLContext | None

    def join(self, name: bytes, is_stripe: bool) -> TcpSocket:
        offer, connection = self.offer, socket.socket(self.family)
        try:
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect(self.address)
            connection.sendall(offer.tcp.greeting)
            if self.context:
                connection = self.context.wrap_socket(connection, server_hostname=self.host)
            opened = TcpSocket(connection)
            opened.expires_at = time.monotonic() + _CONNECT_SECONDS
            if not hmac.compare_digest(opened.receive(len(offer.tcp.proof)), offer.tcp.proof):
                raise ConnectionRefusedError("another program answers in the server's name")
            opened.send(JOIN.pack(name, is_stripe, len(offer.ticket)), offer.ticket)
            opened.receive(ANSWER.size)
        except BaseException:
            connection.close()
            raise
        return opened


class TcpLane:
    """`run` raises TimeoutError at the deadline, and any other OSError when the lane is broken."""

    def __init__(self, endpoint: Endpoint, stripes: int) -> None:
        """With `stripes` further sockets in each direction, the lane is for large calls."""
        self.stripes = stripes
        self.is_reusable = True
        self._sockets: list[TcpSocket] = []
        self.close_in_child = weakref.finalize(self, _close_all, self._sockets)
        self.close_in_child.atexit = False
        name = secrets.token_bytes(16)
        try:
            for index in range(1 + 2 * stripes):
                self._sockets.append(endpoint.join(name, index > 0))
        except BaseException:
            self.abort()
            raise
        self._socket = self._sockets[0]
        self._waiter = SocketWaiter(self, self._socket.connection)
        self._handles = Handles()
        self._is_aborted = False

    def run(self, call: TensorCall, deadline: Deadline) -> None:
        self.is_reusable = False
        for each in self._sockets:
            each.expires_at = deadline.expires_at
        operands = [dense_bytes(array) for array in call.arrays]
        if self.stripes:
            self._run_striped(call, operands, deadline)
        elif not self._run_direct(call, operands, deadline):
            header = call.header(deadline.timeout) + (b"" if call.wants_stats else WANTS_HANDLE)
            self._socket.send(call_record(0, None, header, call.prepared.upload_bytes), *operands)
            self._handles.add(call, self._receive_reply(call, deadline).handle)
            self._receive_results(call)
        self.is_reusable = not self._is_aborted

    def abort(self) -> None:
        """Ends a call in progress. Any thread may call this."""
        self._is_aborted, self.is_reusable = True, False
        for each in self._sockets:
            each.abort()

    def _run_direct(self, call: TensorCall, operands: list[memoryview], deadline: Deadline) -> bool:
        if not (known := self._handles.get(call.prepared)):
            return False
        record = call_record(known[0], deadline.timeout, pack_ids(call.ids), call.prepared.upload_bytes)
        self._socket.send(record, *operands)
        # The results are allocated while the server works.
        results = call.result_buffers()
        status, body = self._receive_answer(deadline)
        if status != OK:
            return False
        for view in results:
            self._socket.receive_into(view)
        if body:
            call.receive_ids(body, known[1])
        return True

    def _run_striped(self, call: TensorCall, operands: list[memoryview], deadline: Deadline) -> None:
        prepared = call.prepared
        nbytes = max(prepared.upload_bytes, prepared.tensor_bytes - prepared.upload_bytes)
        size = min(max(-(-nbytes // (_ROUNDS * self.stripes)), MIN_STRIPE_CHUNK_BYTES), MAX_STRIPE_CHUNK_BYTES)
        directions = (
            (self._sockets[1::2], TcpSocket.send, operands),
            (self._sockets[2::2], TcpSocket.receive_into, call.result_buffers()),
        )
        transfers = [
            partial(_move_chunks, each, move, stripe_chunks(buffers, size, stripe, self.stripes))
            for sockets, move, buffers in directions
            for stripe, each in enumerate(sockets if any(buffers) else ())
        ]
        self._socket.send(call_record(0, None, call.header(deadline.timeout), size))
        with running(transfers, on_failure=self.abort):
            self._receive_reply(call, deadline)

    def _receive_answer(self, deadline: Deadline) -> tuple[int, bytes]:
        self._waiter.wait(deadline.expires_at, CORES_TO_SPARE)
        status, nbytes = ANSWER.unpack(self._socket.receive(ANSWER.size))
        return status, self._socket.receive(nbytes) if nbytes else b""

    def _receive_reply(self, call: TensorCall, deadline: Deadline) -> pb.ServerFrame:
        status, body = self._receive_answer(deadline)
        if status != FRAME:
            raise ConnectionAbortedError("the server's answer is no frame")
        try:
            frame = parse_frame(body)
        except ConvError:
            # An error leaves nothing unread, except on the stripes.
            self.is_reusable = not (self.stripes or self._is_aborted)
            raise
        call.receive(frame.reply.SerializeToString())
        return frame

    def _receive_results(self, call: TensorCall) -> None:
        for view in call.result_buffers():
            self._socket.receive_into(view)


def _move_chunks(stripe: TcpSocket, move: Callable[..., None], chunks: Iterable[tuple[int, memoryview]]) -> None:
    try:
        for _, chunk in chunks:
            move(stripe, chunk)
    except OSError:
        # The server then ends the call, with its own error if it has one.
        stripe.abort()
        raise


def _close_all(sockets: Sequence[TcpSocket]) -> None:
    """With no shutdown, which in a forked child would end the parent's lane too."""
    for each in sockets:
        each.connection.close()
