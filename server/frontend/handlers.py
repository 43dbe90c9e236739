"""What the gRPC handlers share: tracking a request, and turning an error into a status. They take and give bytes."""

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
from convserve.server.requests.app import AppContext
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import parse

Context = grpc.aio.ServicerContext[bytes, bytes]
Handler = Callable[[RequestInfo, Any], Awaitable[Any]]

# gRPC fails a call whose metadata, which holds the message, passes 8 KiB.
_MAX_ERROR_BYTES = 1500


@contextmanager
def handling(app: AppContext, op: str, context: Context) -> Iterator[RequestInfo]:
    """Tracks a request that is a whole gRPC call. A ConvError ends here, as the call's status."""
    request_id, remaining = app.tracker.new_request_id(context.invocation_metadata()), context.time_remaining()
    deadline = math.inf if remaining is None else time.monotonic() + remaining
    info = RequestInfo(op, app.auth.identify(context), request_id, deadline)
    try:
        with app.tracker.track(info):
            yield info
    except ConvError as error:
        set_failure(context, error, request_id)


def unary(
    app: AppContext, op: str, method: str, answer: Handler, stubs: ModuleType = pb
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = getattr(stubs, f"{method}Request")

    async def handle(data: bytes, context: Context) -> bytes:
        with handling(app, op, context) as info:
            app.tracker.admit(info)
            reply: bytes = (await answer(info, parse(request_type, data))).SerializeToString()
            return reply
        return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def set_failure(context: Context, error: ConvError, request_id: str) -> None:
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(((REASON_KEY, error.reason), (REQUEST_ID_KEY, request_id)))
