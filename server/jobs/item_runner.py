"""Runs one item of a job, from the spool through a worker and back, as a request like any other."""

import asyncio
import time
import zlib
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from convserve.core.dtypes import Array
from convserve.core.errors import (
    ConvError,
    OverloadedError,
    StorageError,
    TensorNotFoundError,
    TooLargeError,
    UnavailableError,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.common.errors import DeviceFullError, SuspendedError
from convserve.server.jobs import items
from convserve.server.jobs.disk_batches import DiskBatches
from convserve.server.jobs.records import ItemRow, JobRow
from convserve.server.jobs.spool import SpoolFile
from convserve.server.programs.store import StoredProgram
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.operands import Sources
from convserve.server.requests.prepared import PreparedRequest
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.worker_client import WorkerClient
from convserve.server.tasks import Result

# An offset in the inputs, and the checksum of what lies there.
_SpooledInput = tuple[int, int]

_RETRY_SECONDS = 0.1
# Another program may have the device's memory for a while.
_SHORTAGE_SECONDS = 60.0


class Finished(NamedTuple):
    row: ItemRow
    # The result of an item that is to be summed.
    addend: Array | None = None
    # Why the item failed, unless it had failed at upload.
    failure: str = ""


class ItemRunner:
    def __init__(
        self, app: AppContext, job: JobRow, inputs: SpoolFile, results: SpoolFile, program: StoredProgram | None
    ) -> None:
        self._app = app
        self._job_id = job.id
        self._spec = pb.JobSpec.FromString(job.spec)
        self._inputs, self._results, self._program = inputs, results, program
        if program and app.programs.path_of(program.header.name).exists():
            app.metrics.programs.add(program.header.name)
        self._caller = Caller(f"job:{job.id}")
        self._shared_extents = items.extents(self._spec.shared)[0]
        # For each worker, the ids of the job's own tensors that it holds.
        self._resident: dict[WorkerClient, dict[str, str]] = {}
        self._last_call: dict[Hashable, tuple[PreparedRequest, Sources]] = {}
        self._disk = DiskBatches()
        self._putting = asyncio.Lock()
        self._short_since: float | None = None
        self.stopped = False

    async def compute(self, row: ItemRow) -> Finished | None:
        """Returns None if the runner is stopped first. Raises any error that holds up the whole job."""
        if row.failed:
            return Finished(row)
        item = pb.JobItem.FromString(row.header)
        while not self.stopped:
            try:
                finished, self._short_since = await self._attempt(row, item), None
                return finished
            except SuspendedError:
                raise SuspendedError(
                    "workers have ended while they ran its next item, so it waits ten minutes"
                ) from None
            except ConvError as error:
                if not self._is_transient(error):
                    result = items.failure(row.number, item, error)
                    row = row._replace(result=result.SerializeToString(), failed=True)
                    return Finished(row, failure=items.describe_failure(result))
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    def close(self) -> None:
        while self._resident:
            self._forget(next(iter(self._resident)))

    def _is_transient(self, error: ConvError) -> bool:
        if isinstance(error, DeviceFullError):
            self._short_since = self._short_since or time.monotonic()
            return time.monotonic() - self._short_since < _SHORTAGE_SECONDS
        return isinstance(error, OverloadedError | TensorNotFoundError | UnavailableError)

    async def _attempt(self, row: ItemRow, item: pb.JobItem) -> Finished:
        worker, extents = self._app.workers.pick(), items.extents(item, row.input_at)[0]
        ids = self._resident[worker] if worker in self._resident else await self._put_shared(worker)
        spooled = [
            ((extents if holder is item else self._shared_extents)[name][0], getattr(holder, name).checksum)
            for name, holder in items.operands(self._spec, item).items()
            if holder is item or name not in ids
        ]
        with closing(self._open(self._prepare(item, ids), worker, str(row.number))) as request:
            try:
                await self._run(request, spooled)
            except TensorNotFoundError:
                if self._resident.get(worker) is ids:
                    self._forget(worker)
                raise
            (output,) = request.outgoing
            if self._spec.sum:
                (spec,) = request.prepared.results.values()
                return Finished(row, addend=np.frombuffer(bytes(output), spec.dtype.numpy))
            result = pb.JobResult.FromString(row.result)
            result.tensor.checksum = await self._disk.run(output.nbytes, lambda: self._write(row.result_at, output))
        return Finished(row._replace(result=result.SerializeToString()))

    def _prepare(self, item: pb.JobItem, ids: dict[str, str]) -> tuple[PreparedRequest, Sources]:
        """An item mostly has the shapes of the one before, and then its request is the same too."""
        key = items.signature(item), *ids.items()
        if key not in self._last_call:
            self._last_call = {key: items.prepare_item(self._spec, item, ids, self._program)}
        return self._last_call[key]

    async def _put_shared(self, worker: WorkerClient) -> dict[str, str]:
        async with self._putting:
            if worker not in self._resident:
                ids = {}
                for name, (offset, _) in self._shared_extents.items():
                    tensor = getattr(self._spec.shared, name)
                    # A shared tensor that has no room, or is damaged, is sent with each item that needs it.
                    with (
                        suppress(StorageError, TooLargeError),
                        closing(self._open(items.prepare_put(tensor), worker, name)) as request,
                    ):
                        ids[name] = Result(*(await self._run(request, [(offset, tensor.checksum)]))).tensor_id or ""
                self._resident[worker] = ids
            return self._resident[worker]

    def _forget(self, worker: WorkerClient) -> None:
        worker.free(list(self._resident.pop(worker).values()), self._caller.identity)

    def _open(self, call: tuple[PreparedRequest, Sources], worker: WorkerClient, name: str) -> TensorRequest:
        info = RequestInfo("unknown", self._caller, f"job-{self._job_id}.{name}", is_job=True)
        return TensorRequest(self._app, info, *call, worker=worker)

    async def _run(self, request: TensorRequest, spooled: Sequence[_SpooledInput]) -> Result:
        views = request.incoming
        await self._disk.run(sum(view.nbytes for view in views), lambda: self._read(spooled, views))
        request.mark_received()
        result: Result = (await request.run())[0]
        return result

    def _read(self, spooled: Sequence[_SpooledInput], views: Sequence[memoryview]) -> None:
        for (offset, checksum), view in zip(spooled, views, strict=True):
            self._inputs.read(offset, view)
            if zlib.crc32(view) != checksum:
                raise StorageError(
                    "an input does not match its checksum: it changed while it was sent, or is damaged on the server"
                )

    def _write(self, offset: int, output: memoryview) -> int:
        self._results.write(offset, output)
        return zlib.crc32(output)
