"""Gets, lists, fetches, cancels, deletes and expires stored jobs. Every method blocks on the disk."""

import time
from contextlib import suppress

from convserve.core.errors import InvalidArgumentError, JobNotFoundError, OverloadedError, StorageError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.common import host
from convserve.server.common.config import Config
from convserve.server.jobs.database import JobDatabase, database_errors
from convserve.server.jobs.items import spec_of
from convserve.server.jobs.markers import CANCELLED, DELETED
from convserve.server.jobs.records import ItemRow, JobRow, State
from convserve.server.jobs.spool import INPUTS, PROGRAM, RESULTS, Spool

_JOBS_PER_PAGE = 200
_RESULTS_PER_CALL, _RESULT_BYTES_PER_CALL = 128, 16 * 2**20
_ITEMS_SEARCHED_PER_CALL = 4096
_SECONDS_PER_DAY = 86_400


class JobRepository:
    def __init__(self, config: Config) -> None:
        self.folder = config.job_dir or config.state_dir / "jobs"
        self.database, self.spool = JobDatabase(self.folder), Spool(self.folder)
        self.quota = config.job_bytes
        self.retention_seconds = config.job_days * _SECONDS_PER_DAY

    def describe(self, job: JobRow) -> pb.Job:
        copied = ("id", "key", "items", "finished", "failed", "first_failure", "created")
        return pb.Job(
            **{name: getattr(job, name) for name in copied},
            spec=pb.JobSpec.FromString(job.spec),
            state=f"JOB_STATE_{job.state.upper()}",
            obstacle=job.obstacle or ("" if job.has_ended else self.spool.obstacle()),
            stored_bytes=job.charge,
            expires=None if job.state == State.RUNNING else job.changed + self.retention_seconds,
        )

    def get(self, owner: str, request: pb.GetJobRequest) -> pb.Job:
        if not request.key:
            return self.describe(self.database.job(request.id, owner))
        if job := self.by_key(owner, request.key):
            return self.describe(job)
        raise JobNotFoundError("no job of yours has this key")

    def by_key(self, owner: str, key: str) -> JobRow | None:
        for job in self.database.jobs("owner = ? AND key = ?", owner, key):
            if job.state != State.UPLOADING or job.boot == host.boot_id():
                return job
            if self.spool.has_only_results(job.id):
                # The row is from an older copy of the database. The results are kept for the newer one.
                self.database.remove(job.id)
            else:
                self.remove(job)
        return None

    def list_page(self, owner: str, request: pb.ListJobsRequest) -> pb.ListJobsReply:
        created, _, job_id = (request.page_token or "0").partition(" ")
        try:
            condition = "owner = ? AND (created, id) > (?, ?) ORDER BY created, id"
            jobs = self.database.jobs(condition, owner, float(created), job_id, limit=_JOBS_PER_PAGE)
        except ValueError:
            raise InvalidArgumentError("page_token is not one that ListJobs gave") from None
        token = f"{jobs[-1].created!r} {jobs[-1].id}" if len(jobs) == _JOBS_PER_PAGE else ""
        return pb.ListJobsReply(jobs=map(self.describe, jobs), next_page_token=token)

    def results(self, owner: str, request: pb.FetchResultsRequest) -> tuple[pb.Results, list[tuple[int, int]]]:
        """Returns the next results, and the offset and size of each run of bytes that is to follow them."""
        job = self.database.job(request.id, owner)
        reply, start = pb.Results(job=self.describe(job)), min(request.first_item, job.finished + 1)
        rows, end = self._finished_items(job, start, request.failures_only or reply.job.spec.sum)
        reply.next_item = max(end, request.first_item)
        extents, nbytes = list[tuple[int, int]](), 0
        for row in rows:
            if nbytes >= _RESULT_BYTES_PER_CALL:
                reply.next_item = row.number
                break
            reply.results.append(result := pb.JobResult.FromString(row.result))
            reply.results[-1].note = pb.JobItem.FromString(row.header).note
            if not (row.failed or request.omit_data):
                offset, size = row.result_at, spec_of(result.tensor).nbytes
                nbytes += size
                if extents and sum(extents[-1]) == offset:
                    offset, size = extents[-1][0], size + extents.pop()[1]
                extents.append((offset, size))
        reply.last = job.has_ended and reply.next_item >= job.finished
        wants_sum = reply.last and start <= job.items and not request.failures_only
        if wants_sum and job.state == State.DONE and job.sum and job.failed < job.items:
            total = reply.results.add(item=job.items, name="sum", tensor=pb.JobTensor.FromString(job.sum))
            extents += [] if request.omit_data else [(0, spec_of(total.tensor).nbytes)]
            reply.next_item = job.items + 1
        return reply, extents

    def list_items(self, owner: str, request: pb.ListItemsRequest) -> pb.ListItemsReply:
        job = self.database.job(request.id, owner)
        start = min(request.first_item, job.items)
        return pb.ListItemsReply(
            items=(
                pb.ListedItem(
                    item=pb.JobItem.FromString(row.header), succeeded=row.number < job.finished and not row.failed
                )
                for row in self.database.items(job, start, start + _RESULTS_PER_CALL)
            )
        )

    def cancel(self, owner: str, request: pb.CancelJobRequest) -> pb.Job:
        job = self.database.job(request.id, owner)
        # With the lock, the job cannot finish between the look and the marker.
        with self.database.write_lock():
            if not self.database.job(job.id).has_ended:
                self.database.markers.add(job.id, CANCELLED, self.spool.paths(job.id, INPUTS))
        self._finish_cancellation(job.id)
        return self.describe(self.database.job(job.id))

    def delete(self, owner: str, request: pb.DeleteJobRequest) -> pb.DeleteJobReply:
        with suppress(JobNotFoundError):
            self.remove(self.database.job(request.id, owner))
        return pb.DeleteJobReply()

    def drop_inputs(self, job: JobRow) -> JobRow:
        """Removes the inputs and the program of a job that has ended."""
        self.spool.remove(job.id, INPUTS)
        with self.database.writing(durably=False):
            job = self.database.job(job.id)
            # A job's program is counted with its rows, once it has any.
            program_bytes = self.spool.program_bytes(job.id) if job.items else 0
            self.spool.remove(job.id, PROGRAM)
            changes = {
                "row_bytes": job.row_bytes - program_bytes,
                "charge": job.charge - job.input_bytes - program_bytes,
            }
            return self.database.update(job, input_bytes=0, **changes)

    def remove(self, job: JobRow) -> None:
        """Once its marker is there, the job is gone for every reader."""
        self._mark_deleted(job)
        self._finish_deletion(job.id)

    def finish_marked(self) -> None:
        """Completes the deletions and cancellations that a full disk or a killed process left unrecorded."""
        markers = self.database.markers.read()
        for job_id in markers[DELETED]:
            self._finish_deletion(job_id)
        for job_id in markers[CANCELLED]:
            self._finish_cancellation(job_id)

    def clean_up(self) -> None:
        """Repairs damage, and removes the jobs that have expired and the inputs that a killed process has left."""
        if self._expired():
            # Looked at again, since an upload may just have been resumed.
            with self.database.write_lock():
                for job in self._expired():
                    self._mark_deleted(job)
            self.finish_marked()
        self.database.repair()
        for job in self.database.jobs("state NOT IN (?, ?) AND input_bytes", State.UPLOADING, State.RUNNING):
            if job.has_ended:
                with suppress(JobNotFoundError):
                    self.drop_inputs(job)

    def unknown_job_ids(self) -> set[str]:
        """The jobs that have files but no row, as after a lost database. Their files are never removed."""
        # A job's row is made before its files and removed after them, so the files are listed before and after.
        unknown = self.spool.job_ids() - {row[0] for row in self.database.rows("SELECT id FROM jobs")}
        return unknown and unknown & self.spool.job_ids()

    def _finished_items(self, job: JobRow, start: int, failures_only: bool) -> tuple[list[ItemRow], int]:
        """Returns the next few finished items, and the number to go on from."""
        if failures_only and not job.failed:
            return [], job.finished
        # Failures are picked here and not by the query, which would trust a flag that may be damaged.
        end = min(start + (_ITEMS_SEARCHED_PER_CALL if failures_only else _RESULTS_PER_CALL), job.finished)
        rows = [row for row in self.database.items(job, start, end) if row.failed or not failures_only]
        if any(row.is_damaged for row in rows):
            # Raises if they are missing because the job has just been deleted.
            self.database.job(job.id)
        return (rows[:_RESULTS_PER_CALL], rows[_RESULTS_PER_CALL].number) if rows[_RESULTS_PER_CALL:] else (rows, end)

    def _expired(self) -> list[JobRow]:
        limit = time.time() - self.retention_seconds
        return [
            job
            for job in self.database.jobs("state != ? AND changed < ?", State.RUNNING, limit)
            # In an older copy of the database, a job that has just finished may look like an abandoned upload.
            if job.changed < limit and (job.has_ended or self.spool.last_written(job.id) < limit)
        ]

    def _mark_deleted(self, job: JobRow) -> None:
        self.database.markers.add(job.id, DELETED, self.spool.paths(job.id, RESULTS, INPUTS))

    def _finish_deletion(self, job_id: str) -> None:
        """If this fails, the marker stays, and the deletion is tried again later."""
        with suppress(StorageError, OverloadedError), database_errors():
            # Files first, since the transactions need room.
            self.spool.remove(job_id)
            self.database.remove(job_id)
            self.database.markers.remove(job_id, DELETED)

    def _finish_cancellation(self, job_id: str) -> None:
        """If this fails, the marker stays, and the cancellation is tried again later."""
        with suppress(StorageError, OverloadedError), database_errors():
            with suppress(JobNotFoundError):
                if self.database.job(job_id).state == State.CANCELLED:
                    self.spool.remove(job_id, INPUTS)
                    with self.database.writing():
                        # A job that is read has the marker's state already, so writing it back records that.
                        job = self.database.update(self.database.job(job_id))
                    self.drop_inputs(job)
            self.database.markers.remove(job_id, CANCELLED)
