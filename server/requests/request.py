"""The life of one request that carries tensors, whichever way it came."""

import asyncio
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from convserve.core.chunks import CHUNK_BYTES, NO_BYTES, Assembler
from convserve.core.errors import ConvError
from convserve.server.requests.reply import Intake
from convserve.server.requests.worker_client import WorkerClient, WorkerStuckError
from convserve.server.tasks import BufferRef, Result, TaskContext, Transfer, spec_of_id

# Every part of a batch costs a whole run of its algorithm. Together they may take this long per byte uploaded,
# which is about an eighth of what a fast connection takes.
_SPARE_SECONDS_PER_BYTE = 1e-10
# An upload has stalled if it gains less than this between two looks.
_MIN_PROGRESS_BYTES = 2**16
_TRANSFER_PART_BYTES = 32 * 2**20
_EXPECTED_SECONDS = Result._fields.index("expected_seconds")

SendEarly = Callable[[memoryview], Awaitable[None]]


class Call:
    """It runs when its last byte has arrived, and must be closed."""

    def __init__(self, intake: Intake, timed: bool) -> None:
        # The one that has the ticket.
        self._worker = intake.worker
        self.intake = intake
        self._timed = timed
        self._assembler = Assembler(intake.incoming)
        self._missing_at_last_look = math.inf
        self._call_id: int | None = None
        self._outcome: Any = None
        self._failure: ConvError | None = None
        self._news: asyncio.Future[None] | None = None
        self._closed = False
        # What a put in parts is filling.
        self._unfinished_tensor: str | None = None

    @property
    def missing_bytes(self) -> int:
        return self._assembler.missing

    def has_stalled(self) -> bool:
        """Since it was last asked."""
        before, self._missing_at_last_look = self._missing_at_last_look, self._assembler.missing
        return self._assembler.missing > max(before - _MIN_PROGRESS_BYTES, 0)

    def receive(self, chunk: memoryview) -> None:
        if self._failure is None:
            try:
                self._assembler.pour(chunk)
            except ConvError as error:
                self._failure = error
            self._wake()

    def mark_received(self) -> None:
        """For a caller that has filled the intake's buffers itself."""
        self._assembler = Assembler(())

    def fail(self, error: ConvError) -> None:
        self._failure = self._failure or error
        self._wake()

    async def results(self, send_early: SendEarly | None = None) -> list[Any]:
        """The fields of each `Result`. Their bytes stay valid until `close`."""
        if self.intake.strays:
            await self._fetch_strays()
        if parts := self._parts(send_early is not None):
            results = [await self._run_in_parts(*parts, send_early)]
        else:
            if self._assembler.missing or self._failure:
                await self._until(lambda: not self._assembler.missing)
            results = await self._run()
        self.intake.count_bytes()
        return results

    def close(self) -> None:
        self._closed = True
        # A traceback refers back to this call, and the cycle would hold the request's bytes.
        self._failure = self._outcome = None
        if self._call_id is None:
            self.intake.release()
        else:
            self._worker.cancel(self._call_id)
        if self._unfinished_tensor:
            self._worker.free([self._unfinished_tensor], self.intake.info.caller.identity)

    async def _fetch_strays(self) -> None:
        """A resident operand on another device comes through host memory, as an array would."""
        intake = self.intake
        for (position, _, holder), place in zip(intake.strays, intake.places_for_strays(), strict=True):
            tensor_id, intake.places[position] = str(intake.places[position]), place
            await self._submit(holder, pickle.dumps(Transfer(spec_of_id(tensor_id))), [tensor_id, place])

    def _parts(self, may_send_early: bool) -> tuple[int, int] | None:
        """How many samples there are, and the fewest to take at once. The samples of a transfer are its bytes."""
        intake, form = self.intake, self.intake.layout.form
        if form.is_transfer and intake.overflows and not intake.layout.as_values:
            # Memory of its own is given up part by part, so that the tensor is never on this host twice.
            can_split = may_send_early if intake.outgoing else intake.incoming
            return (intake.layout.sizes[0], _TRANSFER_PART_BYTES) if can_split else None
        if not (may_send_early and intake.incoming and intake.layout.can_overlap and form.expected_seconds):
            return None
        nbytes = intake.incoming[-1].nbytes
        affordable = int(nbytes * _SPARE_SECONDS_PER_BYTE / form.expected_seconds)
        parts = min(affordable, nbytes // CHUNK_BYTES, form.separable_samples)
        return (form.separable_samples, -(-form.separable_samples // parts)) if parts > 1 else None

    async def _run_in_parts(self, count: int, step: int, send_early: SendEarly | None) -> Result:
        """Returns the parts' results as one, and leaves in `outgoing` what it has not sent."""
        intake, done, parts = self.intake, 0, []
        incoming, outgoing = (views[-1] if views else NO_BYTES for views in (intake.incoming, intake.outgoing))
        read, written = incoming.nbytes // count, outgoing.nbytes // count

        def ready() -> int:
            return count - -(-self._assembler.missing // read) if read else min(done + step, count)

        while True:
            await self._until(lambda: ready() >= min(done + step, count))  # noqa: B023
            end = ready()
            parts.append(Result(*(await self._run(None if end - done == count else (done, end)))[0]))
            self._unfinished_tensor = parts[0].tensor_id if end < count else None
            if end == count:
                break
            if send_early and written:
                await send_early(outgoing[done * written : end * written])
            intake.discard(end * read, end * written)
            done = end
        times = ("queue_seconds", "tuning_seconds", "transfer_seconds", "compute_seconds")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in times}
        intake.outgoing = [outgoing[done * written :]]
        return parts[0]._replace(**totals)

    async def _run(self, samples: tuple[int, int] | None = None) -> list[Any]:
        form, places = self.intake.layout.form, self.intake.places
        if self._unfinished_tensor:
            places = [*places, self._unfinished_tensor]
        await self._submit(self.intake.worker, form.task, places, samples)
        form.expected_seconds = self._outcome[0][_EXPECTED_SECONDS]
        return list(self._outcome)

    async def _submit(
        self, worker: WorkerClient, task: bytes, places: Sequence[BufferRef], samples: tuple[int, int] | None = None
    ) -> None:
        info = self.intake.info
        context = TaskContext(
            places,
            time.monotonic(),
            self._timed,
            samples,
            info.caller.identity,
            info.request_id,
            info.deadline,
            info.is_batch,
        )
        self._worker, self._call_id = worker, worker.run(task, context, self._done)
        await self._until(lambda: self._call_id is None)
        if isinstance(self._outcome, ConvError):
            raise self._outcome

    def _done(self, outcome: Any) -> None:
        if isinstance(outcome, WorkerStuckError):
            self.fail(outcome)
            return
        # Until now the worker could use the buffers.
        self._call_id = None
        if self._closed:
            self.intake.release()
            # Nobody will learn their ids.
            if isinstance(outcome, list) and (
                kept := [each for fields in outcome if (each := Result(*fields).tensor_id)]
            ):
                self._worker.free(kept, self.intake.info.caller.identity)
        else:
            self._outcome = outcome
            self._wake()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._failure is None:
            if condition():
                return
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        raise self._failure

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
