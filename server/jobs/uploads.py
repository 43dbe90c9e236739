"""Stores one segment of a job: validates its items, reserves space, and commits. Every method blocks on the disk."""

import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing, suppress

from convserve.core.errors import (
    CancelledError,
    ConvError,
    InvalidArgumentError,
    JobNotFoundError,
    OverloadedError,
    TooLargeError,
)
from convserve.core.messages import DIRECTIONS, DTYPES, decode_policy, decode_settings
from convserve.core.problem import Direction
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.jobs import items
from convserve.server.jobs.database import database_errors
from convserve.server.jobs.records import ItemRow, JobRow, State
from convserve.server.jobs.repository import JobRepository
from convserve.server.jobs.spool import INPUTS, RESULTS, DamageError
from convserve.server.limits import DeviceLimits
from convserve.server.programs.store import ProgramStore, StoredProgram

_MAX_ITEMS = 4096
_MAX_KEY, _MAX_NAME, _MAX_MESSAGE = 256, 1024, 8192
# Charges for the database rows, so that the quota bounds the numbers of jobs and items too.
_JOB_CHARGE, _ITEM_CHARGE = 2**16, 2**9


class SegmentUpload:
    """Holds the job's lock until it is closed. Its methods may be called from different threads."""

    def __init__(
        self,
        repository: JobRepository,
        programs: ProgramStore,
        limits: DeviceLimits,
        owner: str,
        request: pb.SubmitRequest,
    ) -> None:
        _check(request)
        self._repository, self._database, self._limits, self._request = repository, repository.database, limits, request
        self._lock = threading.Lock()
        self._rows: list[ItemRow] = []
        self._validated: dict[Hashable, pb.JobTensor] = {}
        self._reserved = self._closed = False
        self._program: StoredProgram | None = None
        self._before = self._after = repository.by_key(owner, request.key) or self._add_job(owner)
        stored = pb.JobSpec.FromString(_require_usable(self._before).spec)
        # Files may have moved since, and an earlier client wrote no notes.
        if stored.HasField("shared"):
            stored.shared.note = request.spec.shared.note
        if stored != request.spec:
            other = "another version of its program, or another label" if request.spec.program else ""
            raise _reused(self._before, other or "other options or shared arguments")
        with ExitStack() as opened:
            if self._before.state == State.UPLOADING:
                self._open_files(opened)
            try:
                self._compare_with_stored()
                if request.spec.program and self._before.state == State.UPLOADING:
                    self._take_program(programs)
                self._reserve_space()
            except (ConvError, OSError):
                if not self._before.items:
                    repository.remove(self._before)
                raise
            self._files = opened.pop_all()

    @property
    def missing_bytes(self) -> int:
        return self._after.input_bytes - self._position

    def write(self, chunk: memoryview) -> None:
        if chunk.nbytes > self.missing_bytes:
            raise InvalidArgumentError(
                f"a chunk has {chunk.nbytes} bytes, but the items lack only {self.missing_bytes}"
            )
        # A repeated segment starts with bytes that are stored already.
        repeated = min(max(self._before.input_bytes - self._position, 0), chunk.nbytes)
        with self._lock:
            if repeated < chunk.nbytes:
                self._inputs.write(self._position + repeated, chunk[repeated:])
            self._position += chunk.nbytes

    def commit(self) -> pb.Job:
        if self.missing_bytes:
            raise InvalidArgumentError(f"the stream ended {self.missing_bytes} bytes short of the items' tensors")
        before, after, last = self._before, self._after, self._request.last
        if before.state != State.UPLOADING:
            return self._repository.describe(before)
        with self._lock:
            if self._closed:
                raise CancelledError("the upload was abandoned")
            if last:
                self._inputs.sync()
                self._results.sync()
                self._repository.spool.sync_names()
            # The job scheduler may have changed the job meanwhile.
            with self._database.writing(durably=last):
                job = _require_usable(self._database.job(before.id))
                self._database.put_items(self._rows)
                job = self._database.update(
                    job,
                    **{
                        name: getattr(after, name)
                        for name in ("items", "input_bytes", "result_bytes", "row_bytes", "sum")
                    },
                    failed=job.failed + after.failed - before.failed,
                    first_failure=job.first_failure or after.first_failure,
                    state=State.RUNNING if last else State.UPLOADING,
                    changed=time.time(),
                )
            self._reserved = False
        return self._repository.describe(job)

    def close(self) -> None:
        with self._lock, self._files, suppress(ConvError), database_errors():
            self._closed = True
            if self._reserved:
                self._release_reservation()

    def _add_job(self, owner: str) -> JobRow:
        request = self._request
        if request.first_item or request.known_items:
            raise InvalidArgumentError(
                "no job has this key: it was deleted, has expired, or its server's machine restarted; submit it again"
            )
        with self._database.writing(durably=False):
            # Another upload may have been quicker.
            for job in self._database.jobs("owner = ? AND key = ?", owner, request.key):
                return job
            self._require_quota(owner, _JOB_CHARGE)
            return self._database.add_job(owner, request.key, request.spec.SerializeToString(), _JOB_CHARGE)

    def _open_files(self, opened: ExitStack) -> None:
        spool, job = self._repository.spool, self._before
        if spool.has_only_results(job.id):
            # Unless the job has just ended or been removed, its row is from an older copy of the database.
            if any(each.state == State.UPLOADING for each in self._database.jobs("id = ?", job.id)):
                raise DamageError(f"job {job.id}, which has this key, lacks its inputs; delete it, or use another key")
            raise OverloadedError("the job has just ended; try again")
        self._inputs, self._results = (
            opened.enter_context(closing(spool.open(job.id, part, create=not job.items))) for part in (INPUTS, RESULTS)
        )
        if not self._inputs.try_lock():
            raise OverloadedError("another upload to this job is in progress; try again")
        try:
            self._before = self._after = _require_usable(self._database.job(job.id))
        except JobNotFoundError:
            if not job.items:
                # The files may have been created after the removal.
                spool.remove(job.id)
            raise OverloadedError("the job has just been removed; try again") from None

    def _take_program(self, programs: ProgramStore) -> None:
        spool, job = self._repository.spool, self._before
        if job.items:
            self._program = spool.program(job.id)
            return
        spool.keep_program(job.id, programs.get(self._request.spec.program).path)
        self._program = spool.program(job.id)
        self._program.require_digest(self._request.spec.program_digest)
        graph = self._program.header.graph
        if (len(graph.inputs), len(graph.outputs)) != (1, 1):
            raise InvalidArgumentError(
                f"the program has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs; a job takes one of each"
            )
        self._after = job._replace(row_bytes=job.row_bytes + spool.program_bytes(job.id))

    def _compare_with_stored(self) -> None:
        """Checks that a repeated segment has the items that the job has already."""
        job, request = self._before, self._request
        end = request.first_item + len(request.items)
        if request.first_item + request.known_items > job.items:
            raise InvalidArgumentError(f"the job has {job.items} items, so those from that number on must be sent")
        stored = self._database.items(job, request.first_item, end)
        for row, item in zip(stored, request.items, strict=False):
            if row.is_damaged:
                raise DamageError(f"job {job.id}, which has this key, is damaged; delete it, or use another key")
            earlier = pb.JobItem.FromString(row.header)
            earlier.note = item.note
            # A client may word an item's failure differently the second time.
            if earlier != item and not (earlier.failure and item.failure and earlier.name == item.name):
                raise _reused(job, f"another item {row.number} than {item.name or 'this one'}")
        if (end > job.items and job.state != State.UPLOADING) or (request.last and end < job.items):
            raise _reused(job, f"{job.items} items")

    def _reserve_space(self) -> None:
        """Gives each new item its offsets in the spool, and takes the quota and disk space for them."""
        before, request, repeated = self._before, self._request, 0
        for number, item in enumerate(request.items[request.known_items :], request.first_item + request.known_items):
            start = 0 if number else items.extents(request.spec.shared)[1]
            if number < before.items:
                repeated += items.extents(item, start)[1]
            else:
                self._add(number, item, self._after.input_bytes + start)
        after, self._position = self._after, before.input_bytes - repeated
        if self._rows:
            inputs, results = after.input_bytes - before.input_bytes, after.result_bytes - before.result_bytes
            # An upload that was killed may have left its own reservation.
            self._truncate_files()
            self._require_quota(before.owner, _charge(after) - before.charge)
            self._repository.spool.require_room(_charge(after) - _charge(before))
            if not self._database.has_reserve():
                self._database.make_reserve()
            with self._database.writing(durably=False):
                job = _require_usable(self._database.job(before.id))
                # Again, since another job of the owner's may have grown meanwhile.
                self._require_quota(job.owner, _charge(after) - job.charge)
                self._database.update(job, charge=_charge(after))
            self._reserved = True
            try:
                self._inputs.reserve(before.input_bytes, inputs)
                self._results.reserve(before.result_bytes, results)
            except OSError:
                self._release_reservation()
                raise

    def _add(self, number: int, item: pb.JobItem, input_at: int) -> None:
        job = self._after._replace(items=number + 1, input_bytes=items.extents(item, input_at)[1])
        result_at = job.result_bytes
        try:
            if (signature := items.signature(item)) not in self._validated:
                self._validated[signature] = self._validate_item(item)
            result = pb.JobResult(item=number, name=item.name, tensor=self._validated[signature])
            spec = items.spec_of(result.tensor)
            if not self._request.spec.sum:
                job = job._replace(result_bytes=result_at + spec.nbytes)
            elif job.sum is None:
                nbytes = spec.nbytes + 2 * items.running_sum(spec).nbytes
                job = job._replace(sum=result.tensor.SerializeToString(), result_bytes=nbytes)
            elif spec != (total := items.spec_of(pb.JobTensor.FromString(job.sum))):
                raise InvalidArgumentError(
                    f"its result is {spec.dtype} of shape {spec.shape}, but the sum is {total.dtype} of {total.shape}"
                )
        except (InvalidArgumentError, TooLargeError) as error:
            result = items.failure(number, item, error)
            job = job._replace(failed=job.failed + 1, first_failure=job.first_failure or items.describe_failure(result))
        blobs = item.SerializeToString(), result.SerializeToString()
        self._rows.append(ItemRow(job.id, number, *blobs, input_at, result_at, result.HasField("error")))
        # Twice their length, since long rows leave pages half empty.
        self._after = job._replace(row_bytes=job.row_bytes + _ITEM_CHARGE + 2 * sum(map(len, blobs)))

    def _validate_item(self, item: pb.JobItem) -> pb.JobTensor:
        """Returns the dtype and shape that the item's result will have."""
        if item.failure:
            raise InvalidArgumentError(item.failure)
        prepared, _ = items.prepare_item(self._request.spec, item, {}, self._program)
        self._limits.check(prepared.largest_bytes, prepared.operations)
        (result,) = prepared.results.values()
        dtype = prepared.specs["dy"].dtype if items.is_widened(self._request.spec, item) else result.dtype
        return pb.JobTensor(dtype=DTYPES.encode(dtype), shape=result.shape)

    def _require_quota(self, owner: str, more: int) -> None:
        ((held,),) = self._database.rows("SELECT total(charge) FROM jobs WHERE owner = ?", owner)
        if held + more > self._repository.quota:
            raise TooLargeError(
                f"{format_bytes(more)} more would pass the server's job_bytes limit of "
                f"{format_bytes(self._repository.quota)}, since your jobs hold {format_bytes(held)}; delete some"
            )

    def _truncate_files(self) -> None:
        self._inputs.truncate(self._before.input_bytes)
        self._results.truncate(self._before.result_bytes)

    def _release_reservation(self) -> None:
        self._truncate_files()
        with self._database.writing(durably=False):
            job = self._database.job(self._before.id)
            self._database.update(job, charge=_charge(job))


