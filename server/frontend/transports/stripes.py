"""The further sockets of a TCP lane, over which large tensors go side by side, each on a thread.

Every other stripe carries operands, and the rest results. So the first samples can go back while the last arrive.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from convserve.core.errors import CancelledError, ConvError, InvalidArgumentError
from convserve.core.records import MIN_STRIPE_CHUNK_BYTES
from convserve.core.tcp_socket import TcpSocket, stripe_chunks
from convserve.server.frontend.transports.sockets import failure_of
from convserve.server.requests.request import TensorRequest

_MAX_THREADS = 64


class Stripes:
    def __init__(self) -> None:
        self._sockets: list[TcpSocket] = []
        # It starts a thread only when all that it has are busy.
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "convserve-stripe")

    def __len__(self) -> int:
        return len(self._sockets)

    def add(self, opened: TcpSocket) -> None:
        self._sockets.append(opened)

    @asynccontextmanager
    async def moving(self, request: TensorRequest, chunk_bytes: int) -> AsyncIterator["StripedTransfer"]:
        """Receives the request's operands, and sends its results. Once the block ends, no thread uses its buffers."""
        if len(self._sockets) % 2 or chunk_bytes < MIN_STRIPE_CHUNK_BYTES:
            raise InvalidArgumentError(f"stripes come in pairs, with chunks of {MIN_STRIPE_CHUNK_BYTES} bytes or more")
        transfer = StripedTransfer(request, chunk_bytes, self._sockets[::2], self._sockets[1::2])
        try:
            transfer.start(self._threads)
            yield transfer
            await transfer.finish()
        except BaseException:
            self.abort()
            await transfer.cancel()
            raise

    def abort(self) -> None:
        for each in self._sockets:
            each.abort()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for each in self._sockets:
            each.connection.close()


class StripedTransfer:
    def __init__(
        self, request: TensorRequest, chunk_bytes: int, uploads: list[TcpSocket], downloads: list[TcpSocket]
    ) -> None:
        self._request = request
        self._chunk_bytes = chunk_bytes
        self._uploads, self._downloads = uploads, downloads
        self._loop = asyncio.get_running_loop()
        self._incoming, self._outgoing = request.incoming, request.outgoing
        self._operand_bytes, self._result_bytes = sum(map(len, self._incoming)), sum(map(len, self._outgoing))
        # For each stripe, the offset of the first of its chunks that it has not moved.
        self._received, self._sent = [0] * len(uploads), [0] * len(downloads)
        # How many of the results' bytes are there. The threads wait for it to change.
        self._computed = 0
        self._changed = threading.Condition()
        self._progress = asyncio.Event()
        self._failure: ConvError | None = None
        self._running: list[asyncio.Future[None]] = []

    def start(self, threads: ThreadPoolExecutor) -> None:
        for move, sockets, nbytes in (
            (self._receive, self._uploads, self._operand_bytes),
            (self._send, self._downloads, self._result_bytes),
        ):
            for stripe in range(len(sockets) if nbytes else 0):
                self._running.append(self._loop.run_in_executor(threads, self._run, move, stripe))

    async def send_early(self, part: memoryview) -> None:
        self._publish(self._computed + len(part))
        # The request then gives up such a part's memory.
        while self._request.discards_parts and min(self._sent) < self._computed and not self._failure:
            self._progress.clear()
            await self._progress.wait()

    async def finish(self) -> None:
        self._publish(self._result_bytes)
        await self._join()
        if self._failure:
            raise self._failure

    async def cancel(self) -> None:
        self._fail(CancelledError("the request has failed"))
        await self._join()
        # Its traceback may refer back to this transfer, and the cycle would hold the buffers.
        self._failure = None

    async def _join(self) -> None:
        for running in self._running:
            await running

    def _publish(self, nbytes: int) -> None:
        with self._changed:
            self._computed = nbytes
            self._changed.notify_all()

    def _fail(self, error: ConvError) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()
        self._progress.set()
        self._request.fail(error)
        for each in (*self._uploads, *self._downloads):
            each.abort()

    def _run(self, move: Callable[[int], None], stripe: int) -> None:
        try:
            move(stripe)
        except OSError as error:
            failure = failure_of(error, self._request.info.deadline - time.monotonic())
            self._loop.call_soon_threadsafe(self._fail, failure)

    def _receive(self, stripe: int) -> None:
        for offset, chunk in stripe_chunks(self._incoming, self._chunk_bytes, stripe, len(self._uploads)):
            self._note_received(stripe, offset)
            self._uploads[stripe].receive_into(chunk)
        self._note_received(stripe, self._operand_bytes)

    def _note_received(self, stripe: int, offset: int) -> None:
        with self._changed:
            before, self._received[stripe] = min(self._received), offset
            if count := min(self._received) - before:
                self._loop.call_soon_threadsafe(self._request.mark_received, count)

    def _send(self, stripe: int) -> None:
        for offset, chunk in stripe_chunks(self._outgoing, self._chunk_bytes, stripe, len(self._downloads)):
            while chunk:
                self._note_sent(stripe, offset)
                with self._changed:
                    while self._computed <= offset and not self._failure:
                        self._changed.wait()
                    if self._failure:
                        return
                    count = min(self._computed - offset, len(chunk))
                self._downloads[stripe].send(chunk[:count])
                offset, chunk = offset + count, chunk[count:]
        self._note_sent(stripe, self._result_bytes)

    def _note_sent(self, stripe: int, offset: int) -> None:
        self._sent[stripe] = offset
        if self._request.discards_parts:
            self._loop.call_soon_threadsafe(self._progress.set)
