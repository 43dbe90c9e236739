"""The life of one request that carries tensors, whichever way it came."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from convserve.core.chunks import CHUNK_BYTES, Assembler
from convserve.core.errors import ConvError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.intake import Intake
from convserve.server.frontend.link import Link
from convserve.server.tasks import Job, Result

# Every part of a batch costs a whole run of its algorithm. Together they may take this long per byte uploaded,
# which is about an eighth of what a fast connection takes.
_SPARE_SECONDS_PER_BYTE = 1e-10

SendEarly = Callable[[memoryview], Awaitable[None]]


class Call:
    """It runs when its last byte has arrived, and must be closed."""

    def __init__(self, link: Link, intake: Intake, timed: bool) -> None:
        self._link = link
        self._intake = intake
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

    async def reply(self, send_early: SendEarly | None = None) -> tuple[pb.Reply, list[memoryview]]:
        """The reply, and the bytes to follow it, which stay valid until `close`."""
        intake = self._intake
        step = self._samples_per_part() if send_early and intake.can_overlap else 0
        if send_early and step:
            result, sent = await self._run_in_parts(step, send_early)
            reply, (outgoing,) = intake.reply([result])
            return reply, [outgoing[sent:]]
        await self._until(lambda: not self._assembler.missing)
        return intake.reply(await self._run())

    def close(self) -> None:
        self._closed = True
        # A traceback refers back to this call, and the cycle would hold the request's bytes.
        self._failure = self._outcome = None
        if self._ticket is None:
            self._intake.release()
        else:
            self._link.cancel(self._ticket)

    def _samples_per_part(self) -> int:
        """0 unless the algorithm is so quick that it can run again for each part, while the next arrives."""
        form, nbytes = self._intake.form, self._intake.incoming[-1].nbytes
        if not form.expected_seconds:
            return 0
        affordable = int(nbytes * _SPARE_SECONDS_PER_BYTE / form.expected_seconds)
        parts = min(affordable, nbytes // CHUNK_BYTES, form.separable_samples)
        return -(-form.separable_samples // parts) if parts > 1 else 0

    async def _run_in_parts(self, step: int, send_early: SendEarly) -> tuple[Result, int]:
        """Returns the parts' results as one, and how many bytes have been sent."""
        batch, (outgoing,) = self._intake.form.separable_samples, self._intake.outgoing
        read, written = self._intake.incoming[-1].nbytes // batch, outgoing.nbytes // batch
        done, parts = 0, []

        def arrived() -> int:
            return batch - -(-self._assembler.missing // read)

        while True:
            await self._until(lambda: arrived() >= min(done + step, batch))  # noqa: B023
            end = arrived()
            parts += await self._run(None if end - done == batch else (done, end))
            if end == batch:
                break
            await send_early(outgoing[done * written : end * written])
            done = end
        times = ("queue_seconds", "tuning_seconds", "transfer_seconds", "compute_seconds")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in times}
        return parts[0]._replace(**totals), done * written

    async def _run(self, samples: tuple[int, int] | None = None) -> list[Result]:
        job = Job(self._intake.places, time.monotonic(), self._timed, samples)
        self._ticket = self._link.run(self._intake.form.task, job, self._done)
        await self._until(lambda: self._ticket is None)
        if isinstance(self._outcome, ConvError):
            raise self._outcome
        results = [Result(*each) for each in self._outcome]
        self._intake.form.expected_seconds = results[0].expected_seconds
        return results

    def _done(self, outcome: Any) -> None:
        """Until now the worker could use the buffers."""
        self._ticket = None
        if self._closed:
            self._intake.release()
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
