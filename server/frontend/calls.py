"""The life of one request that carries tensors, whichever way it came."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from convserve.core.chunks import CHUNK_BYTES, Assembler
from convserve.core.errors import ConvError
from convserve.server.frontend.intake import Intake
from convserve.server.frontend.link import Link
from convserve.server.tasks import Result

# Every part of a batch costs a whole run of its algorithm. Together they may take this long per byte uploaded,
# which is about an eighth of what a fast connection takes.
_SPARE_SECONDS_PER_BYTE = 1e-10
_EXPECTED_SECONDS = Result._fields.index("expected_seconds")

SendEarly = Callable[[memoryview], Awaitable[None]]


class Call:
    """It runs when its last byte has arrived, and must be closed."""

    def __init__(self, link: Link, intake: Intake, timed: bool) -> None:
        self._link = link
        self.intake = intake
        self._timed = timed
        self._assembler = Assembler(intake.incoming)
        self._ticket: int | None = None
        self._outcome: Any = None
        self._failure: ConvError | None = None
        self._news: asyncio.Future[None] | None = None
        self._closed = False

    @property
    def missing_bytes(self) -> int:
        return self._assembler.missing

    def receive(self, chunk: memoryview) -> None:
        if self._failure is None:
            try:
                self._assembler.pour(chunk)
            except ConvError as error:
                self._failure = error
            self._wake()

    def fail(self, error: ConvError) -> None:
        self._failure = self._failure or error
        self._wake()

    async def results(self, send_early: SendEarly | None = None) -> list[Any]:
        """The fields of each `Result`. Their bytes stay valid until `close`."""
        intake = self.intake
        if send_early and intake.incoming and intake.layout.can_overlap and (step := self._samples_per_part()):
            return [await self._run_in_parts(step, send_early)]
        if self._assembler.missing or self._failure:
            await self._until(lambda: not self._assembler.missing)
        return await self._run()

    def close(self) -> None:
        self._closed = True
        # A traceback refers back to this call, and the cycle would hold the request's bytes.
        self._failure = self._outcome = None
        if self._ticket is None:
            self.intake.release()
        else:
            self._link.cancel(self._ticket)

    def _samples_per_part(self) -> int:
        """0 unless the algorithm is so quick that it can run again for each part, while the next arrives."""
        form, nbytes = self.intake.layout.form, self.intake.incoming[-1].nbytes
        if not form.expected_seconds:
            return 0
        affordable = int(nbytes * _SPARE_SECONDS_PER_BYTE / form.expected_seconds)
        parts = min(affordable, nbytes // CHUNK_BYTES, form.separable_samples)
        return -(-form.separable_samples // parts) if parts > 1 else 0

    async def _run_in_parts(self, step: int, send_early: SendEarly) -> Result:
        """Returns the parts' results as one, and leaves in `outgoing` what it has not sent."""
        batch, (outgoing,) = self.intake.layout.form.separable_samples, self.intake.outgoing
        read, written = self.intake.incoming[-1].nbytes // batch, outgoing.nbytes // batch
        done, parts = 0, []

        def arrived() -> int:
            return batch - -(-self._assembler.missing // read)

        while True:
            await self._until(lambda: arrived() >= min(done + step, batch))  # noqa: B023
            end = arrived()
            parts.append(Result(*(await self._run(None if end - done == batch else (done, end)))[0]))
            if end == batch:
                break
            await send_early(outgoing[done * written : end * written])
            done = end
        times = ("queue_seconds", "tuning_seconds", "transfer_seconds", "compute_seconds")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in times}
        self.intake.outgoing = [outgoing[done * written :]]
        return parts[0]._replace(**totals)

    async def _run(self, samples: tuple[int, int] | None = None) -> list[Any]:
        form = self.intake.layout.form
        self._ticket = self._link.run(form.task, self._done, self.intake.places, self._timed, samples)
        await self._until(lambda: self._ticket is None)
        if isinstance(self._outcome, ConvError):
            raise self._outcome
        form.expected_seconds = self._outcome[0][_EXPECTED_SECONDS]
        return list(self._outcome)

    def _done(self, outcome: Any) -> None:
        """Until now the worker could use the buffers."""
        self._ticket = None
        if self._closed:
            self.intake.release()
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
