"""The gRPC handlers of jobs. The disk is left to threads, so that other requests do not wait for it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from convserve.core.chunks import CHUNK_BYTES, decode_frame, encode_chunk
from convserve.core.errors import ConvError, DeadlineExceededError, InvalidArgumentError
from convserve.core.messages import JOB_SERVICE
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.desk import Desk, Visit, parse
from convserve.server.frontend.handlers import Context, answering, unary
from convserve.server.jobs.archive import Archive
from convserve.server.jobs.spool import INPUTS, RESULTS
from convserve.server.jobs.store import storage_errors
from convserve.server.jobs.uploads import Upload

_Outcome = TypeVar("_Outcome")

_THREADS = 4


class JobService:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._archive = Archive(desk.config)
        self._threads = ThreadPoolExecutor(_THREADS, "jobs")
        self._flushing: asyncio.Future[None] | None = None

    def handler(self) -> grpc.GenericRpcHandler:
        archive = self._archive
        simple: dict[tuple[str, str], Callable[[str, Any], Any]] = {
            ("get_job", "GetJob"): archive.get,
            ("list_jobs", "ListJobs"): archive.list_page,
            ("cancel_job", "CancelJob"): archive.cancel,
            ("delete_job", "DeleteJob"): archive.delete,
        }
        handlers = {
            method: unary(self._desk, op, method, partial(self._for_caller, work))
            for (op, method), work in simple.items()
        }
        handlers["SubmitJob"] = grpc.stream_unary_rpc_method_handler(self._submit)
        handlers["FetchResults"] = grpc.unary_stream_rpc_method_handler(self._fetch)
        return grpc.method_handlers_generic_handler(JOB_SERVICE, handlers)

    async def _for_caller(self, work: Callable[[str, Any], Any], visit: Visit, request: Any) -> Any:
        return await self._on_disk(self._archive.store.with_room, partial(work, visit.caller.identity, request))

    async def _submit(self, frames: AsyncIterator[bytes], context: Context) -> bytes:
        with answering(self._desk, "submit_job", context) as visit:
            self._desk.admit(visit)
            frames = aiter(frames)
            first = parse(pb.SubmitFrame, await self._next(frames) or b"")
            if not first.HasField("request"):
                raise InvalidArgumentError("the first frame must have the request")
            limits = max((each.limits for each in self._desk.crew.facts.values()), key=lambda each: each.tensor_bytes)
            upload = await self._open(partial(Upload, self._archive, limits, visit.caller.identity, first.request))
            try:
                await self._receive(frames, upload)
                job = await self._on_disk(upload.commit)
            finally:
                # The next segment needs the lock that this gives up.
                await asyncio.shield(self._on_disk(upload.close))
            self._desk.metrics.job_news.add(1)
            if not first.request.last and (self._flushing is None or self._flushing.done()):
                self._flushing = self._on_disk(self._flush, job.id)
            return job.SerializeToString()
        return b""

    async def _open(self, make: Callable[[], Upload]) -> Upload:
        opening = self._on_disk(make)
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(lambda done: done.exception() or self._on_disk(done.result().close))
            raise

    async def _receive(self, frames: AsyncIterator[bytes], upload: Upload) -> None:
        """Each chunk is written while the next arrives."""
        writing = None
        try:
            for number in itertools.count(2):
                data = await self._next(frames)
                if writing:
                    await writing
                if data is None:
                    return
                writing = self._on_disk(upload.write, _chunk_in(data, number))
        finally:
            if writing:
                writing.cancel()

    async def _next(self, frames: AsyncIterator[bytes]) -> bytes | None:
        return await self._unless_stalled(anext(frames, None))

    async def _fetch(self, data: bytes, context: Context) -> None:
        with answering(self._desk, "fetch_results", context) as visit:
            self._desk.admit(visit)
            request = parse(pb.FetchResultsRequest, data)
            results, extents = await self._on_disk(self._archive.results, visit.caller.identity, request)
            # Left to a write that stalls, they would be sent twice.
            await context.send_initial_metadata(())
            frames = self._frames(request.id, extents)
            frame: bytes | None = pb.ResultsFrame(number=1, results=results).SerializeToString()
            while frame is not None:
                following = self._on_disk(next, frames, None)
                try:
                    await self._unless_stalled(context.write(frame))
                    frame = await following
                except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError) as error:
                    # The client has gone.
                    raise asyncio.CancelledError from error
                finally:
                    following.cancel()

    def _frames(self, job_id: str, extents: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        buffer, filled, numbers = memoryview(bytearray(CHUNK_BYTES if extents else 0)), 0, itertools.count(2)
        if extents:
            with closing(self._archive.spool.open(job_id, RESULTS)) as file:
                for offset, nbytes in extents:
                    while nbytes:
                        count = min(nbytes, CHUNK_BYTES - filled)
                        file.read(offset, buffer[filled : filled + count])
                        offset, nbytes, filled = offset + count, nbytes - count, filled + count
                        if filled == CHUNK_BYTES:
                            yield encode_chunk(next(numbers), buffer)
                            filled = 0
        if filled:
            yield encode_chunk(next(numbers), buffer[:filled])

    def _flush(self, job_id: str) -> None:
        """Beside the rest of the upload, so that its acknowledgement has little left to wait for."""
        with suppress(ConvError, OSError), closing(self._archive.spool.open(job_id, INPUTS)) as file:
            file.sync()

    async def _unless_stalled(self, step: Awaitable[_Outcome]) -> _Outcome:
        seconds = self._desk.config.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await step
        except TimeoutError:
            raise DeadlineExceededError(
                f"no frame moved for the server's stall_seconds limit of {seconds:g} s"
            ) from None

    def _on_disk(self, work: Callable[..., _Outcome], *arguments: Any) -> "asyncio.Future[_Outcome]":
        def guarded() -> _Outcome:
            with storage_errors():
                return work(*arguments)

        return asyncio.get_running_loop().run_in_executor(self._threads, guarded)


def _chunk_in(data: bytes, number: int) -> memoryview:
    decoded = decode_frame(data)
    if not decoded:
        frame = parse(pb.SubmitFrame, data)
        decoded = frame.number, None if frame.HasField("chunk") else b"", memoryview(frame.chunk)
    if decoded[0] != number or decoded[1] is not None:
        raise InvalidArgumentError(f"frame {number} must have that number, and a chunk")
    return decoded[2]
