"""The gRPC handlers of jobs. The disk is left to threads, so that other requests do not wait for it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import grpc

from convserve.core.chunks import CHUNK_BYTES, encode_chunk
from convserve.core.errors import ConvError, InvalidArgumentError, TensorNotFoundError
from convserve.core.messages import JOB_SERVICE
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.disk_streams import DiskThreads, next_frame, receive_chunks, within_stall_limit
from convserve.server.frontend.handlers import Context, handling, unary
from convserve.server.frontend.transports.lanes import Lanes
from convserve.server.jobs.database import database_errors
from convserve.server.jobs.repository import JobRepository
from convserve.server.jobs.spool import INPUTS, RESULTS
from convserve.server.jobs.uploads import SegmentUpload
from convserve.server.requests.app import AppContext
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import parse

_THREADS = 4


class JobService:
    def __init__(self, app: AppContext, lanes: Lanes) -> None:
        self._app = app
        self._lanes = lanes
        self._repository = JobRepository(app.config)
        self._disk = DiskThreads("jobs", _THREADS, database_errors)
        self._flushing: asyncio.Future[None] | None = None

    def handler(self) -> grpc.GenericRpcHandler:
        repository = self._repository
        simple: dict[tuple[str, str], Callable[[str, Any], Any]] = {
            ("get_job", "GetJob"): repository.get,
            ("list_jobs", "ListJobs"): repository.list_page,
            ("list_items", "ListItems"): repository.list_items,
            ("cancel_job", "CancelJob"): repository.cancel,
            ("delete_job", "DeleteJob"): repository.delete,
        }
        handlers = {
            method: unary(self._app, op, method, partial(self._for_caller, work))
            for (op, method), work in simple.items()
        }
        handlers["SubmitJob"] = grpc.stream_unary_rpc_method_handler(self._submit)
        handlers["FetchResults"] = grpc.unary_stream_rpc_method_handler(self._fetch)
        return grpc.method_handlers_generic_handler(JOB_SERVICE, handlers)

    async def _for_caller(self, work: Callable[[str, Any], Any], info: RequestInfo, request: Any) -> Any:
        return await self._disk.run(work, info.caller.identity, request)

    async def _submit(self, frames: AsyncIterator[bytes], context: Context) -> bytes:
        with handling(self._app, "submit_job", context) as info, ExitStack() as held:
            self._app.tracker.admit(info)
            frames = aiter(frames)
            first = parse(pb.SubmitFrame, await next_frame(self._app, info, frames) or b"")
            if not first.HasField("request"):
                raise InvalidArgumentError("the first frame must have the request")
            buffer = held.enter_context(self._lanes.viewed(info.caller, first.request.buffer))
            if buffer is None and first.request.HasField("buffer"):
                raise TensorNotFoundError("this front end has mapped no such buffer for you; send chunks instead")
            limits = max((each.limits for each in self._app.workers.infos.values()), key=lambda each: each.tensor_bytes)
            begin = partial(
                SegmentUpload, self._repository, self._app.programs, limits, info.caller.identity, first.request
            )
            upload = await self._disk.open(begin)
            try:
                if buffer is not None:
                    await self._disk.run(upload.write, buffer[: upload.missing_bytes])
                await receive_chunks(self._app, info, frames, partial(self._disk.run, upload.write))
                job = await self._disk.run(upload.commit)
            finally:
                # The next segment needs the lock that this gives up.
                await asyncio.shield(self._disk.run(upload.close))
            self._app.metrics.job_updates.add(1)
            if not first.request.last and (self._flushing is None or self._flushing.done()):
                self._flushing = self._disk.run(self._flush, job.id)
            return job.SerializeToString()
        return b""

    async def _fetch(self, data: bytes, context: Context) -> None:
        with handling(self._app, "fetch_results", context) as info:
            self._app.tracker.admit(info)
            request = parse(pb.FetchResultsRequest, data)
            results, extents = await self._disk.run(self._repository.results, info.caller.identity, request)
            with self._lanes.viewed(info.caller, request.buffer) as buffer:
                if buffer is not None and 0 < sum(nbytes for _, nbytes in extents) <= buffer.nbytes:
                    await self._disk.run(self._read_into, buffer, request.id, extents)
                    results.in_buffer, extents = True, []
            # If a write that stalls sent the metadata, it would be sent twice.
            await context.send_initial_metadata(())
            frames = self._frames(request.id, extents)
            frame: bytes | None = pb.ResultsFrame(number=1, results=results).SerializeToString()
            while frame is not None:
                self._app.auth.confirm(info.caller)
                following = self._disk.run(next, frames, None)
                try:
                    await within_stall_limit(self._app, context.write(frame))
                    frame = await following
                except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError) as error:
                    # The client has gone.
                    raise asyncio.CancelledError from error
                finally:
                    following.cancel()

    def _read_into(self, buffer: memoryview, job_id: str, extents: Iterable[tuple[int, int]]) -> None:
        with closing(self._repository.spool.open(job_id, RESULTS, writable=False)) as file:
            for offset, nbytes in extents:
                file.read(offset, buffer[:nbytes])
                buffer = buffer[nbytes:]

    def _frames(self, job_id: str, extents: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        buffer, filled, numbers = memoryview(bytearray(CHUNK_BYTES if extents else 0)), 0, itertools.count(2)
        if extents:
            with closing(self._repository.spool.open(job_id, RESULTS, writable=False)) as file:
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
        """Syncs the inputs while the upload goes on, so that the last segment has little left to wait for."""
        with suppress(ConvError, OSError), closing(self._repository.spool.open(job_id, INPUTS)) as file:
            file.sync()
