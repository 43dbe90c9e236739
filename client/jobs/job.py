"""The handle of a batch job, and the RPCs that find jobs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import BackgroundTask
from convserve.client.common.keywords import parse_timeout
from convserve.client.common.results import JobStatus, from_message
from convserve.client.jobs.buffers import JobBuffers
from convserve.client.jobs.download import ItemResult, Page
from convserve.client.routing.server_pool import Server, ServerPool
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    JobNotFoundError,
    StorageError,
)
from convserve.core.messages import DIRECTIONS, JOB_SERVICE
from convserve.core.options import parse_bool, parse_int
from convserve.protos.v1 import convserve_pb2 as pb

# The interval between polls is this fraction of the time waited so far, within these limits.
_POLL_FRACTION, _MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 0.01, 0.5
_STATES = {number: name.removeprefix("JOB_STATE_").lower() for name, number in pb.JobState.items()}
_ERROR_CHOICES = ("raise", "return", "skip")


@dataclass(frozen=True)
class JobFailure:
    # The item's position in the job.
    item: int
    name: str
    error: ConvError


def status_of(job: pb.Job) -> JobStatus:
    return from_message(
        JobStatus,
        job,
        label=job.spec.shared.name,
        op="program" if job.spec.program else str(DIRECTIONS.require("direction", job.spec.direction)),
        program=job.spec.program or None,
        program_digest=job.spec.program_digest or None,
        sum=job.spec.sum,
        state=_STATES.get(job.state, "unknown"),
        first_failure=job.first_failure or None,
        obstacle=job.obstacle or None,
    )


def incomplete_error(status: JobStatus) -> ConvError | None:
    """For a job that has ended: the error that says why it did not finish its items, or None if it did."""
    reached = f"after {status.finished} of its {status.items} items"
    if status.state == "cancelled":
        return CancelledError(f"job {status.id} was cancelled {reached}")
    return None if status.state == "done" else StorageError(f"job {status.id} failed {reached}: {status.obstacle}")


class Job:
    """Made by `Client.submit` or `Client.job`. The job keeps running without this handle or its client."""

    def __init__(self, pool: ServerPool, server: Server, job_id: str) -> None:
        self._pool = pool
        self._server = server
        self._id = job_id

    @property
    def id(self) -> str:
        return self._id

    def status(self) -> JobStatus:
        return status_of(self._message())

    def wait(
        self, *, timeout: float | None = None, on_progress: Callable[[JobStatus], object] | None = None
    ) -> JobStatus:
        """Waits for the job to end. Failed items raise nothing here; the status counts them."""
        deadline, started = Deadline.after(parse_timeout(timeout)), time.monotonic()
        while True:
            status = status_of(self._unary("GetJob", pb.GetJobRequest(id=self._id), pb.Job, deadline.remaining()))
            if on_progress:
                on_progress(status)
            if status.state not in ("uploading", "running"):
                return status
            if not _sleep_before_poll(started, deadline):
                raise DeadlineExceededError(
                    f"job {self._id} has finished {status.finished} of {status.items} items within the timeout of "
                    f"{timeout:g} s, and goes on"
                )

    def results(self, *, start: int = 0, errors: str = "raise", named: bool = False) -> Iterator[Any]:
        """Yields each item's array in order as it becomes ready, or the one sum. `named` yields (name, array) pairs.

        A failed item raises its error. errors="return" yields the error instead, and "skip" yields nothing.
        """
        if errors not in _ERROR_CHOICES:
            raise InvalidArgumentError(f"errors is {errors!r}; use one of {', '.join(_ERROR_CHOICES)}")
        if parse_int("start", start) < 0:
            raise InvalidArgumentError(f"start is {start}; use the position of an item, from 0")
        if start and self.status().sum:
            raise InvalidArgumentError(f"start is {start}, but a job that sums has one result")
        pairs = self._named_results(pb.FetchResultsRequest(id=self._id, first_item=start), errors)
        return pairs if parse_bool("named", named) else (result for _, result in pairs)

    def failures(self) -> list[JobFailure]:
        """The failures among the items that have finished so far."""
        results = self._item_results(pb.FetchResultsRequest(id=self._id, failures_only=True), wait=False)
        return [JobFailure(each.item, each.name, each.error) for each in results if each.error]

    def cancel(self) -> JobStatus:
        """Stops the job. The results so far can still be fetched."""
        return status_of(self._unary("CancelJob", pb.CancelJobRequest(id=self._id), pb.Job))

    def delete(self) -> None:
        """Deletes the job and its results, whether or not it has ended. Deleting it again does nothing."""
        self._unary("DeleteJob", pb.DeleteJobRequest(id=self._id), pb.DeleteJobReply)

    def __repr__(self) -> str:
        return f"Job({self._id!r})"

    def _unary(self, method: str, request: Any, reply_type: Any, timeout: float | None = None) -> Any:
        return self._pool.unary(f"/{JOB_SERVICE}/{method}", request, reply_type, timeout, self._server)

    def _message(self) -> pb.Job:
        job: pb.Job = self._unary("GetJob", pb.GetJobRequest(id=self._id), pb.Job)
        return job

    def _items(self) -> Iterator[pb.ListedItem]:
        request = pb.ListItemsRequest(id=self._id)
        while page := self._unary("ListItems", request, pb.ListItemsReply).items:
            yield from page
            request.first_item += len(page)

    def _named_results(self, request: pb.FetchResultsRequest, errors: str) -> Iterator[tuple[str, Any]]:
        for result in self._item_results(request):
            if result.error is None:
                yield result.name, result.array
            elif errors == "raise":
                raise result.error
            elif errors == "return":
                yield result.name, result.error
        if errors == "raise" and (error := incomplete_error(self.status())):
            raise error

    def _item_results(self, request: pb.FetchResultsRequest, wait: bool = True) -> Iterator[ItemResult]:
        with closing(JobBuffers(self._server.connection, self._pool.config)) as buffers:
            for page in self._pages(request, wait, buffers):
                results = page.take_results()
                if page.buffer:
                    buffers.give_back(page.buffer)
                while results:
                    yield results.pop(0)

    def _pages(self, request: pb.FetchResultsRequest, wait: bool, buffers: JobBuffers) -> Iterator[Page]:
        fetching, idle_since, nbytes = BackgroundTask(partial(self._fetch, request, buffers, 0)), time.monotonic(), 0
        while True:
            page = fetching.result()
            header, nbytes = page.header, page.nbytes or nbytes
            caught_up = header.next_item >= header.job.finished
            if header.last or (caught_up and not wait):
                yield page
                return
            if header.next_item > request.first_item:
                idle_since = time.monotonic()
            if caught_up and not header.results:
                _sleep_before_poll(idle_since, Deadline())
            request = pb.FetchResultsRequest(
                id=self._id,
                first_item=header.next_item,
                failures_only=request.failures_only,
                omit_data=request.omit_data,
            )
            # The next results are downloaded while the caller works on these.
            fetch, pid = partial(self._fetch, request, buffers, nbytes), os.getpid()
            fetching = BackgroundTask(fetch)
            yield page
            if os.getpid() != pid:
                # That download's thread and buffer are the parent's.
                fetching = BackgroundTask(fetch)

    def _fetch(self, request: pb.FetchResultsRequest, buffers: JobBuffers, expected_bytes: int) -> Page:
        def attempt(server: Server, deadline: Deadline) -> Page:
            buffer = None if request.omit_data or request.failures_only else buffers.take(expected_bytes, deadline)
            offered = pb.FetchResultsRequest(buffer=buffer.message if buffer else None)
            offered.MergeFrom(request)
            read = partial(Page, omit_data=request.omit_data, buffer=buffer)
            return server.channel.unary_stream(
                f"/{JOB_SERVICE}/FetchResults", offered.SerializeToString(), read, deadline
            )

        return self._pool.on_server(self._server, attempt, None)


def _sleep_before_poll(since: float, deadline: Deadline) -> bool:
    """Returns False, without sleeping, if the deadline leaves no time for another poll."""
    seconds = min(max(_POLL_FRACTION * (time.monotonic() - since), _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
    if (remaining := deadline.remaining()) is not None and remaining <= 2 * _MIN_POLL_SECONDS:
        return False
    cancellable_sleep(seconds if remaining is None else min(seconds, remaining / 2))
    return True


def find_job(pool: ServerPool, request: pb.GetJobRequest, timeout: float | None) -> tuple[Server, pb.Job]:
    """Raises JobNotFoundError only if every server says so."""
    failures: list[Exception] = []
    for server in sorted(pool.servers, key=lambda server: server.is_down):
        try:
            return server, pool.unary(f"/{JOB_SERVICE}/GetJob", request, pb.Job, timeout, server)
        except (ConnectionError, JobNotFoundError) as error:
            failures.append(error)
    raise min(failures, key=lambda error: isinstance(error, JobNotFoundError))


def list_jobs(pool: ServerPool) -> list[JobStatus]:
    found: dict[str, JobStatus] = {}
    for server in pool.servers:
        request: pb.ListJobsRequest | None = pb.ListJobsRequest()
        while request:
            page = pool.unary(f"/{JOB_SERVICE}/ListJobs", request, pb.ListJobsReply, None, server)
            found |= {job.id: status_of(job) for job in page.jobs}
            request = pb.ListJobsRequest(page_token=page.next_page_token) if page.next_page_token else None
    return sorted(found.values(), key=lambda status: status.created)
