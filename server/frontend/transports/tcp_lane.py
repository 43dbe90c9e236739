"""One TCP lane. A thread of its own reads its records, so a slow client holds up nothing else.

A record with a handle is a direct call, which that thread makes. A record with a Request goes to the event loop, and
is served as on gRPC.
"""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import closing

from convserve.core.chunks import encode_head
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.records import CALL, DECLINED, FRAME, MAX_REQUEST_BYTES, MAX_UNSTRIPED_BYTES, answer_record
from convserve.core.tcp_socket import TcpSocket
from convserve.core.waiting import SocketWaiter
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.header import Header, error_frame, parse_header
from convserve.server.frontend.transports.stripes import Stripes
from convserve.server.frontend.transports.tcp_direct import DirectCalls
from convserve.server.metrics.request_log import abandonment
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.reply import serialised_reply
from convserve.server.requests.request import SendEarly, TensorRequest
from convserve.server.requests.tracker import RequestInfo

# In each direction.
MAX_STRIPES = 8
# After this long with no call, a lane gives its staging memory back.
_IDLE_SECONDS = 1.0

log = logging.getLogger(__name__)


class TcpLane:
    def __init__(self, app: AppContext, opened: TcpSocket, caller: Caller, on_ended: Callable[[], object]) -> None:
        self.caller = caller
        self.has_untracked_call = False
        self._app = app
        self._socket = opened
        self._on_ended = on_ended
        self._loop = asyncio.get_running_loop()
        self._id = app.tracker.new_request_id()
        self._numbers = itertools.count(1)
        self._stripes = Stripes()
        self._direct = DirectCalls(app, opened, caller, self._id)
        self._waiter = SocketWaiter(opened, opened.connection)
        # The request on the event loop, and what it has for the thread to send. None says that it has ended.
        self._request: TensorRequest | None = None
        self._outgoing: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self._has_begun = False
        threading.Thread(target=self._serve, name="convserve-lane", daemon=True).start()
        app.tracker.streams.add(self)

    @property
    def socket_count(self) -> int:
        return 1 + len(self._stripes)

    @property
    def takes_stripe(self) -> bool:
        return not self._has_begun and len(self._stripes) < 2 * MAX_STRIPES

    def add_stripe(self, opened: TcpSocket) -> None:
        self._stripes.add(opened)

    def end(self, error: ConvError) -> None:
        if self._request:
            self._request.fail(error)
        self._socket.abort()
        self._stripes.abort()

    def check_token(self) -> None:
        try:
            self._app.auth.confirm(self.caller)
        except ConvError as error:
            self.end(error)

    def check_stalls(self) -> None:
        """The sockets do that themselves."""

    def stop_direct_calls(self) -> None:
        """The thread looks at the tracker before each call."""

    def _serve(self) -> None:
        try:
            while True:
                self._serve_record()
        except OSError:
            pass
        except Exception:
            log.exception("a TCP lane failed")
        finally:
            self._loop.call_soon_threadsafe(self._close)

    def _serve_record(self) -> None:
        opened, direct = self._socket, self._direct
        try:
            expires_at = time.monotonic() + _IDLE_SECONDS if direct.holds_memory else None
            self._waiter.wait(expires_at, self._app.tracker.lanes_may_spin)
        except TimeoutError:
            direct.release_memory()
            return
        timeout, handle, body_bytes, tensor_bytes = CALL.unpack(opened.receive(CALL.size))
        if body_bytes > MAX_REQUEST_BYTES or tensor_bytes > MAX_UNSTRIPED_BYTES:
            raise ConnectionAbortedError("the record is too long")
        body = opened.receive(body_bytes)
        self._app.tracker.stop_spinning()
        self.has_untracked_call = True
        try:
            if not handle:
                self._relay(body, tensor_bytes)
            elif not direct.call(handle, timeout, body, tensor_bytes):
                opened.send(answer_record(DECLINED))
        finally:
            self.has_untracked_call = False

    def _relay(self, head: bytes, tensor_bytes: int) -> None:
        self._has_begun = True
        tensors = tensor_bytes if self._stripes else self._socket.receive(tensor_bytes)
        running = asyncio.run_coroutine_threadsafe(self._run(head, tensors), self._loop)
        try:
            for buffers in iter(self._outgoing.get, None):
                self._socket.send(*buffers)
        except OSError:
            self._stripes.abort()
            raise
        finally:
            is_usable = running.result()
        if not is_usable:
            raise ConnectionAbortedError("the stripes may hold a part of the failed call")

    async def _run(self, head: bytes, tensors: bytes | int) -> bool:
        """`tensors` are the operands, or the size of the stripes' chunks. Returns whether the lane can go on."""
        app, request_id = self._app, f"{self._id}.{next(self._numbers)}"
        try:
            header = parse_header(head)
        except InvalidArgumentError as error:
            header = Header("unknown", error)
        info = header.info(self.caller, request_id, "tcp")
        try:
            with app.tracker.track(info):
                app.tracker.admit(info)
                with closing(header.open(app, info)) as self._request:
                    await self._run_and_reply(self._request, header, tensors)
            return True
        except ConvError as error:
            self._outgoing.put([answer_record(FRAME, error_frame(0, error, request_id))])
            return not self._stripes
        finally:
            self._request = None
            self._outgoing.put(None)

    async def _run_and_reply(self, request: TensorRequest, header: Header, tensors: bytes | int) -> None:
        if request.prepared.options.as_values:
            raise InvalidArgumentError("a TCP lane sends results only as bytes")
        if isinstance(tensors, int):
            async with self._stripes.moving(request, tensors) as transfer:
                self._outgoing.put([await self._answer(request, header, transfer.send_early)])
            return
        if request.prepared.received_bytes + request.prepared.sent_bytes > MAX_UNSTRIPED_BYTES:
            raise InvalidArgumentError(f"operands and results of over {MAX_UNSTRIPED_BYTES} bytes need stripes")
        if len(tensors) != request.missing_bytes:
            raise InvalidArgumentError(f"{len(tensors)} bytes follow the request, not {request.missing_bytes}")
        request.receive(memoryview(tensors))
        handle = self._direct.prepare(request) if header.wants_handle else 0
        self._outgoing.put([await self._answer(request, header, None, handle), *map(bytes, request.outgoing)])

    async def _answer(
        self, request: TensorRequest, header: Header, send_early: SendEarly | None, handle: int = 0
    ) -> bytes:
        # A client sends nothing here while it waits, so anything to read means that it has gone.
        descriptor = self._socket.connection.fileno()
        self._loop.add_reader(descriptor, self._abandon, request.info)
        try:
            results = await header.run(request, send_early)
        finally:
            self._loop.remove_reader(descriptor)
        frame = encode_head(0, serialised_reply(request, results, header.wants_stats))
        return answer_record(FRAME, frame + pb.ServerFrame(handle=handle).SerializeToString())

    def _abandon(self, info: RequestInfo) -> None:
        self._loop.remove_reader(self._socket.connection.fileno())
        self.end(abandonment(info.deadline - time.monotonic()))

    def _close(self) -> None:
        self._app.tracker.streams.discard(self)
        self._on_ended()
        self._direct.close()
        self._stripes.close()
        self._socket.connection.close()
