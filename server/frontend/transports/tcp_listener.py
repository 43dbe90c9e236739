"""Accepts the sockets of TCP lanes, and checks their tickets.

Every front end accepts on the one port. A ticket is known only to its own front end, so a socket's greeting names that
one, and whichever accepts the socket passes it on.
"""

import asyncio
import secrets
import socket
import ssl
import struct
import threading
from contextlib import suppress

from convserve.core.errors import UnauthenticatedError
from convserve.core.records import JOIN, OK, answer_record
from convserve.core.tcp_socket import TcpSocket
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.sockets import accept_all
from convserve.server.frontend.transports.tcp_lane import MAX_STRIPES, TcpLane
from convserve.server.frontend.transports.tickets import NONCE_BYTES, Tickets
from convserve.server.ipc.lane_port import LanePort
from convserve.server.requests.app import AppContext

_MAGIC = b"convlane"
# The magic, the front end's row, and a nonce.
_GREETING = struct.Struct(f"<{len(_MAGIC)}sH{NONCE_BYTES}s")
_HANDSHAKE_SECONDS = 5.0
# Each socket takes a thread. Past these limits a socket is closed, and its client goes on with gRPC.
_MAX_HANDSHAKES, _MAX_SOCKETS, _MAX_SOCKETS_PER_IDENTITY = 64, 1024, 256


class TcpListener:
    def __init__(self, app: AppContext, tickets: Tickets, port: LanePort) -> None:
        self._app = app
        self._tickets = tickets
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        # By ticket and name.
        self._lanes: dict[tuple[bytes, bytes], TcpLane] = {}
        self._accepting = [asyncio.create_task(accept_all(each, self._start)) for each in port.listeners]
        self._loop.add_reader(port.inbox(app.metrics.row), self._take_over)

    def offer(self) -> pb.TcpOffer:
        greeting = _GREETING.pack(_MAGIC, self._app.metrics.row, secrets.token_bytes(NONCE_BYTES))
        return pb.TcpOffer(
            port=self._port.number,
            tls=bool(self._app.config.tls_cert),
            greeting=greeting,
            proof=self._tickets.proof(greeting),
            max_stripes=MAX_STRIPES,
        )

    def _take_over(self) -> None:
        if passed := self._port.take(self._app.metrics.row, _GREETING.size):
            self._start(*passed)

    def _start(self, connection: socket.socket, greeting: bytes = b"") -> None:
        if len(self._handshakes) >= _MAX_HANDSHAKES or self._app.tracker.is_draining:
            connection.close()
            return
        task = asyncio.create_task(self._admit(connection, greeting))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def _admit(self, connection: socket.socket, greeting: bytes) -> None:
        with connection, suppress(OSError, RuntimeError, UnauthenticatedError):
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                while len(greeting) < _GREETING.size:
                    if not (more := await self._loop.sock_recv(connection, _GREETING.size - len(greeting))):
                        return
                    greeting += more
            magic, row, _ = _GREETING.unpack(greeting)
            if magic != _MAGIC:
                return
            if row != self._app.metrics.row:
                self._port.pass_on(row, connection, greeting)
                return
            # The thread has a descriptor of its own, so this one can always be used to end its wait.
            shaking: asyncio.Future[tuple[TcpSocket, bytes, bool, bytes] | None] = self._loop.create_future()
            threading.Thread(target=self._shake, args=(connection.dup(), greeting, shaking), daemon=True).start()
            if not (await asyncio.wait([shaking], timeout=_HANDSHAKE_SECONDS))[0]:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            if joining := await shaking:
                self._join(*joining)

    def _shake(
        self,
        connection: socket.socket,
        greeting: bytes,
        outcome: "asyncio.Future[tuple[TcpSocket, bytes, bool, bytes] | None]",
    ) -> None:
        """Runs on a thread of its own."""
        joining = None
        try:
            connection.setblocking(True)
            context: ssl.SSLContext | None = self._app.auth.tls_context()
            connection = context.wrap_socket(connection, server_side=True) if context else connection
            opened = TcpSocket(connection, self._app.config.stall_seconds)
            opened.send(self._tickets.proof(greeting))
            name, is_stripe, ticket_bytes = JOIN.unpack(opened.receive(JOIN.size))
            joining = opened, name, is_stripe, opened.receive(ticket_bytes)
        except OSError:
            connection.close()
        finally:
            self._loop.call_soon_threadsafe(outcome.set_result, joining)

    def _join(self, opened: TcpSocket, name: bytes, is_stripe: bool, ticket: bytes) -> None:
        caller, key = self._tickets.caller_of(ticket), (ticket, name)
        lane = self._lanes.get(key)
        try:
            if caller is None or not self._has_room(caller.identity) or is_stripe != bool(lane):
                raise ConnectionRefusedError
            self._app.auth.confirm(caller)
            if lane and not lane.takes_stripe:
                raise ConnectionRefusedError
            # The stripe is added first, since the client may make a call as soon as it has the answer.
            if lane:
                lane.add_stripe(opened)
            # The socket's buffer is empty, so this does not wait.
            opened.send(answer_record(OK))
            if not lane:
                self._lanes[key] = TcpLane(self._app, opened, caller, lambda: self._lanes.pop(key))
        except BaseException:
            opened.connection.close()
            raise

    def _has_room(self, identity: str) -> bool:
        total = sum(lane.socket_count for lane in self._lanes.values())
        own = sum(lane.socket_count for lane in self._lanes.values() if identity and lane.caller.identity == identity)
        return total < _MAX_SOCKETS and own < _MAX_SOCKETS_PER_IDENTITY
