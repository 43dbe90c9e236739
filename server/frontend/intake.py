"""Gives each tensor of a request a place in host memory, and makes the reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convserve.core.errors import InvalidArgumentError, TooLargeError
from convserve.core.messages import DTYPES, MAX_MESSAGE_BYTES
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.desk import Desk
from convserve.server.frontend.forms import ONES, form_of
from convserve.server.frontend.sharing import Session
from convserve.server.frontend.sources import Source, check_inline, numbers_in, take_sources, write_inline
from convserve.server.frontend.staging import Staged
from convserve.server.tasks import Place, Result
from convserve.server.tensors import require_room

# Leaves room in a reply for what is not a tensor's elements.
_MAX_INLINE_BYTES = MAX_MESSAGE_BYTES - 2**16
_NO_SOURCE = Source()


class Spans(NamedTuple):
    """Where a request on a lane has its chunked tensors and wants its results."""

    session: Session
    operands: Sequence[pb.Span]
    results: Sequence[pb.Span]


class Intake:
    """One call that carries tensors. Once it is made, the caller must release it."""

    def __init__(self, desk: Desk, kind: str, request: Any, streaming: bool, spans: Spans | None = None) -> None:
        self._desk = desk
        self._streaming = streaming
        self._spans = spans
        as_values = kind == "fetch" and request.as_values
        if kind == "fetch":
            request = pb.PutRequest(tensor=pb.Tensor(id=request.id))
        sources = take_sources(kind, request)
        if "tensor" in sources and bool(sources["tensor"].tensor_id) == (kind == "put"):
            raise InvalidArgumentError("Put takes a tensor's elements, and Fetch the id of a resident tensor")
        chunked = [name for name, source in sources.items() if source.chunked]
        if chunked and not streaming:
            raise InvalidArgumentError(f"{chunked[0]} is chunked, which only Exchange allows")
        self.form = form = form_of(kind, request)
        self._as_values = as_values or form.as_values
        self._check_room()

        given = {name: sources.get(name, _NO_SOURCE) for name in form.used}
        inline = [name for name, source in given.items() if not (source.chunked or source.tensor_id)]
        for name in inline:
            if name != ONES:
                check_inline(name, given[name], form.specs[name])
        results = [] if form.keep else [spec.nbytes for spec in form.results.values()]
        sizes = [form.specs[name].nbytes for name in (*inline, *chunked)] + results
        self._staged: Staged | None = None
        self._shared: list[tuple[int, int]] = []
        places, views = self._place(sizes, len(inline), len(chunked))

        for name, view in zip(inline, views, strict=False):
            if name == ONES:
                np.frombuffer(view, form.specs[name].dtype.numpy).fill(1)
            else:
                write_inline(given[name], form.specs[name], view)
        operands = len(inline) + len(chunked)
        by_name = dict(zip((*inline, *chunked), places, strict=False))
        self.places: tuple[Place, ...] = (
            *[source.tensor_id or by_name[name] for name, source in given.items()],
            *places[operands:],
        )
        # What the chunks that follow must fill, in order, and where the results will be. A lane has neither.
        self.incoming, self.outgoing = views[len(inline) : operands], views[operands:]
        # Whether the samples of the first operand come last, with little else to upload again for each part.
        self.can_overlap = bool(
            self.incoming
            and self.outgoing
            and not self._as_values
            and chunked[-1] == form.used[0]
            and 16 * sum(sizes[: operands - 1]) <= sizes[operands - 1]
        )

    def reply(self, results: Sequence[Result]) -> tuple[pb.Reply, list[memoryview]]:
        """The reply, and the bytes that must follow it in chunks."""
        whole = pb.Reply()
        for position, ((field, spec), result) in enumerate(zip(self.form.results.items(), results, strict=True)):
            reply = getattr(whole.backward, field) if field else whole.tensor
            _report(result, reply.stats)
            tensor = reply.result
            tensor.dtype = DTYPES.encode(spec.dtype)
            tensor.shape.extend(spec.shape)
            if result.tensor_id:
                tensor.id, tensor.lease_seconds = result.tensor_id, self._desk.config.lease_seconds
            elif self._as_values:
                tensor.values.extend(numbers_in(self.outgoing[position], spec).astype(np.float64).tolist())
            elif self._streaming:
                tensor.chunked = True
            else:
                tensor.data = bytes(self.outgoing[position])
        return whole, self.outgoing if self._streaming and not self._as_values else []

    def release(self) -> None:
        if self._staged:
            self._desk.staging.release(self._staged)
        if self._spans:
            self._spans.session.release(self._shared)

    def _place(self, sizes: list[int], inline: int, chunked: int) -> tuple[list[tuple[int, int]], list[memoryview]]:
        """The sizes are those of the inline operands, the chunked ones and the results."""
        if self._spans:
            session, operands, results = self._spans
            if self._as_values or (len(operands), len(results)) != (chunked, len(sizes) - inline - chunked):
                raise InvalidArgumentError(
                    "on a lane, each chunked tensor and each result that is not kept takes a span"
                )
            self._shared, sizes = session.claim(operands, results, sizes[inline:]), sizes[:inline]
        if not sizes:
            return self._shared, []
        try:
            self._staged = self._desk.staging.acquire(sizes)
        except BaseException:
            self.release()
            raise
        return self._staged.places + self._shared, self._staged.views

    def _check_room(self) -> None:
        specs, budget = self.form.results.values(), self._desk.facts.resident_budget
        if self.form.keep:
            # Checked again when the tensor is made. Here it spares the upload and the tuning.
            if (largest := max(specs, key=lambda spec: spec.nbytes)).nbytes > budget:
                require_room(largest, int(self._desk.metrics.resident_bytes.total()), budget)
        elif self._as_values or not self._streaming:
            inline = sum(
                spec.nbytes * 8 // spec.dtype.real.itemsize if self._as_values else spec.nbytes for spec in specs
            )
            if inline > _MAX_INLINE_BYTES:
                raise TooLargeError(
                    f"the reply would take {format_bytes(inline)}, and one message holds "
                    f"{format_bytes(MAX_MESSAGE_BYTES)}; receive it in chunks, on Exchange"
                )


def _report(result: Result, stats: pb.Stats) -> None:
    stats.algorithm_id, stats.algorithm, stats.cache_hit = result.algorithm_id, result.algorithm, result.cache_hit
    stats.queue_seconds, stats.tuning_seconds = result.queue_seconds, result.tuning_seconds
    stats.transfer_seconds, stats.compute_seconds = result.transfer_seconds, result.compute_seconds
