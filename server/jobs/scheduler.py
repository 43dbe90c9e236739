"""The process that runs jobs. To the workers it is one more front end, whose tasks give way to all others."""

import asyncio
import fcntl
import logging
import os
import socket
import time
from contextlib import suppress
from typing import IO

from convserve.core.errors import ConvError, JobNotFoundError, StorageError
from convserve.server.common import logs
from convserve.server.common.process import name_process
from convserve.server.jobs.database import database_errors
from convserve.server.jobs.job_runner import JobRunner
from convserve.server.jobs.records import JobRow, State
from convserve.server.jobs.repository import JobRepository
from convserve.server.jobs.spool import DamageError
from convserve.server.requests.app import AppContext, InheritedState
from convserve.server.requests.supervisor_client import SupervisorClient

_NICENESS = 5
_UPDATE_POLL_SECONDS, _DATABASE_POLL_SECONDS, _CLEAN_UP_SECONDS = 0.02, 1.0, 60.0
_TIME_SLICE_SECONDS, _BLOCKED_SECONDS = 1.0, 2.0

log = logging.getLogger(__name__)


def run(inherited: InheritedState, process_index: int, control: socket.socket) -> None:
    name_process("jobs")

    async def serve() -> None:
        app = AppContext(inherited, process_index, for_jobs=True)
        supervisor = SupervisorClient(control, app.workers, inherited.arena, inherited.metrics)
        scheduler = JobScheduler(app)
        await supervisor.can_start.wait()
        async with supervisor.ready() as tasks:
            os.nice(_NICENESS)
            tasks.create_task(scheduler.housekeeping())
            tasks.create_task(scheduler.work())
            # Whatever has not been checkpointed is computed again after the restart.
            await supervisor.should_drain.wait()

    asyncio.run(serve())


class JobScheduler:
    def __init__(self, app: AppContext) -> None:
        self._app = app
        self._repository = JobRepository(app.config)
        self._lock: IO[bytes] | None = None
        # When each owner last had a time slice, and until when each job is blocked, by time.monotonic().
        self._last_turns: dict[str, float] = {}
        self._blocked_until: dict[str, float] = {}
        self._last_error = ""
        self._unknown_ids: set[str] = set()

    async def work(self) -> None:
        updates = self._app.metrics.job_updates
        while True:
            seen, polled = updates.total(), time.monotonic()
            try:
                with database_errors():
                    # On a thread, since the first query may migrate the database.
                    job = next(iter(await asyncio.to_thread(self._runnable)), None) if self._holds_lock() else None
            except ConvError as error:
                job = None
                self._report(error)
            if job:
                await self._run_time_slice(job)
                await asyncio.sleep(0)
            while not job and updates.total() == seen and time.monotonic() - polled < _DATABASE_POLL_SECONDS:
                await asyncio.sleep(_UPDATE_POLL_SECONDS if self._lock else 5 * _UPDATE_POLL_SECONDS)

    async def housekeeping(self) -> None:
        period = min(_CLEAN_UP_SECONDS, self._repository.retention_seconds / 4)
        cleaned = searched = float("-inf")
        while True:
            try:
                with database_errors():
                    if time.monotonic() - searched > period:
                        searched = time.monotonic()
                        await asyncio.to_thread(self._report_unknown_files)
                    if self._lock and time.monotonic() - cleaned > period:
                        cleaned = time.monotonic()
                        await asyncio.to_thread(self._repository.clean_up)
                    if self._lock:
                        await asyncio.to_thread(self._repository.finish_marked)
                    await asyncio.to_thread(self._update_metrics)
            except ConvError as error:
                self._report(error)
            await asyncio.sleep(_DATABASE_POLL_SECONDS)

    def _holds_lock(self) -> bool:
        """Takes the job folder's lock if it can. Of the servers that share a folder, only the holder runs jobs."""
        if self._lock is None and self._repository.database.exists():
            lock = open(self._repository.folder / "lock", "ab")  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock = lock
            except BlockingIOError:
                lock.close()
        return self._lock is not None

    def _runnable(self) -> list[JobRow]:
        """The jobs that can run, in order: identities take turns, and each one's oldest job goes first."""
        now, condition = time.monotonic(), "state = ? OR (state = ? AND finished < items)"
        self._blocked_until = {job_id: until for job_id, until in self._blocked_until.items() if until > now}
        jobs = [
            job
            for job in self._repository.database.jobs(condition, State.RUNNING, State.UPLOADING)
            if not job.has_ended
        ]
        self._last_turns = {job.owner: self._last_turns.get(job.owner, 0.0) for job in jobs}
        free = (job for job in jobs if job.id not in self._blocked_until)
        return sorted(free, key=lambda job: (self._last_turns[job.owner], job.created))

    async def _run_time_slice(self, job: JobRow) -> None:
        def should_yield() -> bool:
            if time.monotonic() - self._last_turns.get(job.owner, 0.0) < _TIME_SLICE_SECONDS:
                return False
            self._last_turns[job.owner] = time.monotonic()
            return [each.id for each in self._runnable()[:1]] != [job.id]

        self._last_turns[job.owner] = time.monotonic()
        try:
            with database_errors():
                await JobRunner(self._app, self._repository, job).run(should_yield)
        except JobNotFoundError:
            pass
        except ConvError as error:
            await asyncio.to_thread(self._block, job, error)
        except Exception as error:
            # Ending this process would stop every other job too, again and again.
            log.exception("a job cannot be run", extra=logs.fields(job=job.id))
            await asyncio.to_thread(self._block, job, ConvError(f"the job failed in the server: {error!r}"))

    def _block(self, job: JobRow, error: ConvError) -> None:
        """Blocks the job for a moment, after which it resumes from its checkpoint. A damaged job fails for good."""
        self._blocked_until[job.id] = time.monotonic() + _BLOCKED_SECONDS
        database = self._repository.database
        ending = {"state": State.FAILED, "changed": time.time()} if isinstance(error, DamageError) else {}

        def note() -> None:
            with database.writing(durably=False):
                if not (current := database.job(job.id)).has_ended:
                    database.update(current, obstacle=str(error), **ending)

        with suppress(ConvError), database_errors():
            if not database.job(job.id).has_ended:
                self._report(error, job.id)
                database.retry_with_reserve(note)

    def _report(self, error: ConvError, job_id: str = "") -> None:
        if isinstance(error, StorageError):
            self._app.metrics.job_storage_failures.add(1)
        if str(error) != self._last_error:
            self._last_error = str(error)
            log.error("jobs are held up: %s", error, extra=logs.fields(job=job_id))

    def _report_unknown_files(self) -> None:
        unknown = self._repository.unknown_job_ids()
        if unknown - self._unknown_ids:
            log.error(
                "the job database does not know some jobs in the spool; it may have been lost or replaced by an older "
                "copy. Their files are kept: restore the database, or delete them",
                extra=logs.fields(
                    folder=self._repository.folder, jobs=len(unknown), ids=",".join(sorted(unknown)[:20])
                ),
            )
        self._unknown_ids = unknown

    def _update_metrics(self) -> None:
        metrics = self._app.metrics
        query = "SELECT state, count(*), total(items - finished), total(charge) FROM jobs GROUP BY state"
        by_state = {state: figures for state, *figures in self._repository.database.rows(query)}
        for state, counter in metrics.jobs.items():
            counter.set(by_state.get(state, [0])[0])
        metrics.pending_items.set(sum(by_state.get(state, [0, 0])[1] for state in (State.UPLOADING, State.RUNNING)))
        metrics.job_bytes.set(sum(figures[2] for figures in by_state.values()))
