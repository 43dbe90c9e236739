"""Shared-memory lanes: Exchange streams on a Unix socket, for clients on this host."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

from convserve.core.chunks import encode_head
from convserve.core.errors import ConvError, InvalidArgumentError, OverloadedError
from convserve.core.messages import LANE_SOCKET_PREFIX
from convserve.core.records import MAX_REQUEST_BYTES
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.exchange import MAX_OPEN_REQUESTS, Exchange
from convserve.server.frontend.transports.header import Header
from convserve.server.frontend.transports.sockets import accept_all
from convserve.server.frontend.transports.tickets import Tickets
from convserve.server.ipc.async_socket import AsyncMessageSocket
from convserve.server.ipc.worker_protocol import DirectCaller
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.direct import DirectLink, prepared_task
from convserve.server.requests.reply import serialised_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.worker_client import WorkerStuckError

_GREETING_SECONDS = 5.0


class ShmListener:
    def __init__(self, app: AppContext, tickets: Tickets) -> None:
        self._app = app
        self._tickets = tickets
        self._regions_by_ticket: dict[bytes, ClientRegions] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Empty if the server shares no memory.
        self.name = LANE_SOCKET_PREFIX + secrets.token_hex(16) if app.config.shared_bytes else ""
        if self.name:
            listener = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX, backlog=1024)
            listener.setblocking(False)
            self._accepting = asyncio.create_task(accept_all(listener, self._start))

    def regions_of(self, ticket: bytes) -> ClientRegions | None:
        return self._regions_by_ticket.get(ticket)

    def _start(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._serve(connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        lane = _Lane(self._app, connection)
        try:
            # Not wait_for, which can swallow the cancellation that says that the lane has closed.
            async with asyncio.timeout(_GREETING_SECONDS):
                ticket = await lane.messages.get()
            if caller := self._tickets.caller_of(ticket):
                lane.socket.send(self._tickets.proof(ticket))
                await self._serve_with_regions(lane, ticket, caller)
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


class _Lane(Exchange):
    """One lane. Its task is cancelled when its socket closes."""

    _transport = "shared_memory"
    _regions: ClientRegions

    def __init__(self, app: AppContext, connection: socket.socket) -> None:
        super().__init__(app, self._send_message, app.tracker.new_request_id(), Caller())
        self.messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._task = asyncio.current_task()
        self.socket = AsyncMessageSocket(connection, self._take_message, self._end, MAX_REQUEST_BYTES)
        self._link: DirectLink | None = None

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
        finally:
            if self._link:
                self._link.close()

    def stop_direct_calls(self) -> None:
        if link := self._link:
            self.has_untracked_call = True
            link.when_ended(lambda: setattr(self, "has_untracked_call", False))
            link.close(after_its_call=True)

    async def _run_and_reply(self, request_id: int, request: TensorRequest, header: Header) -> None:
        link, handle = self._prepare(request, header) if header.wants_handle else (None, 0)
        frame = encode_head(request_id, serialised_reply(request, await header.run(request), header.wants_stats))
        if not (link and link.is_open and link is self._link):
            self.socket.send(frame)
        elif end := link.take_callers_end():
            with end:
                added = pb.ServerFrame(handle=handle, has_direct_socket=True)
                try:
                    self.socket.send(frame + added.SerializeToString(), end.fileno())
                except OSError:
                    self.socket.send(frame)
        else:
            self.socket.send(frame + pb.ServerFrame(handle=handle).SerializeToString())

    def _prepare(self, request: TensorRequest, header: Header) -> tuple[DirectLink | None, int]:
        """Returns a direct socket to the request's worker and a handle on it, if the request can be repeated so."""
        if not (task := prepared_task(request)):
            return None, 0
        if header.wants_direct_socket or not (self._link and self._link.is_open):
            if self._link:
                self._link.close()
            caller = DirectCaller(self._regions.client, self._caller.identity, self._stream_id)
            self._link = DirectLink.open(request.worker, caller)
        if not self._link or self._link.worker is not request.worker:
            return None, 0
        return self._link, self._link.prepare(task)

    async def _frames(self) -> AsyncIterator[bytes]:
        while True:
            yield await self.messages.get()

    async def _receive_other(self, frame: pb.ClientFrame) -> None:
        if frame.HasField("unmap"):
            self._regions.unmap(frame.unmap)
        elif frame.HasField("map_bytes"):
            try:
                await self._map(frame)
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

    async def _map(self, frame: pb.ClientFrame) -> None:
        self._app.auth.confirm(self._caller)
        if frame.map_gpu:
            region, descriptor = await self._regions.map_on_gpu(frame.map_gpu, frame.map_bytes)
        else:
            region, descriptor = self._regions.map(frame.map_bytes)
        try:
            self.socket.send(pb.ServerFrame(request_id=frame.request_id, mapped=region).SerializeToString(), descriptor)
        except OSError as error:
            self._regions.unmap(region)
            raise OverloadedError(f"the server cannot hand over shared memory: {error}") from error
        finally:
            # A descriptor would keep the device's memory from being freed.
            if frame.map_gpu:
                os.close(descriptor)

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
