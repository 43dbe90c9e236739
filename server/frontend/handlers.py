"""What gRPC's handlers have in common. They take and give bytes, and parse for themselves."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import grpc

from convserve.core.errors import ConvError
from convserve.core.messages import REASON_KEY, REQUEST_ID_KEY
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.requests.tracker import Desk, Visit, parse

Context = grpc.aio.ServicerContext[bytes, bytes]
Answerer = Callable[[Visit, Any], Awaitable[Any]]

# gRPC fails a call whose metadata, which holds the message, passes 8 KiB.
_MAX_ERROR_BYTES = 1500


@contextmanager
def answering(desk: Desk, op: str, context: Context) -> Iterator[Visit]:
    """One request that is a whole call. A ConvError ends here, as the call's status."""
    request_id, remaining = desk.new_request_id(context.invocation_metadata()), context.time_remaining()
    deadline = math.inf if remaining is None else time.monotonic() + remaining
    visit = Visit(op, desk.access.identify(context), request_id, deadline)
    try:
        with desk.attending(visit):
            yield visit
    except ConvError as error:
        set_failure(context, error, request_id)


def unary(
    desk: Desk, op: str, method: str, answer: Answerer, stubs: ModuleType = pb
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = getattr(stubs, f"{method}Request")

    async def handle(data: bytes, context: Context) -> bytes:
        with answering(desk, op, context) as visit:
            desk.admit(visit)
            reply: bytes = (await answer(visit, parse(request_type, data))).SerializeToString()
            return reply
        return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def set_failure(context: Context, error: ConvError, request_id: str) -> None:
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(((REASON_KEY, error.reason), (REQUEST_ID_KEY, request_id)))
