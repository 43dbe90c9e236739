"""One request that carries tensors, whichever way it came: its worker, its host buffers and its task."""

import asyncio
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from convserve.core.chunks import CHUNK_BYTES, NO_BYTES, Assembler
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.tcp_socket import MIN_PROGRESS_BYTES
from convserve.server.ipc.worker_protocol import OperandRef, Span
from convserve.server.limits import require_room
from convserve.server.metrics.registry import CUDA_IPC
from convserve.server.requests.app import AppContext
from convserve.server.requests.client_regions import ClientSpans
from convserve.server.requests.operands import Sources, write_inline
from convserve.server.requests.prepared import ONES, PreparedRequest
from convserve.server.requests.staging import StagedBuffers
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.worker_client import WorkerClient, WorkerStuckError
from convserve.server.tasks import Result, TaskContext, Transfer, spec_of_id

# Every part of a batch costs a whole run of its algorithm. Together they may take this long per byte uploaded,
# which is about an eighth of what a fast connection takes.
_SPARE_SECONDS_PER_BYTE = 1e-10
_TRANSFER_PART_BYTES = 32 * 2**20
_EXPECTED_SECONDS = Result._fields.index("expected_seconds")

# Sends a part of the result ahead of the reply.
SendEarly = Callable[[memoryview], Awaitable[None]]


