"""Refuses every call that has no valid token, whatever its service, before any of its messages is read."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from convserve.core.errors import UnauthenticatedError
from convserve.core.messages import INFERENCE_SERVICE
from convserve.server.frontend.handlers import set_failure
from convserve.server.frontend.services.health import HEALTH_SERVICE
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller
from convserve.server.requests.tracker import RequestInfo

_PROBES = (f"/{HEALTH_SERVICE}/", f"/{INFERENCE_SERVICE}/ServerLive", f"/{INFERENCE_SERVICE}/ServerReady")
_REFLECTION = "/grpc.reflection."


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, app: AppContext) -> None:
        self._app = app

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        metadata = handler_call_details.invocation_metadata
        try:
            if not handler_call_details.method.startswith(_PROBES):
                self._app.auth.by_token(metadata)
        except UnauthenticatedError as error:
            failure, info = error, RequestInfo("unknown", Caller(), self._app.tracker.new_request_id(metadata))
            self._app.tracker.record_failure(info, failure)

            async def refuse(messages: Any, context: Any) -> None:
                set_failure(context, failure, info.request_id)

            return grpc.stream_stream_rpc_method_handler(refuse)
        handler = await continuation(handler_call_details)
        if handler and handler_call_details.method.startswith(_REFLECTION):
            return self._checking_each_reply(handler, metadata)
        return handler

    def _checking_each_reply(self, handler: Any, metadata: Any) -> Any:
        """The server's own streams notice a withdrawn token by themselves, but gRPC's reflection service does not."""

        async def answer(requests: Any, context: Any) -> AsyncIterator[Any]:
            try:
                async for reply in handler.stream_stream(requests, context):
                    self._app.auth.by_token(metadata)
                    yield reply
            except UnauthenticatedError as error:
                set_failure(context, error, self._app.tracker.new_request_id(metadata))

        return grpc.stream_stream_rpc_method_handler(answer, handler.request_deserializer, handler.response_serializer)