def _charge(job: JobRow) -> int:
    return _JOB_CHARGE + job.row_bytes + job.input_bytes + job.result_bytes


def _check(request: pb.SubmitRequest) -> None:
    spec = request.spec
    direction = "a program" if spec.program else DIRECTIONS.require("direction", spec.direction)
    has_options = spec.direction or spec.convolution.ByteSize() or spec.policy.ByteSize() or spec.shared.HasField("x")
    settings = decode_settings(spec.convolution)
    # These raise for what is invalid.
    decode_policy(spec.policy)
    items.operands(spec, spec.shared)
    given: Sequence[pb.JobItem] = request.items
    for wrong, message in (
        (not 0 < len(request.key.encode()) <= _MAX_KEY, f"key must have 1 to {_MAX_KEY} bytes"),
        (spec.program and has_options, "a program's job takes no direction, convolution, policy or shared tensor"),
        (bool(spec.program) != bool(spec.program_digest), "program and program_digest go together"),
        (spec.sum and direction is not Direction.WGRAD, f"sum is for wgrad, not {direction}"),
        (
            min(*settings.stride, *settings.dilation, settings.groups) < 1,
            "stride, dilation and groups must be 1 or more",
        ),
        (min(spec.convolution.padding, default=0) < 0, "padding must be 0 or more"),
        (len(given) > _MAX_ITEMS, f"a segment may have {_MAX_ITEMS} items"),
        (request.known_items > len(given), "known_items is more than the segment has"),
        (not (given or request.first_item), "a job needs at least one item"),
        (any(len(item.name.encode()) > _MAX_NAME for item in given), f"a name may have {_MAX_NAME} bytes"),
        (any(each.ByteSize() > _MAX_MESSAGE for each in (spec, *given)), "an item or the spec is too long"),
    ):
        if wrong:
            raise InvalidArgumentError(message)
    for item in (spec.shared, *given):
        items.extents(item)


def _require_usable(job: JobRow) -> JobRow:
    if job.state in (State.CANCELLED, State.FAILED):
        raise InvalidArgumentError(f"job {job.id}, which has this key, is {job.state}; delete it, or use another key")
    return job


def _reused(job: JobRow, difference: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"this key belongs to job {job.id}, which has {difference}; use another key")