class TensorRequest:
    """Making one routes it, checks the limits and takes host buffers. The caller must close it."""

    def __init__(
        self,
        app: AppContext,
        info: RequestInfo,
        prepared: PreparedRequest,
        sources: Sources,
        *,
        wants_stats: bool = False,
        spans: ClientSpans | None = None,
        preferred_device: int | None = None,
        worker: WorkerClient | None = None,
    ) -> None:
        """A caller that names the `worker` has made sure that it holds the resident operands."""
        self.app = app
        self.info = info
        self.prepared = prepared
        self._sources = sources
        self._wants_stats = wants_stats
        # Resident operands that another worker holds, by name.
        self._elsewhere: dict[str, WorkerClient] = {}
        on_gpu = spans.regions.worker_for(spans.operands + spans.results) if spans else None
        if on_gpu:
            info.transport = CUDA_IPC
        self.worker = worker or self._route(on_gpu, preferred_device)
        self._check_limits()

        self._staged: list[StagedBuffers] = []
        self._client_spans: ClientSpans | None = None
        buffers, views = self._take_buffers(spans)
        self._operands: list[OperandRef] = [
            sources[each].tensor_id if isinstance(each, str) else buffers[each] for each in prepared.operands
        ]
        # What the chunks must fill, in order, and where the results will be. With spans, there are neither.
        self.incoming = views[len(prepared.inline) : prepared.input_buffer_count]
        self.outgoing = views[prepared.input_buffer_count :]
        self._assembler = Assembler(self.incoming)
        self._missing_at_last_check = math.inf

        # The task in progress, and the worker that has it.
        self._call_id: int | None = None
        self._callee = self.worker
        self._outcome: Any = None
        self._failure: ConvError | None = None
        self._changed: asyncio.Future[None] | None = None
        self._closed = False
        # The resident tensor that a put in parts is filling.
        self._unfinished_tensor: str | None = None

    @property
    def missing_bytes(self) -> int:
        return self._assembler.missing

    @property
    def is_on_one_device(self) -> bool:
        return not self._elsewhere

    @property
    def discards_parts(self) -> bool:
        """Whether the memory of a part of the result is given up as soon as `send_early` has returned."""
        return bool(self._staged) and self._staged[0].overflows

    def has_stalled(self) -> bool:
        """Whether the upload has made too little progress since the last call."""
        before, self._missing_at_last_check = self._missing_at_last_check, self._assembler.missing
        return self._assembler.missing > max(before - MIN_PROGRESS_BYTES, 0)

    def receive(self, chunk: memoryview) -> None:
        if self._failure is None:
            try:
                self._assembler.write(chunk)
            except ConvError as error:
                self._failure = error
            self._wake()

    def mark_received(self, nbytes: int | None = None) -> None:
        """For a caller that fills `incoming` itself: the next `nbytes` are there, or by default all."""
        self._assembler.missing -= self._assembler.missing if nbytes is None else nbytes
        self._wake()

    def fail(self, error: ConvError) -> None:
        self._failure = self._failure or error
        self._wake()

    async def run(self, send_early: SendEarly | None = None) -> list[Any]:
        """Waits for the operands and runs the task. Returns each `Result` as a tuple; its bytes are in `outgoing`."""
        if self._elsewhere:
            await self._fetch_from_other_workers()
        if parts := self._plan_parts(send_early is not None):
            results = [await self._run_in_parts(*parts, send_early)]
        else:
            if self._assembler.missing or self._failure:
                await self._until(lambda: not self._assembler.missing)
            results = await self._run_task()
        route = None if self.info.is_job else self.info.transport
        self.app.metrics.count_tensors(route, self.prepared.received_bytes, self.prepared.sent_bytes)
        return results

    def close(self) -> None:
        self._closed = True
        # A traceback refers back to this request, and the cycle would hold its bytes.
        self._failure = self._outcome = None
        if self._call_id is None:
            self._release_buffers()
        else:
            self._callee.cancel(self._call_id)
        if self._unfinished_tensor:
            self._callee.free([self._unfinished_tensor], self.info.caller.identity)

    def _route(self, on_gpu: WorkerClient | None, preferred_device: int | None) -> WorkerClient:
        """The worker that holds the spans, or else the largest resident operand, or else the pool's pick."""
        prepared, workers = self.prepared, self.app.workers
        if not (on_gpu or prepared.resident_by_size):
            return workers.pick(prepared.largest_kept.nbytes if prepared.largest_kept else None, preferred_device)
        holders = {name: workers.holder(self._sources[name].tensor_id) for name in prepared.resident_by_size}
        worker = on_gpu or holders[prepared.resident_by_size[0]]
        self._elsewhere = {name: holder for name, holder in holders.items() if holder is not worker}
        return worker

    def _check_limits(self) -> None:
        limits, kept = self.worker.info.limits, self.prepared.largest_kept
        limits.check(self.prepared.largest_bytes, self.prepared.operations)
        # The worker checks this too. Refusing here spares the upload and the tuning.
        if kept and kept.nbytes > limits.resident_bytes:
            held = limits.resident_bytes - self.app.workers.free_resident_bytes(self.worker)
            require_room(kept, held, limits.resident_bytes)

    def _take_buffers(self, spans: ClientSpans | None) -> tuple[list[Span], list[memoryview]]:
        """Returns every buffer, and views of those that are staged here, with the inline operands written."""
        prepared, inline_count = self.prepared, len(self.prepared.inline)
        sizes, shared = prepared.buffer_sizes, []
        if spans:
            shared = spans.operands + spans.results
            needed = (prepared.input_buffer_count - inline_count, len(sizes) - inline_count)
            if prepared.options.as_values or (len(spans.operands), len(shared)) != needed:
                raise InvalidArgumentError(
                    "on a lane, each chunked tensor and each result that is not kept takes a span"
                )
            spans.regions.acquire(shared, sizes[inline_count:], len(spans.operands))
            self._client_spans, sizes = spans, sizes[:inline_count]
        if not sizes:
            return shared, []
        try:
            staged = self._stage(sizes)
        except BaseException:
            self._release_buffers()
            raise
        for name, view in zip(prepared.inline, staged.views, strict=False):
            if name == ONES:
                np.frombuffer(view, prepared.specs[name].dtype.numpy).fill(1)
            else:
                write_inline(self._sources[name], prepared.specs[name], view)
        return staged.spans + shared, staged.views

    def _stage(self, sizes: list[int]) -> StagedBuffers:
        self._staged.append(self.app.staging.acquire(sizes))
        return self._staged[-1]

    def _release_buffers(self) -> None:
        for staged in self._staged:
            self.app.staging.release(staged)
        if spans := self._client_spans:
            spans.regions.release(spans.operands + spans.results)

    async def _fetch_from_other_workers(self) -> None:
        """A resident operand on another device comes through host memory, as an array would."""
        staged = self._stage([self.prepared.specs[name].nbytes for name in self._elsewhere])
        for (name, holder), span in zip(self._elsewhere.items(), staged.spans, strict=True):
            tensor_id = self._sources[name].tensor_id
            self._operands[self.prepared.operands.index(name)] = span
            await self._submit(holder, pickle.dumps(Transfer(spec_of_id(tensor_id))), [tensor_id, span])

    def _plan_parts(self, may_send_early: bool) -> tuple[int, int] | None:
        """Returns the number of samples and the fewest in a part, or None. A transfer's samples are its bytes."""
        prepared = self.prepared
        if prepared.is_transfer and self.discards_parts and not prepared.options.as_values:
            # Memory outside the arena is given up part by part, so that the tensor is never on this host twice.
            can_split = may_send_early if self.outgoing else self.incoming
            return (prepared.buffer_sizes[0], _TRANSFER_PART_BYTES) if can_split else None
        if not (may_send_early and self.incoming and prepared.can_overlap and prepared.expected_seconds):
            return None
        nbytes, samples = self.incoming[-1].nbytes, prepared.separable_samples
        affordable = int(nbytes * _SPARE_SECONDS_PER_BYTE / prepared.expected_seconds)
        parts = min(affordable, nbytes // CHUNK_BYTES, samples)
        return (samples, math.ceil(samples / parts)) if parts > 1 else None

    async def _run_in_parts(self, count: int, step: int, send_early: SendEarly | None) -> Result:
        """Computes the samples that have arrived while the rest do. Leaves in `outgoing` what it has not sent."""
        incoming, outgoing = (views[-1] if views else NO_BYTES for views in (self.incoming, self.outgoing))
        read, written = incoming.nbytes // count, outgoing.nbytes // count
        done, parts = 0, []

        def arrived() -> int:
            return count - -(-self._assembler.missing // read) if read else min(done + step, count)

        while True:
            await self._until(lambda: arrived() >= min(done + step, count))  # noqa: B023
            end = arrived()
            (result,) = await self._run_task(None if end - done == count else (done, end))
            parts.append(Result(*result))
            self._unfinished_tensor = parts[0].tensor_id if end < count else None
            if end == count:
                break
            if send_early and written:
                await send_early(outgoing[done * written : end * written])
            self._staged[0].discard(self.prepared.input_buffer_count - 1, end * read)
            self._staged[0].discard(-1, end * written)
            done = end
        times = ("queue_seconds", "tuning_seconds", "transfer_seconds", "compute_seconds")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in times}
        self.outgoing = [outgoing[done * written :]]
        return parts[0]._replace(**totals)

    async def _run_task(self, samples: tuple[int, int] | None = None) -> list[Any]:
        operands = [*self._operands, self._unfinished_tensor] if self._unfinished_tensor else self._operands
        await self._submit(self.worker, self.prepared.task, operands, samples)
        self.prepared.expected_seconds = self._outcome[0][_EXPECTED_SECONDS]
        return list(self._outcome)

    async def _submit(
        self, worker: WorkerClient, task: bytes, operands: Sequence[OperandRef], samples: tuple[int, int] | None = None
    ) -> None:
        info = self.info
        context = TaskContext(
            time.monotonic(),
            self._wants_stats,
            samples,
            info.caller.identity,
            info.request_id,
            info.deadline,
            info.is_job,
        )
        self._call_id = worker.run(task, operands, context, self._on_done)
        self._callee = worker
        await self._until(lambda: self._call_id is None)
        if isinstance(self._outcome, ConvError):
            raise self._outcome

    def _on_done(self, outcome: Any) -> None:
        if isinstance(outcome, WorkerStuckError):
            # The worker may still write to the buffers. Another outcome follows once it has exited.
            self.fail(outcome)
            return
        self._call_id = None
        if not self._closed:
            self._outcome = outcome
            self._wake()
            return
        self._release_buffers()
        if isinstance(outcome, list):
            # The client has gone, so nobody will learn the ids of the results that were kept.
            kept = [tensor_id for fields in outcome if (tensor_id := Result(*fields).tensor_id)]
            if kept:
                self._callee.free(kept, self.info.caller.identity)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for the condition, and raises if the request fails first."""
        while self._failure is None:
            if condition():
                return
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        raise self._failure

    def _wake(self) -> None:
        if self._changed is not None and not self._changed.done():
            self._changed.set_result(None)
