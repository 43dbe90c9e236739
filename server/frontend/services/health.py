"""gRPC's standard health service."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from convserve.core.messages import SERVICE

HEALTH_SERVICE: str = health.SERVICE_NAME
# SERVING even while a worker is being replaced, so that a liveness probe does not restart the whole server.
_LIVENESS = "liveness"
_POLL_SECONDS = 0.1


class HealthService(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, server: grpc.aio.Server, is_serving: Callable[[], bool]) -> None:
        super().__init__()
        self._is_serving = is_serving
        self._shown: bool | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self, server)
        # Polling serves the clients that call Watch.
        self._polling = asyncio.create_task(self._poll())

    async def Check(self, request: Any, context: Any) -> Any:
        await self._refresh()
        return await super().Check(request, context)

    async def _poll(self) -> None:
        await self.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        while True:
            await self._refresh()
            await asyncio.sleep(_POLL_SECONDS)

    async def _refresh(self) -> None:
        if (serving := self._is_serving()) != self._shown:
            self._shown, statuses = serving, health_pb2.HealthCheckResponse
            for service in ("", SERVICE):
                await self.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
