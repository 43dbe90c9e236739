"""The Request that starts a call on a stream or a lane: parsed, validated and cached."""

import asyncio
import math
import time
from functools import lru_cache, partial
from typing import Any, NamedTuple

from convserve.core.errors import ConvError, DeadlineExceededError, InvalidArgumentError
from convserve.core.messages import encode_error
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.ipc.worker_protocol import Span
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions, ClientSpans
from convserve.server.requests.operands import Sources
from convserve.server.requests.prepared import PreparedRequest
from convserve.server.requests.request import SendEarly, TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import MAX_CACHED_HEADER_BYTES, ProgramCall, parse, prepare


class Header(NamedTuple):
    """A parsed pb.Request."""

    op: str
    # What is asked for, or why it is refused.
    call: tuple[PreparedRequest, Sources] | ProgramCall | Exception
    timeout_seconds: float = 0.0
    wants_stats: bool = False
    early_chunks: bool = False
    operand_spans: tuple[Span, ...] = ()
    result_spans: tuple[Span, ...] = ()
    preferred_device: int | None = None
    wants_handle: bool = False
    wants_direct_socket: bool = False

    def info(self, caller: Caller, request_id: str, transport: str) -> RequestInfo:
        deadline = time.monotonic() + (self.timeout_seconds or math.inf)
        return RequestInfo(self.op, caller, request_id, deadline, transport=transport)

    def open(self, app: AppContext, info: RequestInfo, regions: ClientRegions | None = None) -> TensorRequest:
        """The caller must close the request."""
        if isinstance(self.call, Exception):
            raise self.call
        call = self.call
        if isinstance(call, ProgramCall):
            call = call.prepare(app.programs, partial(app.attribute, info))
        spans = None
        if regions:
            spans = ClientSpans(regions, list(self.operand_spans), list(self.result_spans))
        elif self.operand_spans or self.result_spans:
            raise InvalidArgumentError("the request has spans, which only a lane allows, and only on a Unix socket")
        return TensorRequest(
            app, info, *call, wants_stats=self.wants_stats, spans=spans, preferred_device=self.preferred_device
        )

    async def run(self, request: TensorRequest, send_early: SendEarly | None = None) -> list[Any]:
        """Runs the request within its timeout."""
        seconds, loop = self.timeout_seconds, asyncio.get_running_loop()
        timer = loop.call_later(seconds, _time_out, request, seconds) if 0 < seconds < 1e9 else None
        try:
            return await request.run(send_early if self.early_chunks else None)
        finally:
            if timer:
                timer.cancel()


class _RefusedError(Exception):
    """Carries a refusal past the cache of headers, which must not keep it."""


def error_frame(request_id: int, error: ConvError, log_id: str) -> bytes:
    failure = encode_error(error)
    failure.request_id = log_id
    return pb.ServerFrame(request_id=request_id, error=failure).SerializeToString()


def _time_out(request: TensorRequest, seconds: float) -> None:
    request.fail(DeadlineExceededError(f"the request outlasted its timeout of {seconds:g} s"))


def parse_header(head: bytes) -> Header:
    """Raises only for bytes that are no Request."""
    try:
        return _read_header_cached(head) if len(head) <= MAX_CACHED_HEADER_BYTES else _read_header(head)
    except _RefusedError as refused:
        op, error = refused.args
        return Header(op, error)


def _read_header(head: bytes) -> Header:
    request = parse(pb.Request, head)
    op = request.WhichOneof("call")
    try:
        if op is None:
            raise InvalidArgumentError("the request names no call that this server knows")
        if not request.timeout_seconds >= 0:
            raise InvalidArgumentError(f"timeout_seconds is {request.timeout_seconds}; use 0 or more")
        message = getattr(request, op)
        call = ProgramCall(message, streaming=True) if op == "run_program" else prepare(op, message, streaming=True)
    except Exception as error:
        raise _RefusedError(op or "unknown", error) from None
    return Header(
        op,
        call,
        request.timeout_seconds,
        not request.omit_stats,
        request.early_chunks,
        tuple((span.region, span.offset) for span in request.operands),
        tuple((span.region, span.offset) for span in request.results),
        request.preferred_device if request.HasField("preferred_device") else None,
        request.wants_handle,
        request.wants_direct_socket,
    )


_read_header_cached = lru_cache(maxsize=4096)(_read_header)
