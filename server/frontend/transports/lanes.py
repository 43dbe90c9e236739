"""Lanes: Exchange streams on a Unix socket, for clients on this host, whose tensors lie in shared memory."""

import asyncio
import hmac
import logging
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

from convserve.core.errors import ConvError, InvalidArgumentError, OverloadedError
from convserve.core.messages import LANE_SOCKET_PREFIX
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.exchange import MAX_OPEN_REQUESTS, Exchange
from convserve.server.ipc.async_socket import AsyncMessageSocket
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.worker_client import WorkerStuckError

_NONCE_BYTES, _SIGNATURE_BYTES = 16, 32
_MAX_FRAME = 2**16
_GREETING_SECONDS = 5.0
_ACCEPT_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


class LaneListener:
    """Any local program can reach the socket, so a lane needs a ticket, which only gRPC hands out.

    A ticket is a nonce, its caller, and the signature of both.
    """

    def __init__(self, app: AppContext) -> None:
        self._app = app
        self._key = secrets.token_bytes(32)
        self._regions_by_ticket: dict[bytes, ClientRegions] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._name = LANE_SOCKET_PREFIX + secrets.token_hex(16) if app.config.shared_bytes else ""
        if self._name:
            listener = socket.create_server(f"\0{self._name}", family=socket.AF_UNIX, backlog=1024)
            listener.setblocking(False)
            self._accepting = asyncio.create_task(self._accept(listener))

    def attach(self, caller: Caller) -> pb.AttachReply:
        if not self._name:
            return pb.AttachReply()
        body = secrets.token_bytes(_NONCE_BYTES) + f"{caller.digest.hex()} {caller.identity}".encode()
        ticket = body + self._sign(b"ticket", body)
        return pb.AttachReply(socket=self._name, ticket=ticket, proof=self._sign(b"proof", ticket))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("a lane cannot be accepted: %s", error)
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        lane = _Lane(self._app, connection)
        try:
            # Not wait_for, which can swallow the cancellation that says that the lane has closed.
            async with asyncio.timeout(_GREETING_SECONDS):
                ticket = await lane.messages.get()
            body = ticket[:-_SIGNATURE_BYTES]
            if hmac.compare_digest(ticket[-_SIGNATURE_BYTES:], self._sign(b"ticket", body)):
                lane.socket.send(self._sign(b"proof", ticket))
                digest, _, identity = body[_NONCE_BYTES:].decode().partition(" ")
                await self._serve_with_regions(lane, ticket, Caller(identity, bytes.fromhex(digest)))
        except (TimeoutError, asyncio.CancelledError):
            pass
        finally:
            lane.socket.close()

    async def _serve_with_regions(self, lane: "_Lane", ticket: bytes, caller: Caller) -> None:
        app, limit = self._app, self._app.config.shared_bytes or 0
        regions = self._regions_by_ticket.setdefault(
            ticket, ClientRegions(app.workers, app.metrics.shared_bytes, limit)
        )
        regions.lanes += 1
        try:
            await lane.serve(regions, caller)
        finally:
            regions.lanes -= 1
            if not regions.lanes:
                self._regions_by_ticket.pop(ticket).close()

    def _sign(self, purpose: bytes, message: bytes) -> bytes:
        return hmac.digest(self._key, purpose + message, "sha256")


class _Lane(Exchange):
    """One lane. Its task is cancelled when its socket closes."""

    _regions: ClientRegions

    def __init__(self, app: AppContext, connection: socket.socket) -> None:
        super().__init__(app, self._send_message, app.tracker.new_request_id(), Caller())
        self.messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._task = asyncio.current_task()
        self.socket = AsyncMessageSocket(connection, self._take_message, self._end, _MAX_FRAME)

    async def serve(self, regions: ClientRegions, caller: Caller) -> None:
        self._regions, self._caller = regions, caller
        try:
            await self.run(self._frames())
        except InvalidArgumentError as error:
            with suppress(asyncio.CancelledError):
                await self._send_error(0, error)
        except ConvError:
            # No reply is sent: after one, the client would reuse memory that the worker may still write to.
            pass

    async def _frames(self) -> AsyncIterator[bytes]:
        while True:
            yield await self.messages.get()

    async def _receive_other(self, frame: pb.ClientFrame) -> None:
        if frame.HasField("unmap"):
            self._regions.unmap(frame.unmap)
        elif frame.HasField("map_bytes"):
            try:
                self._map(frame)
            except ConvError as error:
                await self._send_error(frame.request_id, error)
        else:
            await super()._receive_other(frame)

    async def _send_error(self, request_id: int, error: ConvError) -> None:
        if isinstance(error, WorkerStuckError):
            # After an answer, the client would use the request's memory again.
            self.socket.close()
        else:
            await super()._send_error(request_id, error)

    def _map(self, frame: pb.ClientFrame) -> None:
        self._app.auth.confirm(self._caller)
        region, descriptor = self._regions.map(frame.map_bytes)
        try:
            self.socket.send(pb.ServerFrame(request_id=frame.request_id, mapped=region).SerializeToString(), descriptor)
        except OSError as error:
            self._regions.unmap(region)
            raise OverloadedError(f"the server cannot hand over shared memory: {error}") from error

    def _take_message(self, message: bytes) -> None:
        # A client that sends without reading could otherwise fill this process's memory.
        if max(self.messages.qsize(), self.socket.backlog) > 2 * MAX_OPEN_REQUESTS:
            self.socket.close()
        else:
            self.messages.put_nowait(message)

    async def _send_message(self, message: bytes) -> None:
        self.socket.send(message)

    def _end(self) -> None:
        if self._task:
            self._task.cancel()
