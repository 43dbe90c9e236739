"""What can be done with a stored job, apart from adding to it and running it. Every method blocks on the disk."""

import time
from contextlib import suppress

from convserve.core.errors import InvalidArgumentError, JobNotFoundError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server import host
from convserve.server.config import Config
from convserve.server.jobs.items import spec_of
from convserve.server.jobs.spool import INPUTS, PROGRAM, Spool
from convserve.server.jobs.store import JobRow, State, Store

_JOBS_PER_PAGE = 200
_RESULTS_PER_CALL, _RESULT_BYTES_PER_CALL = 128, 16 * 2**20
_SECONDS_PER_DAY = 86_400


class Archive:
    def __init__(self, config: Config) -> None:
        self.folder = config.job_dir or config.state_dir / "jobs"
        self.store, self.spool = Store(self.folder), Spool(self.folder)
        self.quota = config.job_bytes
        self.retention_seconds = config.job_days * _SECONDS_PER_DAY

    def describe(self, job: JobRow) -> pb.Job:
        copied = ("id", "key", "items", "finished", "failed", "first_failure", "obstacle", "created")
        return pb.Job(
            **{name: getattr(job, name) for name in copied},
            spec=pb.JobSpec.FromString(job.spec),
            state=f"JOB_STATE_{job.state.upper()}",
            stored_bytes=job.charge,
            expires=None if job.state == State.RUNNING else job.changed + self.retention_seconds,
        )

    def get(self, owner: str, request: pb.GetJobRequest) -> pb.Job:
        if not request.key:
            return self.describe(self.store.job(request.id, owner))
        if job := self.by_key(owner, request.key):
            return self.describe(job)
        raise JobNotFoundError("no job of yours has this key")

    def by_key(self, owner: str, key: str) -> JobRow | None:
        for job in self.store.jobs("owner = ? AND key = ?", owner, key):
            if job.state != State.UPLOADING or job.boot == host.boot_id():
                return job
            self.remove(job)
        return None

    def list_page(self, owner: str, request: pb.ListJobsRequest) -> pb.ListJobsReply:
        created, _, job_id = (request.page_token or "0").partition(" ")
        try:
            condition = "owner = ? AND (created, id) > (?, ?) ORDER BY created, id LIMIT ?"
            jobs = self.store.jobs(condition, owner, float(created), job_id, _JOBS_PER_PAGE)
        except ValueError:
            raise InvalidArgumentError("page_token is not one that ListJobs gave") from None
        token = f"{jobs[-1].created!r} {jobs[-1].id}" if len(jobs) == _JOBS_PER_PAGE else ""
        return pb.ListJobsReply(jobs=map(self.describe, jobs), next_page_token=token)

    def results(self, owner: str, request: pb.FetchResultsRequest) -> tuple[pb.Results, list[tuple[int, int]]]:
        """Also returns the offset and size of each tensor that is to follow."""
        job = self.store.job(request.id, owner)
        reply, start = pb.Results(job=self.describe(job)), min(request.first_item, job.finished + 1)
        sums = reply.job.spec.sum
        rows = self.store.items(job, start, job.finished, _RESULTS_PER_CALL, request.failures_only or sums)
        reply.next_item = (
            rows[-1].number + 1 if len(rows) == _RESULTS_PER_CALL else max(job.finished, request.first_item)
        )
        extents, nbytes = [], 0
        for row in rows:
            if nbytes >= _RESULT_BYTES_PER_CALL:
                reply.next_item = row.number
                break
            reply.results.append(result := pb.JobResult.FromString(row.result))
            if not (row.failed or request.omit_data):
                extents.append((row.result_at, spec_of(result.tensor).nbytes))
                nbytes += extents[-1][1]
        reply.last = job.has_ended and reply.next_item >= job.finished
        wants_sum = reply.last and start <= job.items and not request.failures_only
        if wants_sum and job.state == State.DONE and job.sum and job.failed < job.items:
            total = reply.results.add(item=job.items, name="sum", tensor=pb.JobTensor.FromString(job.sum))
            extents += [] if request.omit_data else [(0, spec_of(total.tensor).nbytes)]
            reply.next_item = job.items + 1
        return reply, extents

    def cancel(self, owner: str, request: pb.CancelJobRequest) -> pb.Job:
        job = self.store.job(request.id, owner)
        with self.store.changing():
            if not (job := self.store.job(job.id)).has_ended:
                job = self.store.update(job, state=State.CANCELLED, changed=time.time(), obstacle="")
        return self.describe(self.drop_inputs(job))

    def delete(self, owner: str, request: pb.DeleteJobRequest) -> pb.DeleteJobReply:
        with suppress(JobNotFoundError):
            self.remove(self.store.job(request.id, owner))
        return pb.DeleteJobReply()

    def drop_inputs(self, job: JobRow) -> JobRow:
        """Of a job that has ended."""
        self.spool.remove(job.id, INPUTS)
        with self.store.changing(durably=False):
            job = self.store.job(job.id)
            # A job's program is counted with its rows, once it has any.
            program_bytes = self.spool.program_bytes(job.id) * bool(job.items)
            self.spool.remove(job.id, PROGRAM)
            changes = {
                "row_bytes": job.row_bytes - program_bytes,
                "charge": job.charge - job.input_bytes - program_bytes,
            }
            return self.store.update(job, input_bytes=0, **changes)

    def tidy(self) -> None:
        """Removes the jobs that have expired, and what a killed process had not yet removed."""
        expired = ("state != ? AND changed < ?", State.RUNNING, time.time() - self.retention_seconds)
        if self.store.jobs(*expired):
            # Looked at again, since an upload may just have been resumed.
            with self.store.changing():
                for job in self.store.jobs(*expired):
                    self.store.remove(job)
        for job in self.store.jobs("state NOT IN (?, ?) AND input_bytes", State.UPLOADING, State.RUNNING):
            with suppress(JobNotFoundError):
                self.drop_inputs(job)
        # A job's row is older than its files, so the files are listed first.
        for job_id in self.spool.job_ids() - {row[0] for row in self.store.rows("SELECT id FROM jobs")}:
            self.spool.remove(job_id)

    def remove(self, job: JobRow) -> None:
        with self.store.changing():
            self.store.remove(job)
        self.spool.remove(job.id)
