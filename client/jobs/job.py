"""A batch job on a server."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from convserve.client.calls.arrays import bytes_of
from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import BackgroundTask
from convserve.client.common.keywords import parse_timeout
from convserve.client.common.results import JobStatus, from_message
from convserve.client.routing.server_pool import Fleet, Server
from convserve.core.chunks import Assembler, decode_frame
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    StorageError,
    UnavailableError,
    error_for,
)
from convserve.core.messages import DIRECTIONS, DTYPES, JOB_SERVICE
from convserve.core.options import parse_bool, parse_int
from convserve.protos.v1 import convserve_pb2 as pb

# A pause is this share of the time waited so far.
_POLLING_SHARE, _SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.01, 0.5
_STATES = {number: name.removeprefix("JOB_STATE_").lower() for name, number in pb.JobState.items()}
_ERROR_CHOICES = ("raise", "return", "skip")


@dataclass(frozen=True)
class JobFailure:
    # Its position in the job.
    item: int
    name: str
    error: ConvError


class Outcome(NamedTuple):
    item: int
    name: str
    # None if it failed. So is the array, or if it was not asked for.
    spec: TensorSpec | None
    checksum: int
    array: Array | None
    error: ConvError | None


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


def unfinished(status: JobStatus) -> ConvError | None:
    """Why a job that has ended did not get through its items."""
    reached = f"after {status.finished} of its {status.items} items"
    if status.state == "cancelled":
        return CancelledError(f"job {status.id} was cancelled {reached}")
    return None if status.state == "done" else StorageError(f"job {status.id} failed {reached}: {status.obstacle}")


class Job:
    """Made by `Client.submit` or `Client.job`. The job goes on without it, and without its client."""

    def __init__(self, fleet: Fleet, server: Server, job_id: str) -> None:
        self._fleet = fleet
        self._server = server
        self._id = job_id

    @property
    def id(self) -> str:
        return self._id

    def status(self) -> JobStatus:
        return status_of(self._ask("GetJob", pb.GetJobRequest(id=self._id), pb.Job))

    def wait(
        self, *, timeout: float | None = None, on_progress: Callable[[JobStatus], object] | None = None
    ) -> JobStatus:
        """Until it has ended. Items that failed raise nothing here; the status counts them."""
        deadline, started = Deadline.after(parse_timeout(timeout)), time.monotonic()
        while True:
            status = status_of(self._ask("GetJob", pb.GetJobRequest(id=self._id), pb.Job, deadline.remaining()))
            if on_progress:
                on_progress(status)
            if status.state not in ("uploading", "running"):
                return status
            if not _pause(started, deadline):
                raise DeadlineExceededError(
                    f"job {self._id} has finished {status.finished} of {status.items} items within the timeout of "
                    f"{timeout:g} s, and goes on"
                )

    def results(self, *, start: int = 0, errors: str = "raise", named: bool = False) -> Iterator[Any]:
        """Each item's array in order, as it becomes ready; or the one sum. With `named`, each after its name.

        A failed item raises its error. With errors="return" that takes its place, and with "skip" nothing does.
        """
        if errors not in _ERROR_CHOICES:
            raise InvalidArgumentError(f"errors is {errors!r}; use one of {', '.join(_ERROR_CHOICES)}")
        if parse_int("start", start) < 0:
            raise InvalidArgumentError(f"start is {start}; use the position of an item, from 0")
        if start and self.status().sum:
            raise InvalidArgumentError(f"start is {start}, but a job that sums has one result")
        pairs = self._results(pb.FetchResultsRequest(id=self._id, first_item=start), errors)
        return pairs if parse_bool("named", named) else (result for _, result in pairs)

    def failures(self) -> list[JobFailure]:
        """Of the items that have finished so far."""
        outcomes = self._outcomes(pb.FetchResultsRequest(id=self._id, failures_only=True), waits=False)
        return [JobFailure(each.item, each.name, each.error) for each in outcomes if each.error]

    def cancel(self) -> JobStatus:
        """The results so far remain."""
        return status_of(self._ask("CancelJob", pb.CancelJobRequest(id=self._id), pb.Job))

    def delete(self) -> None:
        """With its results, whether or not it has ended. A repeat does nothing."""
        self._ask("DeleteJob", pb.DeleteJobRequest(id=self._id), pb.DeleteJobReply)

    def __repr__(self) -> str:
        return f"Job({self._id!r})"

    def _ask(self, method: str, request: Any, reply_type: Any, timeout: float | None = None) -> Any:
        return self._fleet.ask_one(self._server, f"/{JOB_SERVICE}/{method}", request, reply_type, timeout)

    def _results(self, request: pb.FetchResultsRequest, errors: str) -> Iterator[tuple[str, Any]]:
        for outcome in self._outcomes(request):
            if outcome.error is None:
                yield outcome.name, outcome.array
            elif errors == "raise":
                raise outcome.error
            elif errors == "return":
                yield outcome.name, outcome.error
        if errors == "raise" and (error := unfinished(self.status())):
            raise error

    def _outcomes(self, request: pb.FetchResultsRequest, waits: bool = True) -> Iterator[Outcome]:
        fetching, idle_since = BackgroundTask(partial(self._fetch, request)), time.monotonic()
        while True:
            head, outcomes = fetching.result()
            caught_up = head.next_item >= head.job.finished
            if head.last or (caught_up and not waits):
                yield from outcomes
                return
            if head.next_item > request.first_item:
                idle_since = time.monotonic()
            if caught_up and not outcomes:
                _pause(idle_since, Deadline())
            request = pb.FetchResultsRequest(
                id=self._id, first_item=head.next_item, failures_only=request.failures_only, omit_data=request.omit_data
            )
            # The next ones arrive while the caller has these.
            fetching = BackgroundTask(partial(self._fetch, request))
            while outcomes:
                yield outcomes.pop(0)

    def _fetch(self, request: pb.FetchResultsRequest) -> tuple[pb.Results, list[Outcome]]:
        path, data = f"/{JOB_SERVICE}/FetchResults", request.SerializeToString()

        def attempt(server: Server, deadline: Deadline) -> tuple[pb.Results, list[Outcome]]:
            return server.connection.channel.unary_stream(
                path, data, lambda frames: _read(frames, request.omit_data), deadline
            )

        return self._fleet.persist(lambda failed: self._server, attempt, None)


def _pause(since: float, deadline: Deadline) -> bool:
    """False, at once, if the deadline is that close."""
    seconds = min(max(_POLLING_SHARE * (time.monotonic() - since), _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
    if (left := deadline.remaining()) is not None and left <= 2 * _SHORTEST_PAUSE_SECONDS:
        return False
    cancellable_sleep(seconds if left is None else min(seconds, left / 2))
    return True


def _read(frames: Iterator[bytes], omit_data: bool) -> tuple[pb.Results, list[Outcome]]:
    head = pb.ResultsFrame.FromString(next(frames, b"")).results
    outcomes = [_outcome(result, omit_data) for result in head.results]
    assembler = Assembler(bytes_of(each.array) for each in outcomes if each.array is not None)
    for data in frames:
        decoded = decode_frame(data)
        assembler.pour(decoded[2] if decoded else memoryview(pb.ResultsFrame.FromString(data).chunk))
    if assembler.missing or not head.HasField("job"):
        raise UnavailableError("the server's reply was cut short")
    for index, each in enumerate(outcomes):
        if each.array is not None and zlib.crc32(bytes_of(each.array)) != each.checksum:
            error = StorageError(f"{each.name}: its result is damaged on the server's disk")
            outcomes[index] = each._replace(spec=None, array=None, error=error)
    return head, outcomes


def _outcome(result: pb.JobResult, omit_data: bool) -> Outcome:
    if result.HasField("error"):
        named = f"item {result.item}" if result.name in ("", str(result.item)) else result.name
        error = error_for(result.error.reason, f"{named}: {result.error.message}")
        return Outcome(result.item, result.name, None, 0, None, error)
    spec = TensorSpec(DTYPES.require("dtype", result.tensor.dtype), tuple(result.tensor.shape))
    array = None if omit_data else np.empty(spec.shape, spec.dtype.numpy)
    return Outcome(result.item, result.name, spec, result.tensor.checksum, array, None)
