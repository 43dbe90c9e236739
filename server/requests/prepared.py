"""Which of a request's tensors need a place in host memory. It follows from the message alone."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from convserve.core.errors import InvalidArgumentError, TooLargeError
from convserve.core.graph_rules import MOST_ENDS
from convserve.core.messages import MAX_MESSAGE_BYTES
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.programs.store import ProgramStore, StoredProgram
from convserve.server.requests.operands import Source, check_inline, take_source, take_sources
from convserve.server.requests.tracker import parse
from convserve.server.requests.validation import (
    MAX_REMEMBERED,
    ONES,
    Form,
    form_of,
    program_form,
    read_delivery,
    spec_of,
)

# Leaves room in a reply for what is not a tensor's elements.
_MAX_INLINE_BYTES = MAX_MESSAGE_BYTES - 2**16


class Layout:
    """Its buffers are the inline operands, the chunked ones, and the results that are not kept."""

    def __init__(self, form: Form, sources: Mapping[str, Source], streaming: bool, as_values: bool = False) -> None:
        """The sources are in the order of their chunks."""
        self.form, self.streaming, self.as_values = form, streaming, as_values or form.as_values
        chunked = [name for name, source in sources.items() if source.chunked]
        if chunked and not streaming:
            raise InvalidArgumentError(f"{chunked[0]} is chunked, which only Exchange allows")
        self._check_reply_fits()

        used = {name: sources.get(name, Source()) for name in form.used}
        self.inline = {name: source for name, source in used.items() if not (source.chunked or source.tensor_id)}
        for name, source in self.inline.items():
            if name != ONES:
                check_inline(name, source, form.specs[name])
        operands = [*self.inline, *chunked]
        self.operand_count = len(operands)
        results = [] if form.keep else [spec.nbytes for spec in form.results.values()]
        self.sizes = [form.specs[name].nbytes for name in operands] + results
        # For each of the task's places, a resident tensor's id or a buffer's position.
        self.places: list[str | int] = [source.tensor_id or operands.index(name) for name, source in used.items()]
        self.places += range(len(operands), len(self.sizes))
        # The position and size of each resident operand, the largest first.
        resident = ((position, form.specs[name].nbytes) for position, name in enumerate(used) if used[name].tensor_id)
        self.resident = sorted(resident, key=lambda each: -each[1])
        tensors = (*map(form.specs.__getitem__, used), *form.results.values())
        self.largest_bytes = max(form.largest_inner_bytes, *(spec.nbytes for spec in tensors))
        self.received_bytes = sum(form.specs[name].nbytes for name in operands if name != ONES)
        self.sent_bytes = sum(results)
        self.largest_kept = max(form.results.values(), key=lambda spec: spec.nbytes) if form.keep else None
        # Whether the samples of the first operand come last, with little else to upload again for each part.
        self.can_overlap = bool(
            results
            and not self.as_values
            and chunked[-1:] == [form.used[0]]
            and 16 * sum(self.sizes[: len(operands) - 1]) <= self.sizes[len(operands) - 1]
        )
        # The serialised reply, once it is known to be the same every time.
        self.plain_reply: bytes | None = None

    def _check_reply_fits(self) -> None:
        if self.form.keep or (self.streaming and not self.as_values):
            return
        specs = self.form.results.values()
        nbytes = sum(spec.nbytes * 8 // spec.dtype.real.itemsize if self.as_values else spec.nbytes for spec in specs)
        if nbytes > _MAX_INLINE_BYTES:
            raise TooLargeError(
                f"the reply would take {format_bytes(nbytes)}, and one message holds "
                f"{format_bytes(MAX_MESSAGE_BYTES)}; receive it in chunks, on Exchange"
            )


def layout_of(kind: str, request: Any, streaming: bool) -> Layout:
    as_values = kind == "fetch" and request.as_values
    if kind == "fetch":
        request = pb.PutRequest(tensor=pb.Tensor(id=request.id))
    sources = take_sources(kind, request)
    if "tensor" in sources and bool(sources["tensor"].tensor_id) == (kind == "put"):
        raise InvalidArgumentError("Put takes a tensor's elements, and Fetch the id of a resident tensor")
    return Layout(form_of(kind, request), sources, streaming, as_values)


class ProgramRequest:
    """Its layout also follows from the program, which may be replaced between two equal requests."""

    def __init__(self, request: pb.RunProgramRequest, streaming: bool) -> None:
        if len(request.inputs) > MOST_ENDS:
            raise InvalidArgumentError(f"the request has {len(request.inputs)} inputs, more than any program takes")
        self._name, self._digest, self._streaming = request.name, request.digest, streaming
        named = {f"inputs[{position}]": tensor for position, tensor in enumerate(request.inputs)}
        self._sources = {name: take_source(name, tensor) for name, tensor in named.items()}
        self._specs = tuple(spec_of(name, tensor) for name, tensor in named.items())
        self._delivery = read_delivery(request.delivery)
        self._layouts: WeakKeyDictionary[StoredProgram, Layout] = WeakKeyDictionary()

    def layout(self, programs: ProgramStore) -> Layout:
        stored = programs.get(self._name)
        if (layout := self._layouts.get(stored)) is None:
            stored.require_digest(self._digest)
            form = program_form(stored, self._specs, *self._delivery)
            layout = self._layouts[stored] = Layout(form, self._sources, self._streaming)
        return layout


class Envelope(NamedTuple):
    """A Request of Exchange."""

    kind: str
    # Or why the request is refused.
    layout: Layout | ProgramRequest | Exception
    timeout_seconds: float
    wants_stats: bool
    early_chunks: bool
    operand_spans: int
    spans: list[tuple[int, int]]
    preferred_device: int | None = None


def envelope_of(head: bytes) -> Envelope:
    """Raises only for bytes that are no Request."""
    try:
        return _remembered(head) if len(head) <= MAX_REMEMBERED else _read(head)
    except _RefusedError as refused:
        return Envelope(refused.args[0], refused.args[1], 0, False, False, 0, [])


class _RefusedError(Exception):
    """So that no refusal is remembered."""


def _read(head: bytes) -> Envelope:
    request = parse(pb.Request, head)
    kind = request.WhichOneof("call")
    try:
        if kind is None:
            raise InvalidArgumentError("the request names no call that this server knows")
        if not request.timeout_seconds >= 0:
            raise InvalidArgumentError(f"timeout_seconds is {request.timeout_seconds}; use 0 or more")
        call = getattr(request, kind)
        layout = (
            ProgramRequest(call, streaming=True) if kind == "run_program" else layout_of(kind, call, streaming=True)
        )
    except Exception as error:
        raise _RefusedError(kind or "unknown", error) from None
    spans = [(span.region, span.offset) for span in (*request.operands, *request.results)]
    options = (request.timeout_seconds, not request.omit_stats, request.early_chunks)
    device = request.preferred_device if request.HasField("preferred_device") else None
    return Envelope(kind, layout, *options, len(request.operands), spans, device)


_remembered = lru_cache(maxsize=4096)(_read)
