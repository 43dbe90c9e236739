"""Judges a request from its header, gives it a worker and its tensors their places, and makes the reply."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convserve.core.errors import InvalidArgumentError
from convserve.core.messages import DTYPES
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.limits import require_room
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.operands import numbers_in, write_inline
from convserve.server.requests.prepared import Envelope, Layout
from convserve.server.requests.staging import StagedBuffers
from convserve.server.requests.tracker import AppContext, RequestInfo
from convserve.server.requests.validation import ONES
from convserve.server.requests.worker_client import WorkerClient
from convserve.server.tasks import BufferRef, Result


class Intake:
    """Once it is made, the caller must release it."""

    def __init__(
        self,
        app: AppContext,
        info: RequestInfo,
        layout: Layout,
        envelope: Envelope | None = None,
        session: ClientRegions | None = None,
        worker: WorkerClient | None = None,
    ) -> None:
        """A caller that gives the link has seen to it that the resident operands are there."""
        self._app = app
        self.info = info
        self.layout = layout
        self._staged: StagedBuffers | None = None
        self._shared: tuple[ClientRegions, list[tuple[int, int]]] | None = None
        self._borrowed: StagedBuffers | None = None
        # Resident operands on other devices: the position, size and worker of each.
        self.strays: list[tuple[int, int, WorkerClient]] = []
        self.worker = worker = worker or self._route(envelope and envelope.preferred_device)
        limits = worker.facts.limits
        limits.check(layout.largest_bytes, layout.form.operations)
        # Checked again when the tensor is made. Here it spares the upload and the tuning.
        if layout.largest_kept and layout.largest_kept.nbytes > limits.resident_bytes:
            require_room(layout.largest_kept, limits.resident_bytes - app.workers.room(worker), limits.resident_bytes)

        inline, sizes, buffers, views = len(layout.inline), layout.sizes, [], []
        if session and envelope:
            buffers, sizes = self._claim(session, envelope), sizes[:inline]
        if sizes:
            try:
                self._staged = app.staging.acquire(sizes)
            except BaseException:
                self.release()
                raise
            buffers, views = self._staged.places + buffers, self._staged.views
        if inline:
            self._write_inline(views)
        self.places: list[BufferRef] = [at if isinstance(at, str) else buffers[at] for at in layout.places]
        # What the chunks that follow must fill, in order, and where the results will be. A lane has neither.
        self.incoming, self.outgoing = views[inline : layout.operand_count], views[layout.operand_count :]

    def reply(self, results: Sequence[Any], with_stats: bool = True) -> pb.Reply:
        """Each result is the fields of a `Result`."""
        layout, whole = self.layout, pb.Reply()
        for position, ((field, spec), fields) in enumerate(zip(layout.form.results.items(), results, strict=True)):
            if layout.form.is_program:
                reply, with_stats = whole.program.outputs.add(), with_stats and not position
            else:
                reply = getattr(whole.backward, field) if field else whole.tensor
            result = Result(*fields)
            if with_stats:
                reply.stats.CopyFrom(pb.Stats(**{name: getattr(result, name) for name in _STATS}))
                reply.stats.request_id, reply.stats.device = self.info.request_id, self.worker.facts.device
            tensor = reply.result
            tensor.dtype = DTYPES.encode(spec.dtype)
            tensor.shape.extend(spec.shape)
            if result.tensor_id:
                tensor.id, tensor.lease_seconds = result.tensor_id, self._app.config.lease_seconds
                tensor.device = self.worker.facts.device
            elif layout.as_values:
                tensor.values.extend(numbers_in(self.outgoing[position], spec).astype(np.float64).tolist())
            elif layout.streaming:
                tensor.chunked = True
            else:
                tensor.data = bytes(self.outgoing[position])
        return whole

    def serialised_reply(self, results: Sequence[Any], with_stats: bool) -> bytes:
        layout = self.layout
        reply = layout.plain_reply or self.reply(results, with_stats).SerializeToString()
        if not (with_stats or layout.form.keep or layout.as_values):
            layout.plain_reply = reply
        return reply

    @property
    def overflows(self) -> bool:
        return self._staged is not None and self._staged.overflows

    def discard(self, read: int, written: int) -> None:
        """This many bytes of the last operand and of the only result are done with."""
        if self._staged:
            self._staged.discard(self.layout.operand_count - 1, read)
            self._staged.discard(-1, written)

    def places_for_strays(self) -> list[tuple[int, int]]:
        self._borrowed = self._app.staging.acquire([nbytes for _, nbytes, _ in self.strays])
        return self._borrowed.places

    def count_bytes(self) -> None:
        self._app.metrics.received_bytes.add(self.layout.received_bytes)
        self._app.metrics.sent_bytes.add(self.layout.sent_bytes)

    def release(self) -> None:
        for staged in (self._staged, self._borrowed):
            if staged:
                self._app.staging.release(staged)
        if self._shared:
            self._shared[0].release(self._shared[1])

    def _route(self, preferred_device: int | None) -> WorkerClient:
        layout, workers = self.layout, self._app.workers
        if not layout.resident:
            return workers.pick(layout.largest_kept.nbytes if layout.largest_kept else None, preferred_device)
        holders = [(*each, workers.holder(str(layout.places[each[0]]))) for each in layout.resident]
        worker = holders[0][2]
        self.strays = [each for each in holders if each[2] is not worker]
        return worker

    def _claim(self, session: ClientRegions, envelope: Envelope) -> list[tuple[int, int]]:
        layout, inline = self.layout, len(self.layout.inline)
        needed = (layout.operand_count - inline, len(layout.sizes) - inline)
        if layout.as_values or (envelope.operand_spans, len(envelope.spans)) != needed:
            raise InvalidArgumentError("on a lane, each chunked tensor and each result that is not kept takes a span")
        session.acquire(envelope.spans, layout.sizes[inline:], envelope.operand_spans)
        self._shared = session, envelope.spans
        return envelope.spans

    def _write_inline(self, views: list[memoryview]) -> None:
        for (name, source), view in zip(self.layout.inline.items(), views, strict=False):
            spec = self.layout.form.specs[name]
            if name == ONES:
                np.frombuffer(view, spec.dtype.numpy).fill(1)
            else:
                write_inline(source, spec, view)


_STATS = [field.name for field in pb.Stats.DESCRIPTOR.fields if field.name in Result._fields]
