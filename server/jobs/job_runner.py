"""Runs one job for a time slice: a few items at once, checkpointed in order.

An item counts as finished only in the transaction that follows the sync of its result. After a crash before that it is
computed again, into the same place, so each is recorded exactly once.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from convserve.core.dtypes import Array
from convserve.core.errors import JobNotFoundError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.common import logs
from convserve.server.jobs import items
from convserve.server.jobs.item_runner import Finished, ItemRunner
from convserve.server.jobs.records import ItemRow, JobRow, State
from convserve.server.jobs.repository import JobRepository
from convserve.server.jobs.running_sum import RunningSum
from convserve.server.jobs.spool import INPUTS, RESULTS, DamageError
from convserve.server.requests.app import AppContext

# Running at once. A job that must give way waits for them all, so beyond the least, only as many run as have just
# finished between two checkpoints with the same shapes.
_MIN_ITEMS_PER_DEVICE, _MAX_ITEMS_PER_DEVICE = 4, 32
_ITEMS_PER_QUERY = 128
_CHECKPOINT_SECONDS = 0.05

log = logging.getLogger(__name__)


class _Running(NamedTuple):
    task: asyncio.Task[Finished | None]
    signature: Hashable
    # The host memory that it holds.
    nbytes: int


class _Alike(NamedTuple):
    """Items in a row that have one signature."""

    signature: Hashable = None
    items: int = 0


class JobRunner:
    def __init__(self, app: AppContext, repository: JobRepository, job: JobRow) -> None:
        self._app = app
        self._repository = repository
        self._job = job
        self._sums = pb.JobSpec.FromString(job.spec).sum
        self._sum: RunningSum | None = None
        self._next_number = job.finished
        self._waiting: deque[ItemRow] = deque()
        self._running: deque[_Running] = deque()
        # The last items to finish since the latest checkpoint began, and before that.
        self._latest = self._quick = _Alike()
        self._unrecorded: list[Finished] = []
        self._checkpointing: asyncio.Future[JobRow] | None = None
        self._last_checkpoint = time.monotonic()
        # Most of the host's memory is left to interactive requests.
        self._max_bytes = min((app.config.inflight_bytes or 0) // 8, app.config.staging_bytes // 2)

    async def run(self, should_yield: Callable[[], bool]) -> None:
        """Until the job has nothing more to compute for now, has ended, or must let another have a turn."""
        spool = self._repository.spool
        with ExitStack() as held:
            inputs = held.enter_context(closing(spool.open(self._job.id, INPUTS)))
            self._results = held.enter_context(closing(spool.open(self._job.id, RESULTS)))
            program = spool.program(self._job.id) if pb.JobSpec.FromString(self._job.spec).program else None
            self._item_runner = ItemRunner(self._app, self._job, inputs, self._results, program)
            held.callback(self._item_runner.close)
            try:
                await self._work(should_yield)
            finally:
                # The running items use the files and the arena, so they are waited for and not cancelled.
                self._item_runner.stopped = True
                await asyncio.gather(*(each.task for each in self._running), return_exceptions=True)
                await asyncio.gather(*filter(None, [self._checkpointing]), return_exceptions=True)

    async def _work(self, should_yield: Callable[[], bool]) -> None:
        yielding = False
        while not self._job.has_ended:
            if not (yielding := yielding or should_yield()):
                self._start_items()
            if not self._running:
                break
            if not self._running[0].task.done():
                # What has finished is recorded even while the next item takes long.
                await asyncio.wait([self._running[0].task], timeout=_CHECKPOINT_SECONDS)
            while self._running and self._running[0].task.done():
                self._take(self._running.popleft())
            if self._checkpointing and self._checkpointing.done():
                self._job, self._checkpointing = self._checkpointing.result(), None
            if (
                self._unrecorded
                and not self._checkpointing
                and time.monotonic() - self._last_checkpoint > _CHECKPOINT_SECONDS
            ):
                self._checkpointing = self._start_checkpoint()
        if self._checkpointing:
            self._job = await self._checkpointing
        self._checkpointing = self._start_checkpoint()
        await self._checkpointing

    def _start_items(self) -> None:
        least = _MIN_ITEMS_PER_DEVICE * (devices := len(self._app.workers.infos))
        most = min(max(self._quick.items, least), _MAX_ITEMS_PER_DEVICE * devices)
        # Items start in groups, so that they are read and written in batches.
        if len(self._running) > most - most // 4:
            return
        while len(self._running) < most:
            if not self._waiting:
                self._job = self._repository.database.job(self._job.id)
                self._waiting += self._repository.database.items(
                    self._job, self._next_number, self._next_number + _ITEMS_PER_QUERY
                )
            if not self._waiting:
                return
            row = self._waiting[0]
            if row.is_damaged:
                raise DamageError(f"the record of item {row.number} is damaged in the server's job database")
            signature, nbytes = (None, 0) if row.failed else _signature_and_bytes(row)
            if len(self._running) >= least and signature != self._quick.signature:
                return
            if self._running and nbytes + sum([each.nbytes for each in self._running]) > self._max_bytes:
                return
            self._next_number = self._waiting.popleft().number + 1
            self._running.append(_Running(asyncio.create_task(self._item_runner.compute(row)), signature, nbytes))

    def _take(self, item: _Running) -> None:
        self._latest = _Alike(item.signature, self._latest.items * (item.signature == self._latest.signature) + 1)
        if (finished := item.task.result()) is not None:
            if finished.addend is not None:
                self._load_sum().add(finished.addend)
            self._unrecorded.append(finished._replace(addend=None))

    def _load_sum(self) -> RunningSum:
        # Read anew, since the first item that can be summed may have come only now.
        self._sum = self._sum or RunningSum(self._repository.database.job(self._job.id), self._results)
        return self._sum

    def _start_checkpoint(self) -> "asyncio.Future[JobRow]":
        batch, self._unrecorded, self._last_checkpoint = self._unrecorded, [], time.monotonic()
        self._quick, self._latest = self._latest, _Alike()
        job = self._repository.database.job(self._job.id)
        is_final = job.state == State.RUNNING and job.finished + len(batch) == job.items
        total = self._load_sum().total.copy() if self._sums and job.sum and (batch or is_final) else None
        return asyncio.ensure_future(asyncio.to_thread(self._checkpoint, job, batch, total, is_final))

    def _checkpoint(self, job: JobRow, batch: list[Finished], total: Array | None, is_final: bool) -> JobRow:
        if job.has_ended or not (batch or is_final):
            return job
        database, failures = self._repository.database, [each.failure for each in batch if each.failure]
        changes: dict[str, Any] = self._sum.save(total, is_final) if self._sum and total is not None else {}
        changes |= {"state": State.DONE, "changed": time.time()} if is_final else {}
        self._results.sync()
        with database.writing():
            if (job := database.job(job.id)).has_ended:
                return job
            if batch and batch[0].row.number != job.finished:
                raise JobNotFoundError("another server has taken the job over")
            database.put_items([each.row for each in batch])
            first_failure = job.first_failure or next(iter(failures), "")
            counts = {"finished": job.finished + len(batch), "failed": job.failed + len(failures)}
            job = database.update(job, **changes, **counts, first_failure=first_failure, obstacle="")
        for each in batch:
            self._app.metrics.job_items["failed" if each.row.failed else "succeeded"].add(1)
        if is_final:
            counts = {"items": job.items, "failed": job.failed}
            log.info("job done", extra=logs.fields(job=job.id, identity=job.owner, **counts))
            self._repository.drop_inputs(job)
        return job


def _signature_and_bytes(row: ItemRow) -> tuple[Hashable, int]:
    item, result = pb.JobItem.FromString(row.header), items.spec_of(pb.JobResult.FromString(row.result).tensor)
    return items.signature(item), items.extents(item)[1] + result.nbytes
